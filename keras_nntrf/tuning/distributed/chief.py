"""The chief's side of a distributed search."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_nntrf.tuning.distributed import messages
from keras_nntrf.tuning.journal import Journal
from keras_nntrf.tuning.oracle import JournalOracle
from keras_nntrf.tuning.proposals import setting_of


class Chief(keras_tuner.Oracle):
    """The oracle that KerasTuner's server shows to the workers.

    All trials that share a training go to one worker. Workers wait until the
    last trial has ended, so that they can take over from one that dies.
    """

    def __init__(self, oracle: JournalOracle, journal: Journal) -> None:
        super().__init__(oracle.objective, seed=1)
        self._oracle, self._journal = oracle, journal
        self._lock = threading.Lock()
        self._open: dict[str, Trial] = {}  # proposed, and not ended
        self._exhausted = self._released = False
        self._owners: dict[tuple[object, ...], str] = {}
        self._heard: dict[str, float] = {}
        self._left: set[str] = set()
        self._deadline = time.monotonic() + messages.FIRST_WORKER_SECONDS
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def _answering(self, worker: str) -> Iterator[None]:
        with self._lock:
            if self._released and worker not in self._heard:
                self._left.add(worker)
            if worker not in self._left:
                self._heard[worker] = time.monotonic()
                self._deadline = time.monotonic() + messages.PATIENCE_SECONDS
            try:
                yield
            except Exception as error:  # in the server's thread, where nobody would see it
                self._failure = error
                raise

    def _propose(self) -> None:
        if (trial := self._oracle.next_trial()) is None:
            self._exhausted = True
        else:
            self._open[trial.trial_id] = trial

    def _next_for(self, worker: str) -> Trial | None:
        # An oracle that learns from scores must not be asked far ahead of them.
        ahead = 2 * len(self._heard) if self._oracle.learns else math.inf
        while not self._exhausted and len(self._open) < ahead:
            self._propose()
        trainings = {
            setting_of(trial).training_key: trial for trial in reversed(self._open.values())
        }
        mine = [key for key in trainings if self._owners.get(key) == worker]
        # The widest first, so that the workers end together.
        free = [key for key in trainings if key not in self._owners]
        key = max(mine or free, key=lambda key: key[0], default=None)
        if key is None:
            return None
        self._owners[key] = worker
        return trainings[key]

    @property
    def _done(self) -> bool:
        return self._exhausted and not self._open

    def get_trial(self, trial_id: str) -> Trial:
        """A greeting or heartbeat, with a worker's id. One that has left wants the next search."""
        with self._answering(worker := trial_id):
            return messages.wrap({} if worker in self._left else {"header": self._journal.header})

    def create_trial(self, tuner_id: str) -> Trial:
        with self._answering(tuner_id):
            if self._failure is not None:
                return messages.wrap({"error": repr(self._failure)}, TrialStatus.STOPPED)
            if trial := self._next_for(tuner_id):
                return messages.wrap({"trial": trial.trial_id})
            if not self._released:
                return messages.wrap({})
            self._left.add(tuner_id)
            self._heard.pop(tuner_id, None)
            # The first STOPPED shuts the server down, so it goes to the last worker.
            status = TrialStatus.IDLE if self._heard else TrialStatus.STOPPED
            return messages.wrap({"records": list(self._journal.trials.values())}, status)

    def end_trial(self, trial: Trial) -> None:
        message = messages.unwrap(trial)
        with self._answering(message["worker"]):
            if self._failure is None and message["record"]["trial"] in self._open:
                self._oracle.accept(message["record"])
                del self._open[message["record"]["trial"]]

    def _look_around(self) -> None:
        now = time.monotonic()
        self._heard = {w: t for w, t in self._heard.items() if now - t < messages.SILENCE_SECONDS}
        self._owners = {key: w for key, w in self._owners.items() if w in self._heard}
        if self._failure is not None:
            raise self._failure
        if not self._open and not self._exhausted:
            self._propose()
        if not self._done and now > self._deadline:
            raise ConnectionError(
                "No worker is answering. Restart the chief and the workers: with a `directory`, "
                "no completed trial is lost."
            )

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                self._look_around()
                if condition():
                    return
            time.sleep(0.05)

    def serve(self, run_server: Callable[[], None], finish: Callable[[], None]) -> None:
        """Hand out the trials, call `finish`, and then give every living worker the results."""

        def run() -> None:
            try:
                run_server()
            except Exception as error:
                self._failure = error

        self._look_around()
        if self._done:
            return finish()
        # In a thread, since KerasTuner's server waits forever if its workers die.
        server = threading.Thread(target=run, daemon=True)
        server.start()
        try:
            self._wait_until(lambda: self._done)
            finish()
            self._released = True
            self._wait_until(lambda: not self._heard)
        except BaseException as error:
            self._failure = error
            raise
        finally:
            if self._heard or self._released:  # a worker's next call, or its last, stops the server
                server.join(messages.HEARTBEAT_SECONDS)
