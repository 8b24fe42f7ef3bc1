"""Atomic file writes, and locks that let one job at a time use a folder."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # a `Path` has dropped the second slash


@contextlib.contextmanager
def replacing(given: Any, is_folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to, and move its files to `given` if the block succeeds.

    New files get the permissions of the files they replace. In a folder, files that the block has
    not written stay. Writers of one path take turns, and each clears what a killed one has left.
    """
    path = Path(given).resolve()
    home = path if is_folder else path.parent
    workplace = path if is_folder and _has_no_room_beside(path) else path.parent
    scratch = workplace / f".{path.name}.partial"
    new, old = scratch / "new", scratch / "old"
    workplace.mkdir(parents=True, exist_ok=True)
    with _holding(workplace / f".{path.name}.lock", wait=True), contextlib.ExitStack() as cleanup:
        shutil.rmtree(scratch, ignore_errors=True)
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        new.mkdir(parents=True)
        old.mkdir()
        scratch.chmod(0o700)  # not by `mkdir`, after which Windows would keep the files private
        yield new if is_folder else new / Path(given).name
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        entries = in_order_of_arrival(new.iterdir())
        if len(entries) == 1 and entries[0].is_file() and not is_folder:
            _copy_permissions(path, entries[0])
            entries[0].replace(path)
        elif not home.exists():
            new.rename(home)
        else:
            for entry in new.rglob("*"):
                _copy_permissions(home / entry.relative_to(new), entry)
            _swap(entries, home, old)


def _has_no_room_beside(folder: Path) -> bool:
    """Tell whether `folder` is a mount point or has a parent that is not writable."""
    return folder.exists() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))


def in_order_of_arrival(paths: Iterable[Path]) -> list[Path]:
    """Sort paths with `saved_model.pb` last, since a server loads a model once that exists."""
    return sorted(paths, key=lambda path: (path.name == "saved_model.pb", path))


def _copy_permissions(earlier: Path, new: Path) -> None:
    if earlier.exists():
        shutil.copymode(earlier, new)
        # Only some users may change a file's owner, and on Windows none.
        with contextlib.suppress(PermissionError, AttributeError):
            os.chown(new, -1, earlier.stat().st_gid)
            os.chown(new, earlier.stat().st_uid, -1)


def _swap(entries: list[Path], home: Path, old: Path) -> None:
    """Move `entries` into `home` and the files they replace into `old`. Undo all on failure."""
    leaving = [(home / entry.name, old / entry.name) for entry in reversed(entries)]
    with contextlib.ExitStack() as undo:
        for source, place in [*leaving, *((entry, home / entry.name) for entry in entries)]:
            if source.exists():
                undo.callback(lambda a, b: a.exists() and a.rename(b), place, source)
                source.rename(place)
        undo.pop_all()


def is_local(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and not _URL.match(str(given))


def local_folder(name: str, given: Any) -> Path | None:
    if given is not None and not is_local(given):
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
    """Lock `folder` against other jobs of the same kind. The lock is freed if the process dies."""
    if folder is None:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(_holding(folder / f".nntrf_{job}.lock", wait=False))
        except filelock.Timeout:
            raise ValueError(
                f"Another {job} is running in {folder}. Wait for it to end, or use another folder."
            ) from None
        yield


@contextlib.contextmanager
def _holding(lock_file: Path, wait: bool) -> Iterator[None]:
    """Hold a file lock inside the block, and delete the lock file afterwards."""
    with filelock.FileLock(lock_file).acquire(blocking=wait):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on Windows, releasing the lock deletes the file
                lock_file.unlink()
