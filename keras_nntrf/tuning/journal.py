"""A search's two files: a journal with a JSON line per event, and the winning model."""

import copy
import json
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_nntrf.files import replacing

FORMAT = 2
_TRIALS, _WINNER = "nntrf_trials.jsonl", "nntrf_best.keras"

Record = dict[str, Any]


class Journal:
    """The header, the ended trials and the winner of a search. Without a folder, only in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.header: Record | None = None
        self.trials: dict[str, Record] = {}
        self._winner: str | None = None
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
        self._winner = next((r["winner"] for r in reversed(records) if "winner" in r), None)

    def begin(self, header: Record, keep: bool) -> None:
        """Start writing, after the earlier trials if `keep`."""
        header = {"format": FORMAT, **header}
        trials, winner = (self.trials, self._winner) if keep else ({}, None)
        if self._folder is not None:
            records = [header, *trials.values(), *[{"winner": winner}] * (winner is not None)]
            with replacing(self._folder / _TRIALS) as path:
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
        self.header, self.trials, self._winner = header, trials, winner

    def mirror(self, header: Record, records: list[Record]) -> None:
        """Hold the chief's journal in memory, and leave the folder to the chief."""
        self._folder, self._winner, self.header = None, None, header
        self.trials = {record["trial"]: record for record in records}

    def _append(self, record: Record) -> None:
        if self._folder is not None:
            with (self._folder / _TRIALS).open("a") as file:
                file.write(json.dumps(record) + "\n")

    def add_trial(self, record: Record) -> None:
        self._append(record)
        self.trials[record["trial"]] = record

    def save_winner(self, trial_id: str, model: keras.Model) -> None:
        if self._folder is None:
            self._model = model
        else:
            with replacing(self._folder / _WINNER) as path:
                model.save(path)
        self._append({"winner": trial_id})
        self._winner = trial_id

    def load_winner(self, trial_id: str) -> keras.Model | None:
        """A copy of the saved model, if it is that trial's."""
        if trial_id != self._winner:
            return None
        if self._folder is None:
            return copy.deepcopy(self._model)
        path = self._folder / _WINNER
        return keras.saving.load_model(path) if zipfile.is_zipfile(path) else None
