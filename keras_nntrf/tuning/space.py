"""The settings that a search tries."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import keras_tuner

from keras_nntrf import settings


class Setting(NamedTuple):
    """One trial."""

    size: int
    iterations: int
    sigmoid: bool
    decay: float | str

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Setting":
        """The setting behind KerasTuner's values. Undoes `to_values`."""
        decay = values["decay"]
        return cls(
            int(values["size"]),
            int(values["iterations"]),
            bool(values["sigmoid"]),
            decay if decay == "auto" else float(decay),
        )

    @property
    def family(self) -> tuple[int, float | str]:
        """The hidden units and decay. Settings that share them share one training."""
        return self.size, self.decay

    @property
    def cost(self) -> tuple[Any, ...]:
        """What breaks ties between equal scores."""
        return self.size, self.iterations, self.sigmoid, str(self.decay)


@dataclasses.dataclass(frozen=True)
class Space:
    size: tuple[int, ...]
    iterations: tuple[int, ...]
    sigmoid: tuple[bool, ...]
    k: tuple[int, ...]
    decay: tuple[float | str, ...]

    @classmethod
    def checked(cls, **given: Any) -> "Space":
        checks: dict[str, Callable[[str, Any], Any]] = {
            "size": settings.count,
            "iterations": settings.count,
            "sigmoid": settings.flag,
            "k": settings.count,
            "decay": settings.amount_or_auto,
        }
        return cls(**{name: _options(name, given[name], check) for name, check in checks.items()})

    def grid(self) -> list[Setting]:
        """Every setting, with those of a family together and in the order of their training."""
        return [
            Setting(size, iterations, sigmoid, decay)
            for size, decay, iterations, sigmoid in itertools.product(
                self.size, self.decay, self.iterations, self.sigmoid
            )
        ]

    def to_values(self, setting: Setting) -> dict[str, Any]:
        """A setting as KerasTuner can hold it: a `Choice` has values of one type only."""
        values = setting._asdict()
        if "auto" in self.decay:
            values["decay"] = str(setting.decay)
        return values

    def declare(self, hp: keras_tuner.HyperParameters) -> Setting:
        """Register the space in `hp`, and return the setting that `hp` holds."""
        values = {}
        for name in Setting._fields:
            options = getattr(self, name)
            if name == "decay" and "auto" in options:
                options = list(map(str, options))
            if len(options) == 1:
                values[name] = hp.Fixed(name, options[0])
            elif name == "sigmoid":
                values[name] = hp.Boolean(name)
            else:
                values[name] = hp.Choice(name, list(options))
        return Setting.from_values(values)


def _options(name: str, given: Any, check: Callable[[str, Any], Any]) -> tuple[Any, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    options = {check(name, value) for value in (given if several else [given])}
    if not options:
        raise ValueError(f"`{name}` is empty, so there is nothing to search. Give it a value.")
    return tuple(sorted(options, key=lambda value: -1 if value == "auto" else value))
