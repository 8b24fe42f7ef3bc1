"""The engine for a stream: the sum of other engines over its chunks, devices and workers."""

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from keras_nntrf.backend.threads import side_by_side
from keras_nntrf.data.streaming.stream import Stream
from keras_nntrf.data.table import Table
from keras_nntrf.engines.interface import Architecture, Engine


class SummedEngine:
    """One pass and one exchange between the workers serve all points.

    Every worker runs the solver, whose arithmetic is the same on any processor.
    """

    def __init__(self, stream: Stream, for_chunk: Callable[[int, Table], Engine]) -> None:
        self._stream, self._for_chunk = stream, for_chunk
        self._kept: list[Engine] | None = None

    def compiled_job(self, network: Architecture) -> None:
        return None

    def _on_each_chunk(self, function: Callable[[Engine], np.ndarray]) -> Iterator[np.ndarray]:
        stream = self._stream
        if not stream.shard.fits:
            return stream.map(lambda index, chunk: function(self._for_chunk(index, chunk)))
        if self._kept is None:
            self._kept = list(stream.map(self._for_chunk))
        return side_by_side(function, self._kept, len(stream.team.devices))

    def evaluate(self, network: Architecture, points: np.ndarray) -> np.ndarray:
        team, checksum = self._stream.team, zlib.crc32(points.tobytes())
        zeros = np.zeros((len(points), 1 + points.shape[1]))

        def on_this_worker() -> np.ndarray:
            parts = self._on_each_chunk(lambda engine: engine.evaluate(network, points))
            return np.append(sum(parts, zeros), checksum)

        packed = team.sum(on_this_worker, zeros.size + 1)
        if packed[-1] != checksum * team.size:
            raise RuntimeError("The workers' weights differ. Install the same versions on all.")
        return packed[:-1].reshape(zeros.shape)
