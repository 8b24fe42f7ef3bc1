"""The devices and workers of a `tf.distribute` strategy, and communication between workers."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_nntrf import backend
from keras_nntrf.backend import parallel


def current_strategy() -> Any:
    """Return the `tf.distribute` strategy whose scope this thread is in, or None."""
    if not backend.on_tensorflow():
        return None
    import tensorflow as tf

    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def scope_of(strategy: Any) -> contextlib.AbstractContextManager[Any]:
    """Return the scope of `strategy`, or a no-op if it has one replica or a scope is active."""
    if strategy is None or strategy.num_replicas_in_sync == 1 or current_strategy() is not None:
        return contextlib.nullcontext()
    return strategy.scope()


def outside_strategy(make_model: Callable[[], Any]) -> Any:
    """Build a model that has no variables outside the scope of any strategy.

    The model still trains under the scope that `fit` is called in. One built inside a scope has its
    first batch averaged over the replicas, which fails for sparse rows and across workers.
    """
    return make_model() if current_strategy() is None else parallel.in_new_thread(make_model)


def for_workers_to_average(logs: dict[str, Any]) -> dict[str, Any]:
    """Add an axis to each logged metric if there are several workers, for Keras to average."""
    strategy = current_strategy()
    if strategy is None or strategy.num_replicas_in_sync == len(strategy.extended.worker_devices):
        return logs
    return {name: value[None] for name, value in logs.items()}


class Team:
    """The `size` worker processes of a distributed training, and this one's `devices`.

    Every worker must make the same calls in the same order. The calls take a function, so that
    an error on one worker is raised on all, and none is left waiting.
    """

    def __init__(self, strategy: Any = None) -> None:
        self._strategy = strategy
        self.devices: tuple[str | None, ...] = (None,)
        self.size, self.rank = 1, 0
        if strategy is None or strategy.num_replicas_in_sync == 1:
            return
        import tensorflow as tf

        known = tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy
        if not isinstance(strategy, known):
            raise ValueError(
                f"{type(strategy).__name__} is not supported. Use `MirroredStrategy` or "
                "`MultiWorkerMirroredStrategy`."
            )
        self.devices = tuple(strategy.extended.worker_devices)
        self.size = strategy.num_replicas_in_sync // len(self.devices)
        replicas = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.rank = int(strategy.experimental_local_results(replicas)[0]) // len(self.devices)

    @property
    def num_replicas(self) -> int:
        return self.size * len(self.devices)

    @property
    def is_one_replica(self) -> bool:
        return self.num_replicas == 1

    def _reduce(self, mine: np.ndarray) -> np.ndarray:
        import tensorflow as tf

        def place(context: Any) -> Any:
            local = context.replica_id_in_sync_group % len(self.devices)
            with tf.device(self.devices[local]):
                return tf.constant(np.zeros_like(mine) if local else mine)

        try:
            values = self._strategy.experimental_distribute_values_from_function(place)
            return np.array(self._strategy.reduce("sum", values, axis=None))
        except tf.errors.OpError as error:
            raise ConnectionError(
                "Another worker has died or cannot be reached. Restart all workers: with "
                "`backup_dir`, the fit resumes."
            ) from error

    def gather(self, compute: Callable[[], Any]) -> list[Any]:
        """Return every worker's `compute()` by rank. Results go as JSON, as pickle is unsafe."""
        if self.size == 1:
            return [compute()]
        failure = None
        try:
            text = json.dumps({"result": compute()}, default=lambda array: array.tolist())
        except Exception as error:
            failure, text = error, json.dumps({"error": f"{type(error).__name__}: {error}"})
        words = np.frombuffer(f"{text}{' ' * (7 - len(text) % 8)}\n".encode(), np.int64)
        # Each worker pads its part with zeros and the parts are summed, since the strategy's own
        # `gather` would trace a new graph for every length.
        ends = self._reduce(len(words) * (np.arange(self.size) >= self.rank).astype(np.int64))
        joined = self._reduce(
            np.pad(words, (ends[self.rank] - len(words), ends[-1] - ends[self.rank]))
        )
        if failure is not None:
            raise failure
        replies = [json.loads(line) for line in joined.tobytes().splitlines()]
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise RuntimeError(f"Worker {rank} failed. {reply['error']}")
        return [reply["result"] for reply in replies]

    def first(self, compute: Callable[[], Any]) -> Any:
        """Call `compute` on the first worker only, and return its result on every worker."""
        return self.gather(compute if self.rank == 0 else lambda: None)[0]

    def require_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.gather(lambda: settings)
        if differing := [k for k in first if any(other.get(k) != first[k] for other in others)]:
            raise ValueError(f"The workers' settings differ: {', '.join(differing)}.")

    def any(self, compute: Callable[[], Any]) -> bool:
        return bool(self.sum(lambda: np.array([float(bool(compute()))]), 1)[0])

    def sum(self, compute: Callable[[], np.ndarray], length: int) -> np.ndarray:
        """Sum the workers' vectors of shape `(length,)` in one reduction."""
        if self.size == 1:
            return compute()
        packed, failure = np.zeros(length + 1), None
        try:
            packed[:-1] = compute()
        except Exception as error:
            packed[-1], failure = 1, error

        def report() -> None:
            if failure is not None:
                raise failure

        total = self._reduce(packed)
        if total[-1]:
            self.gather(report)
        return total[:-1]
