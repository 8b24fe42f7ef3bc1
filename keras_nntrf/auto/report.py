"""The few lines in which `auto_pipeline` says what it has done."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_nntrf.auto.task import Labelled
from keras_nntrf.data import columns
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes, Numbers
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.layers.table_encoder import TableEncoder
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.pipeline.stacked import StackedLayer
from keras_nntrf.validation.equal_rows import EqualRows
from keras_nntrf.validation.scores import DEFAULT_NAMES, Scoring

_NAMES_SHOWN = 5
_NOTABLE_REPEATS = 0.2  # as a share of the rows
_RARE = 0.25  # a rare class's size, as a share of the largest one's
_COLUMN_KINDS = {
    "number": "Numbers",
    "boolean": "Yes or no",
    "code": "Categories",
    "text": "Categories",
    "target": "Categories, with their mean targets",
    "quantity": "Numbers with several units",
    "vector": "Vectors",
    "date": "Dates",
    "words": "Free text, by its words",
}


def describe_choice(
    labelled: Labelled, encoder: TableEncoder | None, layers: Sequence[FrozenLayer]
) -> Iterator[str]:
    rows = labelled.rows
    if encoder is None:
        yield f"Numbers: all {rows.prototype.x.shape[1]:,} columns"
    else:
        yield from _describe_columns(encoder)
    yield f"Target: {_describe_target(labelled)}"
    shown = (getattr(layer, "stack", layer) for layer in filter(None, [encoder, *layers]))
    kinds = (type(layer).__name__ for layer in shown)
    count = np.count_nonzero(rows.weights) if isinstance(rows, Table) else rows.summary.num_rows
    yield f"Layers for {count:,} rows: {', '.join(kinds)}"


def describe_plain_layers(layers: Sequence[FrozenLayer]) -> str:
    kinds = ", ".join(type(layer).__name__ for layer in layers)
    return f"Plain nearest neighbours do better on held-out rows, so the layers are now: {kinds}"


def describe_members(model: PipelineModel) -> Iterator[str]:
    if isinstance(model.reducer, StackedLayer):
        weights = model.reducer.member_weights.items()
        yield f"Members: {', '.join(f'{name} {weight:.0%}' for name, weight in weights)}"


def _describe_columns(encoder: TableEncoder) -> list[str]:
    by_kind = collections.defaultdict(list)
    for name, encoding in encoder.encodings().items():
        by_kind[_COLUMN_KINDS[encoding.kind]].append(name)
    if encoder.dropped:
        by_kind["Left out, as ids"] = encoder.dropped
    return [f"{kind}: {columns.listing(names, _NAMES_SHOWN)}" for kind, names in by_kind.items()]


def _describe_target(labelled: Labelled) -> str:
    targets = labelled.rows.prototype.y
    if targets.task == "multilabel":
        return f"{targets.width:,} labels"
    kind, other = f"{targets.width:,} classes", "regression"
    if targets.task == "regression":
        kind, other = "amounts", "classification"
    if not labelled.has_whole_numbers or targets.width == 2:
        return kind
    return f'whole numbers, taken as {kind} (if that is wrong, pass task="{other}")'


def describe_rows_held(model: PipelineModel) -> str:
    if (found := model.holder_of_neighbors()) is None:
        return "The model holds no training rows."
    count = found.schema.shapes["positions"][0]
    return f"The model holds all {count:,} training rows, and so do its files."


def name_score(model: PipelineModel) -> str:
    return f"held-out {DEFAULT_NAMES[model.predictor.learned_task]} of {model.held_out_score:.3f}"


def describe_score(model: PipelineModel, rows: Table, has_class_weights: bool) -> Iterator[str]:
    """Yield report lines on a model's held-out score. `rows` are its predictor's training rows."""
    if model.held_out_score is None:
        yield "There are too few distinct rows, in all or in each class, for a held-out score."
        return
    rows = rows.without_weightless_rows()
    targets = rows.y
    weights = (rows.without_class_weights()[0] if has_class_weights else rows).weights
    if isinstance(targets, Classes):
        yield from _describe_classes(model, rows.replace(weights=weights), has_class_weights)
    else:
        constant = np.broadcast_to(targets.mean(weights), (len(weights), targets.width))
        baseline = Scoring.for_task(None, targets.task).of_predictions(targets, constant, weights)
        yield _against_constant(DEFAULT_NAMES[targets.task], model.held_out_score, baseline)
    if isinstance(targets, Numbers):
        yield _describe_errors(*_held_out(model, rows))
    equal = EqualRows(rows.replace(counts=np.ones(len(rows))))
    if (share := np.mean(equal.sizes[equal.sets] > 1)) > _NOTABLE_REPEATS:
        yield (
            f"{share:.0%} of the rows are equal to another. The score is for rows unlike all of "
            "these, and is too low if new rows will repeat them."
        )


def _against_constant(name: str, score: float, baseline: float) -> str:
    return f"Held-out {name}: {score:.3f}, where a constant gets {baseline:z.3f}"


def _held_out(model: PipelineModel, rows: Table) -> tuple[Table, np.ndarray]:
    """Return the rows that a fold has held out, and the model's predictions for them."""
    found = model.held_out_predictions[rows.row_numbers]
    is_held = ~np.isnan(found[:, 0])
    return rows.take(is_held), found[is_held]


def _describe_classes(model: PipelineModel, rows: Table, has_class_weights: bool) -> Iterator[str]:
    """Yield report lines on held-out accuracy, or on AUC and recall if classes are imbalanced."""
    shares = rows.y.mean(rows.weights)
    accuracy = _against_constant("accuracy", model.held_out_score, shares.max())
    if not has_class_weights and shares[shares > 0].min() >= _RARE * shares.max():
        yield accuracy
        return
    held, found = _held_out(model, rows)
    labels, weights = held.y.values, held.weights
    if len(present := np.unique(labels)) < 2:  # as under a splitter of time
        yield accuracy
        return
    rarest = present[shares[present].argmin()]
    is_rarest, is_flagged = labels == rarest, found.argmax(axis=1) == rarest
    auc = roc_auc_score(is_rarest, found[:, rarest], sample_weight=weights)
    if len(present) == 2:
        yield _against_constant("AUC", auc, 0.5)
    elif has_class_weights:
        score = Scoring("balanced_accuracy", held.y.task).of_predictions(held.y, found, weights)
        yield _against_constant("balanced accuracy", score, 1 / len(present))
    else:
        yield accuracy
    recall = np.average(is_flagged, weights=weights * is_rarest)
    false_alarms = np.average(is_flagged, weights=weights * ~is_rarest)
    yield (
        f"Rarest class, {columns.listing(model.predictor.classes[[rarest]])} with "
        f"{shares[rarest]:.1%} of the rows: {f'AUC {auc:.3f}, ' * (len(present) > 2)}recall "
        f"{recall:.1%}, and {false_alarms:.1%} of the other rows are taken for it"
    )


def _describe_errors(held: Table, found: np.ndarray) -> str:
    """Describe the first targets' mean absolute errors, beside those of predicting the median."""
    y, weights = held.y.values[:, :_NAMES_SHOWN], held.weights
    medians = np.quantile(y, 0.5, axis=0, weights=weights, method="inverted_cdf")
    own, constant = (
        ", ".join(map(_amount, np.average(np.abs(y - guesses), axis=0, weights=weights)))
        + ", …" * (held.y.width > _NAMES_SHOWN)
        for guesses in (found[:, :_NAMES_SHOWN], medians)
    )
    return f"Held-out mean absolute error: {own}, where a constant gets {constant}"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
