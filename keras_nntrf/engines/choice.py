"""Which engine evaluates a training."""

from keras_nntrf.backend import programs
from keras_nntrf.data.streaming.stream import Rows, Stream
from keras_nntrf.data.table import Table
from keras_nntrf.engines.accelerator import AcceleratorEngine
from keras_nntrf.engines.interface import Architecture, Engine, Units
from keras_nntrf.engines.summed import SummedEngine

# In rows x parameters. One evaluation must outlast a call to the device, and the whole training
# the compiling: these take a core about a millisecond, and about ten seconds.
MIN_WORK_PER_CALL, MIN_WORK = 5e6, 5e10


class Engines:
    """The engines for some rows. Each is made on first use, and serves every network."""

    def __init__(self, rows: Rows, units: Units) -> None:
        self._rows, self._units = rows, units
        # Looked up now, since other threads do not see the caller's device scope.
        self._accelerators = [programs.accelerator_in_use(d) for d in rows.team.devices]
        self._made: dict[bool, Engine] = {}

    def choose(self, network: Architecture, evaluations: int) -> Engine:
        work = self._rows.summary.num_rows * network.num_parameters
        is_large = work >= MIN_WORK_PER_CALL and work * evaluations >= MIN_WORK
        is_sparse = self._rows.layout.features.is_sparse
        accelerated = is_large and not is_sparse and None not in self._accelerators
        if accelerated not in self._made:
            self._made[accelerated] = self._make(accelerated)
        return self._made[accelerated]

    def _make(self, accelerated: bool) -> Engine:
        from keras_nntrf.engines.processor import ProcessorEngine, SparseEngine  # imports Numba

        rows, units, devices = self._rows, self._units, self._accelerators

        def for_chunk(index: int, chunk: Table) -> Engine:
            if accelerated:
                return AcceleratorEngine(chunk, units, devices[index % len(devices)])
            kind = SparseEngine if chunk.features.is_sparse else ProcessorEngine
            return kind(chunk, units, threaded=chunk is rows)

        return SummedEngine(rows, for_chunk) if isinstance(rows, Stream) else for_chunk(0, rows)
