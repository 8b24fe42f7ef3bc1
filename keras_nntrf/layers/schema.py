"""What `adapt` learned besides weights, as it is stored in a layer's config."""

import dataclasses
import json
from typing import Any

import numpy as np

FORMAT = 2

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The layer's widths, its weights' shapes, its columns' names and other JSON `metadata`."""

    num_features: int
    num_outputs: int
    shapes: Shapes
    names: tuple[str, ...] | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def describe(self) -> str:
        sizes = ", ".join(f"{name} {shape}" for name, shape in self.shapes.items() if shape[1:])
        return f"{self.num_features} columns to {self.num_outputs} outputs ({sizes or 'no matrix'})"

    def same_shapes(self, other: "Schema") -> bool:
        mine = (self.num_features, self.num_outputs, self.shapes)
        return mine == (other.num_features, other.num_outputs, other.shapes)

    def to_json(self) -> str:
        # One string, since Keras gives meaning to some keys and values of a nested config.
        saved = {"format": FORMAT, **vars(self)}
        saved["facts"] = saved.pop("metadata")
        return json.dumps(saved)

    @classmethod
    def from_json(cls, text: str) -> "Schema":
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
            saved["facts"],
        )


@dataclasses.dataclass(frozen=True)
class Learned:
    """The outcome of `adapt`, complete before the layer is touched."""

    num_outputs: int
    weights: dict[str, np.ndarray]
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
