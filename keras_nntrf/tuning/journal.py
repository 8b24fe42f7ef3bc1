"""A search's two files: a journal with a JSON line per event, and the winning model."""

import copy
import hashlib
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_nntrf.backend.files import replacing

FORMAT = 2
_TRIALS, _WINNER = "nntrf_trials.jsonl", "nntrf_best.keras"

Record = dict[str, Any]


class Journal:
    """A hyperparameter search's log of settings, trials and best model, on disk or in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.header: Record | None = None
        self.trials: dict[str, Record] = {}
        self.winner: Record | None = None
        self._model: keras.Model | None = None

    def read(self) -> None:
        if self._folder is None:
            return
        path, records = self._folder / _TRIALS, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                records.append(json.loads(line))
            except ValueError:
                break  # cut short by a kill: that trial runs again
        if records and records[0]["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {records[0]['format']}, but this version of keras_nntrf reads "
                f"up to format {FORMAT}. Upgrade the package."
            )
        self.header = records[0] if records else None
        self.trials = {record["trial"]: record for record in records if "trial" in record}
        self.winner = next((record for record in reversed(records) if "winner" in record), None)
        if self.winner is not None and "sha256" not in self.winner:  # format 1 has none
            saved = self._winner_bytes()
            self.winner["sha256"] = _digest(saved) if _is_whole(saved) else None

    def begin(self, header: Record, keep: bool) -> None:
        """Restart a search's log from `header`, with the earlier trials and winner if `keep`."""
        header = {"format": FORMAT, **header}
        trials, winner = (self.trials, self.winner) if keep else ({}, None)
        if self._folder is not None:
            records = [header, *trials.values(), *([winner] if winner else [])]
            with replacing(self._folder / _TRIALS) as path:
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
        self.header, self.trials, self.winner = header, trials, winner

    def mirror(self, header: Record, records: list[Record]) -> None:
        """Keep the chief process's trial log in a worker's memory, and stop writing to disk."""
        self._folder, self.winner, self.header = None, None, header
        self.trials = {record["trial"]: record for record in records}

    def _append(self, record: Record) -> None:
        if self._folder is not None:
            with (self._folder / _TRIALS).open("a") as file:
                file.write(json.dumps(record) + "\n")

    def add_trial(self, record: Record) -> None:
        self._append(record)
        self.trials[record["trial"]] = record

    def save_winner(self, trial_id: str, model: keras.Model, k_scores: list[Record]) -> None:
        record: Record = {"winner": trial_id, "k_scores": k_scores}
        if self._folder is None:
            self._model = model
        else:
            with replacing(self._folder / _WINNER) as path:
                model.save(path)
                record["sha256"] = _digest(path.read_bytes())
        self._append(record)
        self.winner = record

    def _winner_bytes(self) -> bytes:
        assert self._folder is not None
        path = self._folder / _WINNER
        return path.read_bytes() if path.exists() else b""

    def load_winner(self, trial_id: str) -> keras.Model | None:
        """Load a search's best model, or None if it is another trial's or its file changed."""
        if self.winner is None or trial_id != self.winner["winner"]:
            return None
        if self._folder is None:
            return copy.deepcopy(self._model)
        saved = self._winner_bytes()
        if _digest(saved) != self.winner["sha256"]:
            return None
        with tempfile.TemporaryDirectory() as folder:  # where no other search can replace it
            Path(folder, _WINNER).write_bytes(saved)
            return keras.saving.load_model(Path(folder, _WINNER))


def _digest(saved: bytes) -> str:
    return hashlib.sha256(saved).hexdigest()


def _is_whole(saved: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(saved)).testzip() is None
    except zipfile.BadZipFile:
        return False
