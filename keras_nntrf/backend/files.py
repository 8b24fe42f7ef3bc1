"""Files that stay whole through a kill, and folders that one job uses at a time."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # a `Path` has dropped the second slash


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def local_folder(name: str, given: Any) -> Path | None:
    if not isinstance(given, str | os.PathLike | None) or _URL.match(str(given)):
        raise ValueError(
            f"`{name}` must be a local folder's path. To use a bucket, mount it or copy the folder "
            f"there afterwards. Received: {given!r}"
        )
    folder = None if given is None else Path(given).absolute()
    if folder is not None and folder.exists() and not folder.is_dir():
        raise ValueError(f"`{name}` must be a folder, but {folder} is a file.")
    return folder


@contextlib.contextmanager
def locked(folder: Path | None, job: str) -> Iterator[None]:
    """Keep other jobs of that kind out of the folder. The system frees it if the process dies."""
    if folder is None:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f".nntrf_{job}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another {job} is running in {folder}. Wait for it to end, or use another folder."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # on Windows, releasing it deletes it
            os.unlink(lock.lock_file)
        lock.release()
