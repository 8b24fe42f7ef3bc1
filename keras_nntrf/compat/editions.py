"""Which release's rules turn data into a training.

A backup or a search must end as it began, so it resumes under the edition that it was started in.
Edition 1 standardises every column, caps no value, and takes text and labels exactly as they come.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

LATEST = 2

_in_force = contextvars.ContextVar("edition", default=LATEST)


def current() -> int:
    return _in_force.get()


def is_first() -> bool:
    return current() == 1


def of_header(header: Mapping[str, Any] | None) -> int:
    """The edition of a stored backup or search, if there is one."""
    return LATEST if header is None else int(header.get("edition", 1))


@contextlib.contextmanager
def using(edition: int) -> Iterator[None]:
    token = _in_force.set(edition)
    try:
        yield
    finally:
        _in_force.reset(token)
