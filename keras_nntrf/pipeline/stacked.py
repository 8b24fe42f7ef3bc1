"""`StackedLayer`, the reducer that is made of several predictors.

Its members are chains of layers, so it lives above the other layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor
from keras_nntrf.backend.parallel import one_blas_thread
from keras_nntrf.data import checks, sampling
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.sources import Source
from keras_nntrf.data.table import Table
from keras_nntrf.layers.base import Learned
from keras_nntrf.layers.frozen import (
    Weights,
    WithHeldOutScore,
    in_numpy_if_eager,
    named_weights,
    stored_group,
    with_repeated_rows,
)
from keras_nntrf.layers.importances import root_mean_squares
from keras_nntrf.layers.kernel_ridge import capped_inputs, input_weights, require_within_limits
from keras_nntrf.layers.reducer import Arrays, Reducer
from keras_nntrf.layers.schema import Facts
from keras_nntrf.layers.trained import WithTrainingResult
from keras_nntrf.methods import stacking
from keras_nntrf.methods.alignment import OutputMap
from keras_nntrf.methods.layout import (
    Layout,
    LayoutSettings,
    Predicted,
    Trust,
    explained_share,
    lay_out,
)
from keras_nntrf.methods.propagation import Guesses
from keras_nntrf.methods.repeated_rows import RepeatedRows
from keras_nntrf.methods.stacking import Blend, Sign, weighted_mean
from keras_nntrf.methods.trend import Trend
from keras_nntrf.pipeline import members as member
from keras_nntrf.pipeline.members import FittedMember
from keras_nntrf.validation.calibration import Calibration
from keras_nntrf.validation.cross_fitting import HeldOut
from keras_nntrf.validation.inner_folds import InnerFolds
from keras_nntrf.validation.scores import Scoring

_LAYOUT = LayoutSettings()


@keras.saving.register_keras_serializable(package="keras_nntrf")
class StackedLayer(WithHeldOutScore, WithTrainingResult, Reducer):
    """Supervised dimensionality reduction by a weighted mean of several predictors.

    The members are fitted on shared folds, and weighted by their out-of-fold predictions. The mean
    is calibrated, and laid out as `NonlinearLayer` lays out its own prediction. A member without
    weight is not stored, and a second `adapt` fits only those that the first has kept.

    The layer holds training rows if a member does, or if `members` is "auto". It takes dense rows
    in memory, with up to 5,000 columns, and 1,000 classes or targets.

    Args:
        size: The number of outputs. None is the number of columns, up to 10.
        members: A list of unadapted predictors, or of lists of layers that end in one. The stack
            fits copies of them. `"auto"` takes those that suit the data, of kernel ridge
            regression, boosted trees, a small network, and `DeepMetricLayer` with KNN.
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
        task: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = checks.optional_size(size)
        is_auto = isinstance(members, str) and members == "auto"
        self.members = "auto" if is_auto else tuple(member.described(members))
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
        """Learn afresh. If this fails, the layer stays as it was.

        The arguments are those of `NNTrfLayer.adapt`.
        """
        source = Source(x, y, sample_weight, class_weight, steps, groups=groups, cv=cv)
        self._adapt(source, self._options_for(FitOptions(verbose), unlabeled, align_to))

    def _stored_members(self) -> list[str]:
        return (self._schema and self._schema.facts.members) or []

    @property
    def holds_rows(self) -> bool:  # type: ignore[override]
        known = self._stored_members() or self.members
        if isinstance(known, str) or (self._schema and "repeated_points" in self._schema.shapes):
            return True
        return any(map(member.holds_rows, known))

    @property
    def member_weights(self) -> pd.Series:
        """The weights of the members that are stored, by their layers' names. They sum to 1."""
        self._require_adapted()
        names = list(map(member.name_of, self._stored_members()))
        return pd.Series(self.blend_weights.numpy(), names, np.float64, "weight")

    def _fit_members(self, rows: Table, options: FitOptions, bar: Any) -> list[FittedMember]:
        chosen = self._stored_members() or self.members
        if isinstance(chosen, str):
            chosen = member.described(member.members_for(rows, keep_rows=True))
        bar.target, fitted = len(chosen) + 1, []
        for position, description in enumerate(chosen):
            layers = member.layers_of(description, self.variable_dtype, self.seed)
            backup = options.backup.part(f"member{position}")
            own = FitOptions(0, options.callbacks, backup, options.validation_data)
            fitted.append(member.fit_member(layers, rows, own))
            bar.add(1)
        return fitted

    def _learn(self, table: Table, options: FitOptions, /) -> Learned:
        table = table.without_absent_classes()
        require_within_limits(table, type(self).__name__)
        # Without a seed the folds are fixed all the same, or a member could not resume its backup.
        rows = sampling.sample_rows(table, len(table), self.seed or 0)
        rows, class_weights = rows.without_class_weights()
        scaling, task = Scaling.for_kernel(rows), rows.y.task
        inputs = input_weights(rows, scaling, self.variable_dtype)
        rows = stacking.with_shared_folds(rows)
        bar = keras.utils.Progbar(1, verbose=options.verbose)
        fitted = self._fit_members(rows, options, bar)

        judged = _weigh(fitted, rows, class_weights, may_drop=not self._stored_members())
        if not judged.trust.with_copies:
            self._warn_of_no_signal("the principal components of `x`")
        kept, blend = judged.members, judged.blend
        descriptions = [own.description for own in kept]
        weights = inputs | named_weights({"blend": blend, "sign": judged.sign}) | _weights_of(kept)

        def standardized(part: Table) -> Table:
            part = part.with_class_factors(class_weights)
            return part.map_inputs(lambda x: scaling.apply(x).astype(np.float32))

        def gradients(part: Table, factors: np.ndarray) -> np.ndarray:
            squares = [own.gradients(part, factors) ** 2 for own in kept]
            return np.sqrt(weighted_mean(squares, blend.weights))

        if task == "regression":
            weights |= named_weights({"trend": Trend.of(standardized(rows))})
        own = self._predict(descriptions, task, backend.NUMPY, weights, judged.folds.sample.x)
        placed = judged.to_place(own, standardized)
        size, held = checks.resolve_size(self.size, rows.x.shape[1]), placed.folds.held
        with one_blas_thread:
            layout, outputs = lay_out(placed, size, _LAYOUT)
        effects = root_mean_squares(gradients, rows)
        weights = weights | named_weights({"layout": layout})
        scored = HeldOut(held.row_numbers, judged.held_out)
        if self.members == "auto" or any(map(member.holds_rows, descriptions)):
            weights |= named_weights({"repeated": RepeatedRows.of(standardized(rows), scored)})
        weights["reliance"] = effects / (effects.sum() or 1)

        score = Scoring.for_task(None, task).of_predictions(held.y, judged.held_out, held.weights)
        training = next(filter(None, (own.training for own in reversed(fitted))), None)
        bar.add(1, [("held_out_score", score)])
        return Learned(
            size,
            weights,
            Facts(held_out_score=score, members=descriptions, training=training),
            held_out=HeldOut(held.row_numbers, outputs),
            scored=scored,
            held_out_features=lambda: np.hstack([placed.held_out, held.x]),
            gradients=gradients,
        )

    def _predict(
        self, members: Sequence[str], task: str, ops: Ops, weights: Weights, x: Tensor
    ) -> Tensor:
        trend, found = stored_group(weights, Trend, "trend"), []
        within = x if trend is None else trend.within_range(x, weights["mean"], weights["scale"])
        for position, description in enumerate(members):
            start = f"member{position}_"
            own = {k.removeprefix(start): v for k, v in weights.items() if k.startswith(start)}
            found.append(member.predict(description, self.variable_dtype, ops, own, within))
        blend = stored_group(weights, Blend, "blend")
        predictions = blend.calibrated(weighted_mean(found, blend.weights), task)
        if trend is not None:
            predictions = predictions + trend.beyond_range(capped_inputs(ops, weights, x))
        sign = stored_group(weights, Sign, "sign")
        return predictions if sign is None else sign.kept(predictions)

    def scores(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        """Return the stack's probabilities or numbers for a float matrix, using only `ops`."""
        task = self.learned_target().task
        predictions = self._predict(self._stored_members(), task, ops, weights, x)
        predictions = with_repeated_rows(weights, predictions, capped_inputs(ops, weights, x))
        tempering = stored_group(weights, Calibration, "tempering")
        return predictions if tempering is None else stacking.tempered(predictions, tempering)

    def _judged_on_labels(self, learned: Learned, guesses: Guesses) -> Learned:
        """Also make the probabilities as sure as the guesses were right on held-out rows."""
        held, members = guesses.held, learned.facts.members or []
        found = self._predict(members, held.y.task, backend.NUMPY, learned.weights, held.x)
        found = stacking.with_likeliest(found, guesses.probabilities.argmax(axis=1))
        tempering = stacking.tempering(found, held)
        learned = learned.replace(
            weights=learned.weights | named_weights({"tempering": tempering}),
            scored=HeldOut(held.row_numbers, stacking.tempered(found, tempering)),
        )
        return super()._judged_on_labels(learned, guesses)

    def _coordinates(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        task = self.learned_target().task
        predictions = self._predict(self._stored_members(), task, ops, weights, x)
        return stored_group(weights, Blend, "blend").coordinates(predictions, task)

    def _outputs(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        layout = stored_group(weights, Layout, "layout")
        return layout.apply(self._coordinates(ops, weights, x), capped_inputs(ops, weights, x))

    def _transform(self, ops: Ops, weights: Weights, x: Tensor) -> Tensor:
        return in_numpy_if_eager(self._outputs, ops, weights, x)

    def _last_features(self, weights: Arrays, x: Any) -> np.ndarray:
        ops = backend.NUMPY
        return np.hstack([self._coordinates(ops, weights, x), capped_inputs(ops, weights, x)])

    def _with_mapped_outputs(self, weights: Arrays, change: OutputMap) -> Arrays:
        layout = stored_group(weights, Layout, "layout").mapped(change)
        return weights | named_weights({"layout": layout})


class _Judged(NamedTuple):
    """What the members' out-of-fold predictions have shown."""

    members: list[FittedMember]  # that have weight
    blend: Blend
    sign: Sign | None
    folds: InnerFolds
    held_out: np.ndarray  # the stack's predictions for `folds.held`
    trust: Trust

    def to_place(self, own: np.ndarray, standardized: Callable[[Table], Table]) -> Predicted:
        """`own` are the stack's predictions for `folds.sample`."""
        folds, task = self.folds.mapped(standardized), self.folds.sample.y.task
        own, held_out = (self.blend.coordinates(found, task) for found in (own, self.held_out))
        explained = explained_share(held_out, folds.held)
        return Predicted(folds, own, held_out, held_out, explained, self.trust)


def _weigh(
    members: Sequence[FittedMember], rows: Table, class_weights: np.ndarray, may_drop: bool
) -> _Judged:
    is_held = np.all([np.isin(rows.row_numbers, own.held_out.row_numbers) for own in members], 0)
    folds = stacking.judged_on(rows, is_held)
    found = [own.held_out.of(folds.held.row_numbers) for own in members]
    shares = stacking.best_weights(found, folds.held, may_drop)
    mean = weighted_mean(found, shares)
    trust = _LAYOUT.trust(folds, mean)
    # A calibration for rows never seen would erase what is known only from copies.
    calibrate = trust.for_new_rows == trust.with_copies
    blend = Blend.of(shares[shares > 0], mean, folds, calibrate)
    blend = blend._replace(shifts=blend.shifts + np.log(class_weights))
    kept = [own for own, share in zip(members, shares, strict=True) if share > 0]
    held_out, sign = blend.calibrated(mean, rows.y.task), None
    if rows.y.task == "regression":
        sign = Sign.of(held_out, folds.held.weights, rows.y.values)
        held_out = sign.kept(held_out)
    return _Judged(kept, blend, sign, folds, held_out, trust)


def _weights_of(members: Sequence[FittedMember]) -> Arrays:
    return {
        f"member{position}_{name}": value
        for position, own in enumerate(members)
        for name, value in own.weights.items()
    }
