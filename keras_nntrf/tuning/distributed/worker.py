"""A worker's side of a distributed search."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keras_tuner.engine.trial import Trial

from keras_nntrf.tuning.distributed import messages
from keras_nntrf.tuning.journal import Journal, Record
from keras_nntrf.tuning.space import TrialSettings

_PAUSE_SECONDS = 0.1


class Worker:
    """Takes its trials from the chief, and waits only so long for it.

    KerasTuner's client would wait an hour for a chief that has left. `finished` is asked meanwhile
    for the journal of a search that is complete, and told whether time is up.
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
        """The chief's reply. The call is repeated while it fails or returns None."""
        deadline = time.monotonic() + messages.PATIENCE_SECONDS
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
                    f"The chief has not answered for {messages.PATIENCE_SECONDS:.0f} s: it has "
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
        return messages.unwrap(self._client.get_trial(self._name)) or None

    @contextlib.contextmanager
    def joined(self) -> Iterator[Record]:
        """The header of the chief's search. The chief hears a heartbeat until the block ends."""
        # A chief skips a finished search, and may be serving its script's next one by now.
        reply, over = self._read_finished(False) or self._ask(self._greet), threading.Event()

        def beat() -> None:
            while not over.wait(messages.HEARTBEAT_SECONDS) and self._records is None:
                with contextlib.suppress(Exception):  # `_ask` is what reports a lost chief
                    self._greet()

        _in_background(beat)
        try:
            yield reply["header"]
        finally:
            over.set()

    def propose(self, tried: Mapping[TrialSettings, Trial]) -> TrialSettings | None:
        while self._records is None:
            reply = self._ask(lambda: messages.unwrap(self._client.create_trial(self._name)))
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
        message = messages.wrap({"worker": self._name, "record": record})
        self._ask(lambda: self._client.end_trial(message) or {})

    def all_records(self) -> list[Record]:
        self.propose({})
        assert self._records is not None
        return self._records


def _in_background(call: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Not in an executor, whose threads would keep the process from ending."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
