"""`StackedLayer`, the reducer that is made of several predictors.

Its members are chains of layers, so it lives above the other layers.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.scaling import Scaling, standardized
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table
from keras_nntrf.layers.fit import Fit, root_mean_squares
from keras_nntrf.layers.frozen import (
    Weights,
    WithHeldOutScore,
    corrected_by_copies,
    in_numpy_if_eager,
    named_weights,
    stored_group,
)
from keras_nntrf.layers.kernel_ridge import capped_inputs, input_weights, require_within_limits
from keras_nntrf.layers.nonlinear import WithMap, stored_map
from keras_nntrf.layers.reducer import Arrays
from keras_nntrf.layers.schema import Facts, Schema
from keras_nntrf.layers.trained import WithTrainingResult
from keras_nntrf.methods.copy_correction import CopyCorrection
from keras_nntrf.methods.map.layout import Predicted
from keras_nntrf.methods.propagation import Guesses
from keras_nntrf.methods.stack import stacking
from keras_nntrf.methods.stack.stacking import Blend, Sign, weighted_mean
from keras_nntrf.methods.stack.trend import Trend
from keras_nntrf.pipeline import members as member
from keras_nntrf.pipeline.members import Chain, Member
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.scores import Scoring
from keras_nntrf.validation.significance import Trust


@keras.saving.register_keras_serializable(package="keras_nntrf")
class StackedLayer(WithHeldOutScore, WithTrainingResult, WithMap):
    """Supervised dimensionality reduction by a stack: a weighted mean of predictors, its members.

    The members are fitted on shared folds, and weighted by their out-of-fold predictions. The mean
    is calibrated, and rows are embedded by it and by their relevant columns. A member of weight 0
    is not stored, and a second `adapt` fits only those that the first has kept.

    The layer holds training rows if a member does, or if `members` is "auto". It takes dense rows
    in memory, with up to 5,000 columns, and 1,000 classes or targets.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        members: A list of unadapted predictors, or of lists of layers that end in one. The stack
            fits copies of them. `"auto"` takes those that suit the data, of kernel ridge
            regression, boosted trees, a small network, and `DeepMetricLayer` with KNN.
        target_weight: How much the labels shape the map: at 0 not at all, and at 1 it shows little
            but the prediction.
        task: `"classification"`, `"multilabel"`, `"regression"`, or `"auto"` to tell from `y`.
        seed: An integer that fixes the folds, and any member that has no seed of its own.

    Example:

    >>> import keras_nntrf as nntrf
    >>> x, y = nntrf.datasets.make_doughnut(500, seed=0)
    >>> layer = nntrf.StackedLayer(2, seed=0)
    >>> layer.adapt(x, y, verbose=0)
    >>> tuple(layer(x).shape), layer.held_out_score > 0.9
    ((500, 2), True)
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        members: Sequence[Any] | str = "auto",
        target_weight: float = 0.5,
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = checks.optional_size(size)
        is_auto = isinstance(members, str) and members == "auto"
        if not (is_auto or (members and isinstance(members, list | tuple))):
            raise ValueError(
                f'`members` must be "auto" or a list of predictors. Received: {members!r}'
            )
        self.members = "auto" if is_auto else tuple(Member.of(own).to_json() for own in members)
        self.target_weight = checks.proportion("target_weight", target_weight)
        self.task = checks.task(task)
        self.seed = checks.seed(seed)

    def get_settings(self) -> dict[str, Any]:
        members = self.members if isinstance(self.members, str) else list(self.members)
        return {**super().get_settings(), "members": members}

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
        groups: Any = None,
        cv: Any = None,
        unlabeled: Any = None,
        align_to: keras.Layer | None = None,
    ) -> None:
        """Fit the stacking ensemble and its embedding. On failure, the layer stays as it was.

        The arguments are those of `NNTrfLayer.adapt`.
        """
        source = Source(x, y, sample_weight, class_weight, steps, groups=groups, cv=cv)
        self._adapt(source, self._options_for(FitOptions(verbose), unlabeled, align_to))

    def _known_members(self) -> list[Member]:
        """List a stack's base models: those that an earlier fit kept, or else the user's."""
        given = () if isinstance(self.members, str) else self.members
        return list(map(Member.of, (self._schema and self._schema.facts.members) or given))

    @property
    def holds_rows(self) -> bool:  # type: ignore[override]
        if self._schema is not None:
            return (
                any(own.holds_rows for own in self._known_members())
                or "repeated_points" in self._schema.shapes
            )
        return self.members == "auto" or any(own.holds_rows for own in self._known_members())

    @property
    def member_weights(self) -> pd.Series:
        """The weights of a stacking ensemble's stored base models, by name. They sum to 1."""
        self._require_adapted()
        names = [own.name for own in self._known_members()]
        return pd.Series(self.blend_weights.numpy(), names, np.float64, "weight")

    def _fit_members(self, rows: Table, options: FitOptions, bar: Any) -> list[Chain]:
        chosen = known = self._known_members()
        if not known:
            chosen = [
                Member(tuple(own)) for own in member.members_for(rows, True, options.is_quick)
            ]
        bar.target = len(chosen) + 1
        chains: list[Chain] = []
        for position, own in enumerate(chosen):
            backup = options.backup.part(f"member{position}")
            given = FitOptions(
                0, options.callbacks, backup, options.validation_data, is_quick=options.is_quick
            )
            if known or not member.is_needless(own, chains):
                chains.append(own.fit(rows, given, self.variable_dtype, self.seed))
            bar.add(1)
        return chains

    def _learn(self, table: Table, options: FitOptions, /) -> Fit:
        table = table.without_absent_classes()
        require_within_limits(table, type(self).__name__)
        # Without a seed the folds are fixed all the same, or a member could not resume its backup.
        rows = sampling.sample_rows(table, len(table), self.seed or 0)
        rows, class_weights = rows.without_class_weights()
        scaling, task = Scaling.for_kernel(rows), rows.y.task
        weights = input_weights(rows, scaling, self.variable_dtype)

        def in_deviations(part: Table) -> Table:
            part = part.with_class_factors(class_weights)
            return part.map_inputs(lambda x: scaling.apply(x).astype(np.float32))

        rows = stacking.with_shared_folds(rows, options.is_quick)
        bar = keras.utils.Progbar(1, verbose=options.verbose)
        chains = self._fit_members(rows, options, bar)
        kept, blend, folds, held_out, trust = _weigh(
            chains, rows, class_weights, self._schema is None
        )
        if not trust.with_copies:
            self._warn_of_no_signal("a map of the columns alone")

        members = [
            Member(tuple(s.layer for s in c), tuple(f.schema for f in member.fits_of(c)))
            for c in kept
        ]
        holds_rows = self.members == "auto" or any(own.holds_rows for own in members)
        weights |= _weights_of(kept) | named_weights({"blend": blend})
        own = _predict(members, task, backend.NUMPY, weights, folds.sample.x)
        scored, standard = HeldOut(folds.held.row_numbers, held_out), in_deviations(rows)
        if holds_rows:
            weights |= named_weights({"repeated": CopyCorrection.of(standard, scored)})
        if task == "regression":
            sign = _sign(weights, in_deviations(folds.sample), own, held_out)
            own, scored = sign.kept(own), scored._replace(outputs=sign.kept(held_out))
            weights |= named_weights({"trend": Trend.of(standard), "sign": sign})

        by_member = list(map(member.gradients_of, kept))

        def gradients(part: Table, factors: np.ndarray) -> np.ndarray:
            return np.sqrt(weighted_mean([f(part, factors) ** 2 for f in by_member], blend.weights))

        effects, held = (
            root_mean_squares(gradients, rows),
            folds.held.with_class_factors(class_weights),
        )
        weights["reliance"] = effects / (effects.sum() or 1)
        score = Scoring.for_task(None, task).of_predictions(held.y, scored.outputs, held.weights)
        trainings = (fit.facts.training for chain in chains[::-1] for fit in member.fits_of(chain))
        facts = Facts(
            held_out_score=score,
            members=[own.to_json() for own in members],
            training=next(filter(None, trainings), None),
        )
        own, held_out = (blend.coordinates(found, task) for found in (own, scored.outputs))
        predicted = Predicted(folds.mapped(in_deviations), own, held_out, held_out, trust)
        fit = Fit(0, weights, facts, scored=scored, gradients=gradients)
        fit = self._with_map(fit, predicted, holds_rows)
        if options.is_quick:  # so are any further fits on folds
            quick = FitOptions(is_quick=True)
            fit = fit.replace(refit=lambda part: self.unadapted_copy()._learn(part, quick))
        bar.add(1, [("held_out_score", score)])
        return fit

    def _judged_on_labels(self, fit: Fit, guesses: Guesses) -> Fit:
        """Calibrate a semi-supervised stack by how often held-out pseudo-labels were right."""
        held = guesses.held
        found = _predictions(backend.NUMPY, fit.schema, fit.weights, held.x)
        found = stacking.with_likeliest(found, guesses.probabilities.argmax(axis=1))
        tempering = stacking.tempering(found, held)
        weights = fit.weights | named_weights({"tempering": tempering})
        scored = HeldOut(held.row_numbers, stacking.tempered(found, tempering))
        return super()._judged_on_labels(fit.replace(weights=weights, scored=scored), guesses)

    def _map_inputs(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> tuple:
        return map_inputs(ops, schema, weights, x)

    @in_numpy_if_eager
    def _transform(self, ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
        return stored_map(weights).apply(*map_inputs(ops, schema, weights, x))


def scores(ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
    """Return a stacking ensemble's class probabilities or regression predictions for raw rows."""
    predictions = _predictions(ops, schema, weights, x)
    predictions = corrected_by_copies(weights, predictions, capped_inputs(ops, weights, x))
    tempering = stored_group(weights, Calibration, "tempering")
    return predictions if tempering is None else stacking.tempered(predictions, tempering)


def map_inputs(ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return what a stacking ensemble embeds rows from: predictions and standardised inputs."""
    blend, predictions = (
        stored_group(weights, Blend, "blend"),
        _predictions(ops, schema, weights, x),
    )
    return blend.coordinates(predictions, schema.target.task), capped_inputs(ops, weights, x)


def _predictions(ops: Ops, schema: Schema, weights: Weights, x: Tensor) -> Tensor:
    dtype = backend.dtype_of(weights["blend_weights"])
    members = [member.from_json(text, dtype) for text in schema.facts.members or ()]
    return _predict(members, schema.target.task, ops, weights, x)


def _predict(members: Sequence[Member], task: str, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
    trend, found = stored_group(weights, Trend, "trend"), []
    within = x if trend is None else trend.within_range(x, weights["mean"], weights["scale"])
    for position, own in enumerate(members):
        start = f"member{position}_"
        its = {k.removeprefix(start): v for k, v in weights.items() if k.startswith(start)}
        found.append(own.predict(ops, its, within))
    blend = stored_group(weights, Blend, "blend")
    predictions = blend.calibrated(weighted_mean(found, blend.weights), task)
    if trend is not None:
        unlimited = {name: weights[name] for name in ("mean", "scale", "fill")}
        predictions = predictions + trend.beyond_range(standardized(ops, unlimited, x))
    sign = stored_group(weights, Sign, "sign")
    return predictions if sign is None else sign.kept(predictions)


def _weigh(
    chains: Sequence[Chain], rows: Table, class_weights: np.ndarray, may_drop: bool
) -> tuple[list[Chain], Blend, InnerFolds, np.ndarray, Trust]:
    """Weight and calibrate a stacking ensemble's members by their out-of-fold predictions.

    Returns:
        The members that have weight, their blend, the folds that all of them have held out, the
        stack's predictions for `folds.held`, and the confidence that they beat chance.
    """
    nothing = HeldOut(np.empty(0, int), np.empty((0, rows.y.width)))
    by_member = [chain[-1].held_out or nothing for chain in chains]
    is_held = np.all([np.isin(rows.row_numbers, own.row_numbers) for own in by_member], 0)
    folds = stacking.judged_on(rows, is_held)
    found = [own.of(folds.held.row_numbers) for own in by_member]
    shares = stacking.best_weights(found, folds.held, may_drop)
    mean = weighted_mean(found, shares)
    trust = Trust.of(folds, mean)
    # A calibration for rows never seen would erase what is known only from copies.
    blend = Blend.of(shares[shares > 0], mean, folds, trust.for_new_rows == trust.with_copies)
    blend = blend._replace(shifts=blend.shifts + np.log(class_weights))
    kept = [chain for chain, share in zip(chains, shares, strict=True) if share > 0]
    return kept, blend, folds, blend.calibrated(mean, rows.y.task), trust


def _sign(weights: Arrays, rows: Table, own: np.ndarray, held_out: np.ndarray) -> Sign:
    """Fit the correction that makes regression predictions keep the targets' sign and total."""
    sign = Sign.of(np.vstack([own, held_out]), rows.y.values)
    whole, from_copies = (corrected_by_copies(weights, f * sign.kept(own), rows.x) for f in (1, 0))
    return sign.with_total(rows, whole - from_copies, from_copies)


def _weights_of(chains: Sequence[Chain]) -> Arrays:
    return {
        f"member{position}_{place}_{name}": value
        for position, chain in enumerate(chains)
        for place, fit in enumerate(member.fits_of(chain))
        for name, value in fit.weights.items()
    }
