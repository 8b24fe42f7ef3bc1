"""Checks of users' settings. Each returns the value as a plain Python object, or raises."""

import math
import numbers
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

TASKS = ("auto", "classification", "regression", "multilabel")
MAX_SIZE = 5000


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def count(name: str, value: Any, minimum: int = 1) -> int:
    if not _is_number(value, numbers.Integral) or value < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {value!r}")
    return int(value)


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum)


def count_or_auto(name: str, value: Any, minimum: int = 1) -> int | str:
    return value if isinstance(value, str) and value == "auto" else count(name, value, minimum)


def amount(name: str, value: Any, *, positive: bool = False) -> float:
    if not _is_number(value) or not 0 <= value < math.inf or (positive and value == 0):
        bound = "above 0" if positive else "of at least 0"
        raise ValueError(f"`{name}` must be a finite number {bound}. Received: {value!r}")
    return float(value)


def amount_or_auto(name: str, value: Any, *, positive: bool = False) -> float | str:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f'`{name}` must be a number or "auto". Received: {value!r}')
        return value
    return amount(name, value, positive=positive)


def probability(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1. Received: {value!r}")
    return float(value)


def share(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 < value < 1:
        raise ValueError(f"`{name}` must be a share strictly between 0 and 1. Received: {value!r}")
    return float(value)


def count_or_share(name: str, value: Any) -> int | float | None:
    if _is_number(value) and not _is_number(value, numbers.Integral):
        return share(name, value)
    return optional_count(name, value)


def size(value: Any) -> int | float | None:
    if _is_number(value) and not _is_number(value, numbers.Integral):
        return share("size", value)
    return optional_size(value)


def optional_size(value: Any) -> int | None:
    """Check a number of outputs or hidden units. It is limited, as memory grows by its square."""
    if (found := optional_count("size", value)) is not None and found > MAX_SIZE:
        raise ValueError(f"`size` can be at most {MAX_SIZE:,}. Received: {found:,}")
    return found


def names(name: str, value: Any) -> tuple[str, ...] | None:
    if isinstance(value, str) or not isinstance(value, Iterable | None):
        raise ValueError(f"`{name}` must be a list of names. Received: {value!r}")
    return None if value is None else tuple(map(str, value))


def shared_task(tasks: Iterable[str | None]) -> str:
    """Return the first of `tasks` that is set, such as "regression", or else "auto"."""
    return next((task for task in tasks if task not in (None, "auto")), None) or "auto"


def resolve_size(value: int | None, num_features: int) -> int:
    return value or min(10, num_features)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False. Received: {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {options}. Received: {value!r}")
    return str(value)


def task(value: Any) -> str:
    return choice("task", value, TASKS)


def seed(value: Any) -> int | None:
    return optional_count("seed", value, minimum=0)


def draw_seed(value: int | None) -> int:
    """Return `value`, or else a random seed that follows `keras.utils.set_random_seed`."""
    return random.getrandbits(32) if value is None else value


def verbosity(value: Any) -> int:
    if value not in ("auto", 0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: {value!r}')
    return 1 if value == "auto" else int(value)


def proportion(name: str, value: Any) -> float:
    if amount(name, value) > 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1. Received: {value!r}")
    return float(value)


class TooLittleData(ValueError):
    """The rows are too few, or too much alike, for a fit. A fold that raises this is left out."""
