"""The nonlinear method from end to end."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from keras_nntrf import backend
from keras_nntrf.backend import Tensor
from keras_nntrf.backend.chunking import chunks_of
from keras_nntrf.data import sampling
from keras_nntrf.data.scaling import Scaling
from keras_nntrf.data.table import Table
from keras_nntrf.data.targets import Classes
from keras_nntrf.methods.kernel import confidence
from keras_nntrf.methods.kernel.halfway import lay_out_halfway
from keras_nntrf.methods.kernel.layout import Layout, Seen, lay_out
from keras_nntrf.methods.kernel.ramps import Ramps
from keras_nntrf.methods.kernel.ridge import SHARPNESSES, Examples, Part, Plan, Scorer
from keras_nntrf.validation import scores

NUM_STEPS = len(SHARPNESSES) + 1
_NUM_FOLDS, _MAX_ROWS_IN_FOLDS = 3, 10_000
_ROWS_FOR_EFFECTS = 1000


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The map from standardised rows to outputs, on arrays or tensors."""

    scorer: Scorer
    has_softmax: bool
    layout: Layout

    def apply(self, x: Tensor) -> Tensor:
        scores = self.scorer.apply(x)
        return self.layout.apply(
            backend.ops_for(x).softmax(scores) if self.has_softmax else scores, x
        )

    def to_weights(self) -> dict[str, np.ndarray]:
        groups: dict[str, Any] = {"layout": self.layout, "knots": self.scorer.ramps}
        groups |= self.scorer.parts
        return {
            f"{group}_{field}": value
            for group, values in groups.items()
            for field, value in values._asdict().items()
        }

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], has_softmax: bool) -> "Embedding":
        def read(kind: Any, group: str) -> Any:
            return kind(*(weights[f"{group}_{field}"] for field in kind._fields))

        scorer = Scorer(read(Ramps, "knots"), {view: read(Part, view) for view in SHARPNESSES})
        return cls(scorer, has_softmax, read(Layout, "layout"))


class Outcome(NamedTuple):
    embedding: Embedding
    effects: np.ndarray  # of each column
    held_out_score: float
    trust: float


def _examples(table: Table, scaling: Scaling, like: Table) -> Examples:
    """With weights of mean 1, and numeric targets standardised as those of `like`."""
    x = np.concatenate([scaling.apply(table.x[r]).astype(np.float32) for r in chunks_of(table.x)])
    targets = table.y.matrix()
    if like.summary.targets is not None:
        targets = Scaling.from_moments(like.summary.targets).apply(targets)
    elif isinstance(table.y, Classes) and table.y.width == 2:
        targets = targets[:, 1:]  # one score tells two classes apart
    return Examples(x, targets, table.weights / table.weights.mean())


def _offset_metric(plan: Plan, trust: float) -> np.ndarray:
    """The plain metric, with as much of the learned one as has proved itself, up to a half."""
    share = trust * plan.shares["turned"] / 2
    plain, turned = (plan.choices[view].metric for view in ("plain", "turned"))
    pairs = (np.diag(plain), 1 - share), (turned, share)
    return np.hstack([m * np.sqrt(part) / (np.linalg.norm(m) or 1) for m, part in pairs])


def _score(sample: Table, given: Examples, predictions: np.ndarray) -> float:

    truth = sample.y.values if isinstance(sample.y, Classes) else given.targets
    if isinstance(sample.y, Classes) and sample.y.width == 2:
        predictions = np.hstack([1 - predictions, predictions])
    default = next(iter(scores.BY_TASK[sample.y.task].values()))
    return default(truth, predictions, sample.weights)


def learn(
    table: Table, scaling: Scaling, size: int, seed: int, after_step: Callable[[], None]
) -> Outcome:
    """For distinct rows in random order."""
    generator = np.random.default_rng(seed)
    everything = given = _examples(table, scaling, table)
    sample = table
    if len(table) > _MAX_ROWS_IN_FOLDS:
        sample = sampling.shuffled_sample(table, _MAX_ROWS_IN_FOLDS, seed)
        given = _examples(sample, scaling, table)
    plan = Plan.from_folds(given, sampling.fold_numbers(sample, _NUM_FOLDS), generator, after_step)
    scorer = plan.fit(given, everything, generator)

    effects = scorer.effects(given.take(slice(_ROWS_FOR_EFFECTS)), generator)

    predictions, held_out = scorer.apply_in_chunks(given.x), plan.held_out
    trust, score = confidence.trust(held_out, given), _score(sample, given, held_out)
    separation = confidence.separation(held_out, given) if isinstance(table.y, Classes) else 0
    # A single score keeps rows in order. Of several classes, the likeliest must stand out.
    has_softmax = isinstance(table.y, Classes) and table.y.width > 2
    if has_softmax:
        slope, shifts = confidence.calibrate(held_out, given)
        scorer = scorer.rescaled(slope, shifts)
        predictions, held_out = (
            scipy.special.softmax(scores * slope + shifts, axis=1)
            for scores in (predictions, held_out)
        )
    seen = Seen(given.x, predictions, held_out, given.weights / given.weights.sum(), has_softmax)
    layout = lay_out_halfway(seen, size, sample.y.values) if has_softmax and trust == 1 else None
    layout = layout or lay_out(seen, size, _offset_metric(plan, trust), trust, separation)
    return Outcome(Embedding(scorer, has_softmax, layout), effects, score, trust)
