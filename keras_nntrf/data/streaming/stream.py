"""Training rows that are too many for memory, or that are spread over devices and workers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_nntrf.backend.team import Team
from keras_nntrf.backend.threads import Result
from keras_nntrf.data.batches import Batch
from keras_nntrf.data.hashing import fingerprint
from keras_nntrf.data.moments import Moments, Summary
from keras_nntrf.data.sources import in_step
from keras_nntrf.data.streaming import chunks
from keras_nntrf.data.streaming.chunks import Reader, hashes_of
from keras_nntrf.data.table import Caps, Table
from keras_nntrf.data.targets import Classes, Targets
from keras_nntrf.data.task import Undecided


@dataclasses.dataclass(frozen=True)
class Shard:
    """One worker's source."""

    batches: Iterable[Batch]
    reader: Reader
    fingerprint: np.ndarray
    budget: int  # in bytes
    fits: bool  # in that budget
    copies: int = 1  # workers that were given these same rows, and divide them
    copy: int = 0


@dataclasses.dataclass(frozen=True)
class Stream:
    """Like a `Table`, but read a chunk at a time. `layout` shows its columns and classes."""

    shard: Shard
    team: Team
    layout: Table
    summary: Summary  # of all workers' rows
    classes: np.ndarray | None  # every label that occurs
    class_factors: np.ndarray | None
    present: np.ndarray | None  # the classes that have weight
    caps: Caps = dataclasses.field(default_factory=Caps)

    @property
    def chunk_rows(self) -> int:
        """The size of a chunk, such that each device gets about as many."""
        num_rows, devices = max(1, int(self.shard.fingerprint[0])), len(self.team.devices)
        width = 1 if self.layout.features.is_sparse else self.layout.x.shape[1]
        rounds = -(-num_rows // (devices * chunks.rows_per_chunk(width)))
        return -(-num_rows // (devices * rounds))

    def map(self, function: Callable[[int, Table], Result]) -> Iterator[Result]:
        """One pass over this worker's rows: the function of each chunk's index and content."""
        shard, seen = self.shard, np.zeros_like(self.shard.fingerprint)

        def work(index: int, chunk: Table) -> tuple[np.ndarray, list[Result]]:
            hashes = hashes_of(chunk)
            # By content, since each worker may shuffle in its own way.
            table = self._to_table(chunk, shard.copies == 1 or hashes % shard.copies == shard.copy)
            return fingerprint(hashes), [function(index, table)] if len(table) else []

        devices = len(self.team.devices)
        with in_step(shard.batches):
            for sums, results in shard.reader.map(work, shard.batches, self.chunk_rows, devices):
                seen += sums
                if seen[0] > shard.fingerprint[0]:
                    raise _changed(f"it had {shard.fingerprint[0]:,} rows, and now has more")
                yield from results
        if seen[0] < shard.fingerprint[0]:
            raise _changed(f"it had {shard.fingerprint[0]:,} rows, and now has {seen[0]:,}")
        if (seen != shard.fingerprint).any():
            raise _changed("its values, labels or weights are not the same")

    def _to_table(self, chunk: Table, mine: np.ndarray | bool) -> Table:
        if chunk.x.shape[1] != self.layout.x.shape[1]:
            raise _changed("it has another number of columns")
        labels, wanted, weights = chunk.targets, self.layout.targets, chunk.weights * mine
        targets: Targets | None = None
        if isinstance(labels, Undecided) and self.classes is not None:
            assert self.class_factors is not None
            found = labels.as_classes().among(self.classes)
            if (found.values < 0).any():
                raise _changed("it has a new label")
            weights = weights * self.class_factors[found.values]
            targets = found.among(wanted.classes) if isinstance(wanted, Classes) else None
        elif isinstance(labels, Undecided):
            targets = labels.as_numbers()
        return Table(chunk.inputs, targets, weights).without_weightless_rows().with_caps(self.caps)

    def total(
        self, function: Callable[[Table], np.ndarray], combine: Any = np.add, width: int = 1
    ) -> np.ndarray:
        """As `Table.total`, over all workers."""

        def on_this_worker() -> list[np.ndarray]:
            total: list[np.ndarray] = []  # stays empty on a worker without rows
            for part in self.map(lambda _, table: table.total(function, combine, width)):
                total = [functools.reduce(combine, total, part)]
            return total

        parts = [np.array(part) for found in self.team.gather(on_this_worker) for part in found]
        return functools.reduce(combine, parts)

    def with_caps(self, caps: Caps) -> "Stream":
        """The capped rows, whose statistics take another pass."""
        capped = dataclasses.replace(self, caps=caps)
        summary, num_columns = self.summary, self.layout.x.shape[1]

        def on_chunk(chunk: Table) -> np.ndarray:
            parts = [chunk.x] if caps.targets is None else [chunk.x, chunk.y.values]
            return np.hstack([Moments.of(part, chunk.weights) for part in parts])

        total = capped.total(on_chunk, Moments.add_arrays)
        targets = summary.targets if caps.targets is None else Moments(*total[:, num_columns:])
        summary = summary._replace(columns=Moments(*total[:, :num_columns]), targets=targets)
        return dataclasses.replace(capped, summary=summary)

    def with_classes(self, classes: np.ndarray) -> "Stream":
        return dataclasses.replace(self, layout=self.layout.with_classes(classes))

    def without_absent_classes(self) -> "Stream":
        return self if self.present is None else self.with_classes(self.present)


Rows = Table | Stream


def _changed(how: str) -> ValueError:
    return ValueError(
        f"The data changed between passes: {how}. Every pass must give the same rows, in any "
        "order. Remove random augmentation, and any `take`, `shard`, `steps` or `drop_remainder` "
        "after a shuffle. Or call `.cache(filename)` on the dataset."
    )
