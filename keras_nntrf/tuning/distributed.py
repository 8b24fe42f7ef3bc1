"""One search on several machines: a chief hands out trials, and workers score them.

They talk through KerasTuner's own remote calls. Heartbeats and time limits are added here, so that
the search survives a dead worker and nobody waits forever.
"""

import concurrent.futures
import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from keras_nntrf.tuning.journal import Journal, Record
from keras_nntrf.tuning.oracle import JournalOracle, setting_of
from keras_nntrf.tuning.space import TrialSettings

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0  # a worker that is silent this long loses its trials
PATIENCE_SECONDS = 120.0  # one side gives up on the other after this long
FIRST_WORKER_SECONDS = 600.0
_PAUSE_SECONDS = 0.1


def role() -> str | None:
    """Return this process's role in a distributed KerasTuner search: "chief", "worker" or None."""
    if "KERASTUNER_ORACLE_IP" not in os.environ:
        return None
    return "chief" if "chief" in os.environ["KERASTUNER_TUNER_ID"] else "worker"


def wrap(content: dict[str, Any], status: str = TrialStatus.IDLE) -> Trial:
    # As JSON in a value, since the calls drop a trial's error and round its score to float32.
    carrier = keras_tuner.HyperParameters()
    carrier.values["message"] = json.dumps(content)
    return Trial(carrier, "message", status)


def unwrap(trial: Trial) -> dict[str, Any]:
    return dict(json.loads(trial.hyperparameters.values["message"]))


class Chief(keras_tuner.Oracle):
    """The KerasTuner oracle that hands out a distributed search's trials to the workers.

    All trials that share a training go to one worker. Workers wait until the last trial has ended,
    so that they can take over from one that dies.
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
        self._deadline = time.monotonic() + FIRST_WORKER_SECONDS
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def _answering(self, worker: str) -> Iterator[None]:
        with self._lock:
            if self._released and worker not in self._heard:
                self._left.add(worker)
            if worker not in self._left:
                self._heard[worker] = time.monotonic()
                self._deadline = time.monotonic() + PATIENCE_SECONDS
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
        """Answer worker `trial_id`'s heartbeat with the search's settings, unless it has left."""
        with self._answering(worker := trial_id):
            return wrap({} if worker in self._left else {"header": self._journal.header})

    def create_trial(self, tuner_id: str) -> Trial:
        with self._answering(tuner_id):
            if self._failure is not None:
                return wrap({"error": repr(self._failure)}, TrialStatus.STOPPED)
            if trial := self._next_for(tuner_id):
                return wrap({"trial": trial.trial_id})
            if not self._released:
                return wrap({})
            self._left.add(tuner_id)
            self._heard.pop(tuner_id, None)
            # The first STOPPED shuts the server down, so it goes to the last worker.
            status = TrialStatus.IDLE if self._heard else TrialStatus.STOPPED
            return wrap({"records": list(self._journal.trials.values())}, status)

    def end_trial(self, trial: Trial) -> None:
        message = unwrap(trial)
        with self._answering(message["worker"]):
            if self._failure is None and message["record"]["trial"] in self._open:
                self._oracle.accept(message["record"])
                del self._open[message["record"]["trial"]]

    def _look_around(self) -> None:
        now = time.monotonic()
        self._heard = {w: t for w, t in self._heard.items() if now - t < SILENCE_SECONDS}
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
        """Hand a search's trials to the workers, call `finish`, then send them the results."""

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
                server.join(HEARTBEAT_SECONDS)


class Worker:
    """A tuning worker's connection to the chief process, which times out if the chief is gone.

    KerasTuner's client would wait an hour. While this one waits, it calls `finished(time_is_up)`,
    which returns the journal if the search is complete.
    """

    def __init__(
        self,
        client: Any,
        name: str,
        grid: list[TrialSettings],
        finished: Callable[[bool], Journal | None],
    ) -> None:
        self._client, self._name, self._grid, self._finished = client, name, grid, finished
        self._records: list[Record] | None = None  # all workers', once the search is over

    def _ask(self, call: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
        """Return the reply of a search's chief process, retrying `call` on an error or None."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        reply = _in_background(call)
        while True:
            concurrent.futures.wait([reply], 5 * _PAUSE_SECONDS)
            if reply.done() and reply.exception() is None and reply.result() is not None:
                return dict(reply.result())
            late = time.monotonic() > deadline
            if on_disk := self._read_finished(late):
                return on_disk
            if late:
                raise ConnectionError(
                    f"The chief has not answered for {PATIENCE_SECONDS:.0f} s: it has "
                    "died, finished or not started. Restart the chief and the workers: with a "
                    "`directory`, no completed trial is lost."
                ) from (reply.exception() if reply.done() else None)
            if reply.done():
                time.sleep(_PAUSE_SECONDS)
                reply = _in_background(call)

    def _read_finished(self, late: bool) -> dict[str, Any] | None:
        if (journal := self._finished(late)) is None:
            return None
        self._records = list(journal.trials.values())
        return {"header": journal.header}

    def _greet(self) -> dict[str, Any] | None:
        return unwrap(self._client.get_trial(self._name)) or None

    @contextlib.contextmanager
    def joined(self) -> Iterator[Record]:
        """Join a distributed search, yield its settings, and send heartbeats inside the block."""
        # A chief skips a finished search, and may be serving its script's next one by now.
        reply, over = self._read_finished(False) or self._ask(self._greet), threading.Event()

        def beat() -> None:
            while not over.wait(HEARTBEAT_SECONDS) and self._records is None:
                with contextlib.suppress(Exception):  # `_ask` is what reports a lost chief
                    self._greet()

        _in_background(beat)
        try:
            yield reply["header"]
        finally:
            over.set()

    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None:
        while self._records is None:
            reply = self._ask(lambda: unwrap(self._client.create_trial(self._name)))
            if "error" in reply:
                raise ConnectionError(f"The chief has stopped the search: {reply['error']}")
            if "trial" in reply:
                return self._grid[int(reply["trial"])]
            if "records" in reply:
                self._records = reply["records"]
            else:
                time.sleep(_PAUSE_SECONDS)
        return None

    def report(self, record: Record) -> None:
        message = wrap({"worker": self._name, "record": record})
        self._ask(lambda: self._client.end_trial(message) or {})

    def all_records(self) -> list[Record]:
        self.propose({})
        assert self._records is not None
        return self._records


def _in_background(call: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Run `call` in a daemon thread. An executor's threads would keep the process from ending."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
