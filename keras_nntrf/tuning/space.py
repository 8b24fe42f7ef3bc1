"""The settings that a search tries."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import keras_tuner

from keras_nntrf.data import checks


def knn_objective() -> keras_tuner.Objective:
    return keras_tuner.Objective("knn_score", "max")


class TrialSettings(NamedTuple):
    """The hyperparameters of one trial."""

    size: int
    iterations: int
    sigmoid: bool
    decay: float | str
    hidden_size: int | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "TrialSettings":
        """Read a trial's hyperparameters from KerasTuner's dict of values."""
        decay = values["decay"]
        return cls(
            int(values["size"]),
            int(values["iterations"]),
            bool(values.get("sigmoid", False)),
            decay if decay == "auto" else float(decay),
            int(values["hidden_size"] or 0) or None,
        )

    @property
    def training_key(self) -> tuple[Any, ...]:
        """A key that is equal for the tuning trials that can share one trained network."""
        return self.hidden_units, self.decay, self.decay == "auto" and self.hidden_size is None

    @property
    def hidden_units(self) -> int:
        return self.hidden_size or self.size

    @property
    def is_valid(self) -> bool:
        return self.hidden_size is None or (not self.sigmoid and self.size <= self.hidden_size)

    @property
    def cost(self) -> tuple[Any, ...]:
        """A sort key that puts the cheaper network first among trials of equal score."""
        return self.size, self.hidden_size or 0, self.iterations, self.sigmoid, str(self.decay)


@dataclasses.dataclass(frozen=True)
class Space:
    size: tuple[int, ...]
    iterations: tuple[int, ...]
    sigmoid: tuple[bool, ...]
    k: tuple[int, ...]
    decay: tuple[float | str, ...]
    hidden_size: tuple[int | None, ...]

    @classmethod
    def checked(cls, **given: Any) -> "Space":
        by_name: dict[str, Callable[[str, Any], Any]] = {
            "size": lambda name, value: checks.count(name, checks.optional_size(value)),
            "iterations": checks.count,
            "sigmoid": checks.flag,
            "k": checks.count,
            "decay": checks.amount_or_auto,
            "hidden_size": checks.optional_count,
        }
        space = cls(**{name: _options(name, given[name], check) for name, check in by_name.items()})
        usable = {setting.hidden_size for setting in space.grid()}
        if not usable:
            raise ValueError(
                "The space is empty: `hidden_size` needs `sigmoid=False` and a `size` no larger."
            )
        return dataclasses.replace(
            space, hidden_size=tuple(h for h in space.hidden_size if h in usable)
        )

    def grid(self) -> list[TrialSettings]:
        """List all valid hyperparameter combinations, grouping those that share a network."""
        options = (self.hidden_size, self.decay, self.size, self.iterations, self.sigmoid)
        every = (
            TrialSettings(size, iterations, sigmoid, decay, hidden_size)
            for hidden_size, decay, size, iterations, sigmoid in itertools.product(*options)
        )
        return [setting for setting in every if setting.is_valid]

    def _encoded(self, name: str, value: Any) -> Any:
        """Convert a hyperparameter's value for KerasTuner's `Choice`: one type only, no None."""
        if name == "decay" and "auto" in self.decay:
            return str(value)
        return 0 if value is None else value

    def to_values(self, setting: TrialSettings) -> dict[str, Any]:
        return {name: self._encoded(name, value) for name, value in setting._asdict().items()}

    def declare(self, hp: keras_tuner.HyperParameters) -> TrialSettings:
        """Register the search space in KerasTuner's `hp`, and return its current values."""
        for name in ("size", "iterations", "decay", "hidden_size"):
            options = [self._encoded(name, value) for value in getattr(self, name)]
            if len(options) == 1:
                hp.Fixed(name, options[0])
            else:
                hp.Choice(name, options)
        if None not in self.hidden_size or len(self.sigmoid) == 1:
            hp.Fixed("sigmoid", self.sigmoid[0])
        else:
            mixed = len(self.hidden_size) > 1
            hp.Boolean(
                "sigmoid", **{"parent_name": "hidden_size", "parent_values": [0]} if mixed else {}
            )
        return TrialSettings.from_values(hp.values)


def _options(name: str, given: Any, check: Callable[[str, Any], Any]) -> tuple[Any, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    options = {check(name, value) for value in (given if several else [given])}
    if not options:
        raise ValueError(f"`{name}` is empty, so there is nothing to search. Give it a value.")
    return tuple(sorted(options, key=lambda value: -1 if value in ("auto", None) else value))
