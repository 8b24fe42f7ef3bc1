"""Checkpoints from which a killed training can resume.

A backup holds the training's whole state, with the settings and a fingerprint of
the data. It is resumed only by the same training, and is deleted when that ends.
"""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_nntrf.backend.distribute import Team, current_strategy
from keras_nntrf.backend.files import local_folder, locked, replacing
from keras_nntrf.compat import migrations
from keras_nntrf.data import checks
from keras_nntrf.data.hashing import training_fingerprint
from keras_nntrf.data.stream import Rows

Snapshot = dict[str, np.ndarray]

FORMAT = 3


class Backup:
    """One training's checkpoint file, used by the first worker only. A no-op without a folder."""

    def __init__(self, folder: Path | None = None, stem: str = "nntrf_backup") -> None:
        self._path = None if folder is None else folder / f"{stem}.npz"
        self._header: dict[str, Any] = {"format": FORMAT, "settings": {}}
        self._parts: list[Backup] = []
        self._team: Team | None = None  # set once the file is known to be this training's

    def part(self, name: str) -> "Backup":
        """Return a separate checkpoint file for another training within the same fit."""
        if self._path is None:
            return self
        part = Backup(self._path.parent, f"{self._path.stem}_{name}")
        part._header["settings"] = self._header["settings"]  # a part depends on this training
        self._parts.append(part)
        return part

    def read(self) -> tuple[dict[str, Any], Snapshot] | None:
        if self._path is None or not self._path.exists():
            return None
        try:
            with np.load(self._path) as file:
                arrays = dict(file)
            header = json.loads(str(arrays.pop("header")))
            newer = header["format"] > FORMAT
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise self._refusal("is not a readable backup") from error
        if newer:
            raise self._refusal("is from a newer keras_nntrf, to which you could upgrade")
        return header, arrays

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._path} {reason}. Use another `backup_dir`, or delete that file to start afresh."
        )

    def draw_seed(self, seed: int | None) -> int:
        """Return `seed`, or else the checkpoint's saved seed, or else a new random one."""
        saved = self.read() if seed is None else None
        drawn = checks.draw_seed(saved[0].get("drawn_seed") if saved else seed)
        self._header["drawn_seed"] = drawn
        return drawn

    def resume(self, rows: Rows, settings: dict[str, Any]) -> Snapshot | None:
        """Return the checkpoint's training state or None. Raise if rows or settings differ."""
        assert self._path is not None
        path = self._path
        data = rows.total(training_fingerprint).tolist()
        described = {**self._header["settings"], **settings}
        header = {"settings": described, "data": data}
        self._header |= json.loads(json.dumps(header))

        def load() -> Snapshot | None:
            path.parent.mkdir(parents=True, exist_ok=True)
            if (saved := self.read()) is None:
                return None
            header, mine = saved[0], self._header["settings"]
            if header["data"] != data:
                raise self._refusal("is from a fit on other data or weights")
            if differing := [name for name in mine if mine[name] != header["settings"].get(name)]:
                raise self._refusal(f"is from a fit with other settings ({', '.join(differing)})")
            return migrations.snapshot(saved[1], header["format"])

        snapshot, self._team = rows.team.first(load), rows.team
        return snapshot and {name: np.asarray(values) for name, values in snapshot.items()}

    def save(self, snapshot: Callable[[], Snapshot]) -> None:
        def write() -> None:
            assert self._path is not None
            arrays: dict[str, Any] = {"header": json.dumps(self._header), **snapshot()}
            with replacing(self._path) as partial:
                np.savez(partial, **arrays)

        if self._team is not None:
            self._team.first(write)

    def discard(self) -> None:
        for part in self._parts:
            part.discard()
        if self._path and self._team and self._team.rank == 0:
            self._path.unlink(missing_ok=True)

    @property
    def is_kept(self) -> bool:
        return self._path is not None


@contextlib.contextmanager
def backing_up(backup_dir: Any) -> Iterator[Backup]:
    """Lock `backup_dir` and yield a fit's checkpoint, which is deleted if the block succeeds."""
    folder, team = local_folder("backup_dir", backup_dir), Team(current_strategy())
    with contextlib.ExitStack() as held:
        team.first(lambda: held.enter_context(locked(folder, "training")))
        backup = Backup(folder)
        yield backup
        backup.discard()
