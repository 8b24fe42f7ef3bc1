"""The few lines in which `auto_pipeline` says what it has done."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from keras_nntrf.auto.survey import Survey
from keras_nntrf.data import columns
from keras_nntrf.layers.frozen import FrozenLayer
from keras_nntrf.pipeline.model import PipelineModel
from keras_nntrf.validation.scores import Scoring

_NAMES_SHOWN = 5
_COLUMN_KINDS = {
    "number": "Numbers",
    "boolean": "Yes or no",
    "code": "Categories",
    "text": "Categories",
    "date": "Dates",
    "words": "Free text, by its words",
}
_SCORE_NAMES = {"classification": "accuracy", "multilabel": "macro F1", "regression": "R²"}


def describe_choice(survey: Survey, layers: Sequence[FrozenLayer]) -> Iterator[str]:
    yield from _describe_columns(survey)
    yield f"Target: {_describe_target(survey)}"
    kinds = (type(layer).__name__ for layer in layers)
    yield f"Layers for {survey.num_rows:,} rows: {', '.join(kinds)}"


def _describe_columns(survey: Survey) -> list[str]:
    if survey.encoder is None:
        return [f"Numbers: all {survey.sample.x.shape[1]:,} columns"]
    by_kind = collections.defaultdict(list)
    for name, encoding in survey.encoder.encodings().items():
        by_kind[_COLUMN_KINDS[encoding.kind]].append(name)
    if survey.encoder.dropped:
        by_kind["Left out, as ids"] = survey.encoder.dropped
    return [f"{kind}: {columns.listing(names, _NAMES_SHOWN)}" for kind, names in by_kind.items()]


def _describe_target(survey: Survey) -> str:
    targets = survey.sample.y
    if targets.task == "multilabel":
        return f"{targets.width:,} labels"
    kind, other = f"{targets.width:,} classes", "regression"
    if targets.task == "regression":
        kind, other = "amounts", "classification"
    if not survey.has_whole_numbers or targets.width == 2:
        return kind
    return f'whole numbers, taken as {kind} (if that is wrong, pass task="{other}")'


def describe_score(survey: Survey, model: PipelineModel) -> str:
    # `NNTrfLayer` has no score of its own, but the KNN has judged its out-of-fold outputs.
    records = (layer.schema.metadata for layer in (model.reducer, model.predictor))
    score = next(record["held_out_score"] for record in records if "held_out_score" in record)
    if score is None:
        return "There are too few distinct rows for a held-out score."
    targets, weights = survey.sample.y, survey.sample.weights
    constant = np.tile(targets.mean(weights), (len(weights), 1))
    baseline = Scoring.for_task(None, targets.task).of_predictions(targets, constant, weights)
    name = _SCORE_NAMES[targets.task]
    return f"Held-out {name}: {score:.3f}, where a constant gets {baseline:z.3f}"
