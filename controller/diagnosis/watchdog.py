"""The one thread that notices when a wait has stalled, so that a wait itself pays nothing."""

import contextlib
import logging
import os
import queue
import threading
import time
import weakref
from dataclasses import dataclass

from controller import waiting
from controller.call.pending import Call
from controller.diagnosis import stall

_log = logging.getLogger("controller")
_LOOKS = 10  # in the time that makes a stall
_LEAST_PAUSE = 0.01


@dataclass
class _Quiet:
    """How long a wait has been as it is."""

    progress: tuple[int, int]
    since: float
    warned_after: float = 0


class _Watchdog:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def start(self) -> None:
        """Start the thread if there is none, and have it read `DATAPROTO_STALL_SECONDS` anew."""
        self._settings.put(waiting.stall_seconds())
        if self._first.acquire(blocking=False):
            threading.Thread(target=self._run, name="dataproto-watchdog", daemon=True).start()

    def _reset(self) -> None:
        self._settings: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._first = threading.Lock()  # It is never waited for.
        # A wait that has ended must not keep its calls' results in the store.
        self._quiet = weakref.WeakKeyDictionary[waiting.Wait, _Quiet]()
        waiting.waits.clear()  # After a fork, they are those of the parent's threads.

    def _run(self) -> None:
        limit = self._settings.get()
        while True:
            pause = waiting.as_timeout(max(limit / _LOOKS, _LEAST_PAUSE))
            with contextlib.suppress(queue.Empty):
                limit = self._settings.get(timeout=pause)
            try:
                self._look(limit)
            except Exception:
                _log.exception("A wait may have stalled, and its status could not be found.")

    def _look(self, limit: float) -> None:
        now, stalled = time.monotonic(), {}
        for wait in waiting.waits.copy():
            progress, quiet = _progress(wait), self._quiet.get(wait)
            if quiet is None or quiet.progress != progress:
                quiet = self._quiet[wait] = _Quiet(progress, now)
            if (seconds := now - quiet.since) >= max(limit, 2 * quiet.warned_after):
                stalled[wait] = quiet.warned_after = seconds
        for warning in stall.warnings(stalled) if stalled else ():
            _log.warning("%s", warning)


def _progress(wait: waiting.Wait) -> tuple[int, int]:
    """This changes whenever an awaited call, or an input of one, finishes a task.

    An episode's calls do not count, since it may go on making them for ever.
    """
    awaited = stall.unfinished(wait)
    of_units = (each.production.parts for each in awaited if hasattr(each, "production"))
    unvisited, calls = [*awaited, *(part for parts in of_units for part in parts)], set()
    while unvisited:
        if isinstance(call := unvisited.pop(), Call) and not call.is_done and call not in calls:
            calls.add(call)
            unvisited += call.inputs()
    return len(awaited) + len(calls), sum(len(call.finished) for call in calls)


start = _Watchdog().start
