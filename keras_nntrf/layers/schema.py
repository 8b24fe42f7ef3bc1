"""What a layer has learned besides its weights, and its JSON form in saved files."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from keras_nntrf.compat import migrations
from keras_nntrf.data.columns import encodings
from keras_nntrf.data.columns.encodings import Encoding
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.methods.network.training import TrainingRecord

FORMAT = 5

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class LearnedTarget:
    """What a supervised layer has learned to predict."""

    task: str
    classes: list[Any] | None = None  # or the names of several labels
    given_as: str | None = None  # as in `Column`

    @classmethod
    def of(cls, targets: Targets) -> "LearnedTarget":
        given_as = targets.given_as if isinstance(targets, Classes) else None
        return cls(targets.task, targets.names, given_as)


@dataclasses.dataclass(frozen=True)
class Importances:
    """Which inputs a prediction relies on.

    Attributes:
        shares: One per input, for a layer that does not keep them as the weight `reliance`.
        chance_share: The share that an input of pure noise gets.
        by_class: For each class, its label, the positions of its main columns, and their shares.
        before_projection: After a `PCALayer`, the name and share of each original column.
    """

    shares: list[float] | None = None
    chance_share: float = 0.0
    by_class: list[tuple[Any, list[int], list[float]]] | None = None
    before_projection: list[tuple[Any, float]] | None = None


@dataclasses.dataclass(frozen=True)
class Selection:
    """The record of a feature selection: the number of subsets tried, or the error ratios."""

    evaluations: int = 0
    ratios: list[list[float]] | None = None


@dataclasses.dataclass(frozen=True)
class TablePlan:
    """A table encoder's encoding and input name for each kept column, and the columns it drops."""

    encodings: list[Encoding]
    input_names: list[str]
    dropped: list[str]


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a layer has learned besides weights and shapes. Each layer sets only some fields.

    Attributes:
        is_sparse: Whether the layer was adapted on a sparse matrix.
        sources: After an encoder, the user's column behind each input.
        incomplete: For the user's own columns, the positions of those that had missing values.
        takes_float64: Whether one of the user's columns varies too finely for float32.
        members: For a stack, the layers of each member that it has kept, as JSON.
        k: The number of neighbours that `KNNLayer("auto")` has chosen.
    """

    is_sparse: bool = False
    sources: list[str] | None = None
    incomplete: list[int] | None = None
    takes_float64: bool = False
    held_out_score: float | None = None
    members: list[str] | None = None
    k: int | None = None
    target: LearnedTarget | None = None
    training: TrainingRecord | None = None
    importances: Importances | None = None
    selection: Selection | None = None
    plan: TablePlan | None = None

    def replace(self, **changes: Any) -> "Facts":
        return dataclasses.replace(self, **changes)

    def to_plain(self) -> dict[str, Any]:
        """Convert a layer's learned metadata to dicts and lists for JSON, without None fields."""
        plain = {name: value for name, value in vars(self).items() if value is not None}
        plain |= {name: dict(vars(plain[name])) for name in _RECORDS if name in plain}
        if self.plan is not None:
            plain["plan"]["encodings"] = list(map(encodings.to_json, self.plan.encodings))
        return plain

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Facts":
        records = {name: kind(**plain[name]) for name, kind in _RECORDS.items() if name in plain}
        if plan := records.get("plan"):
            read = list(map(encodings.from_json, plan.encodings))
            records["plan"] = dataclasses.replace(plan, encodings=read)
        return cls(**{**plain, **records})


_RECORDS: dict[str, Any] = {
    "target": LearnedTarget,
    "training": TrainingRecord,
    "importances": Importances,
    "selection": Selection,
    "plan": TablePlan,
}


@dataclasses.dataclass(frozen=True)
class Schema:
    """A layer's input and output sizes, weight shapes, column names and learned metadata."""

    num_features: int
    num_outputs: int
    shapes: Shapes
    names: tuple[str, ...] | None = None
    facts: Facts = dataclasses.field(default_factory=Facts)

    @property
    def target(self) -> LearnedTarget:
        assert self.facts.target is not None
        return self.facts.target

    def first_difference(self, needed: "Schema") -> tuple[str, str] | None:
        """Describe where a built layer's shapes first differ from a new fit's, or return None."""
        if needed.num_features != self.num_features:
            return f"{self.num_features} columns", str(needed.num_features)
        if needed.num_outputs != self.num_outputs:
            return f"{self.num_outputs} outputs", str(needed.num_outputs)
        if added := needed.shapes.keys() - self.shapes.keys():
            return "other settings or an earlier release", f"a weight {min(added)!r}"
        if unused := self.shapes.keys() - needed.shapes.keys():
            return f"a weight {min(unused)!r}", "none"
        changed = [name for name, shape in needed.shapes.items() if shape != self.shapes[name]]
        for name in changed:
            own, other = self.shapes[name][0], needed.shapes[name][0]
            if name.endswith(("rows", "centers")) and own != other:
                return f"{own:,} stored rows", f"{other:,}"
        if changed:
            name = changed[0]
            return f"a weight {name!r} of shape {self.shapes[name]}", str(needed.shapes[name])
        return None

    def to_json(self) -> str:
        # One string, since Keras gives meaning to some keys and values of a nested config.
        return json.dumps({"format": FORMAT, **vars(self), "facts": self.facts.to_plain()})

    @classmethod
    def from_json(cls, text: str, settings: Mapping[str, Any]) -> "Schema":
        """Read a layer's saved shapes and metadata. The oldest format needs its `settings`."""
        saved = json.loads(text)
        if saved["format"] > FORMAT:
            raise ValueError(
                f"This layer was saved in format {saved['format']}, but this version of "
                f"keras_nntrf reads up to format {FORMAT}. Upgrade the package."
            )
        return cls(
            saved["num_features"],
            saved["num_outputs"],
            {name: tuple(shape) for name, shape in saved["shapes"].items()},
            None if saved["names"] is None else tuple(saved["names"]),
            Facts.from_plain(migrations.facts(saved, settings)),
        )
