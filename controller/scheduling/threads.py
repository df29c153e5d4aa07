"""Threads for what a scheduler must not do itself: plans, and users' functions."""

import logging
import os
import queue
import threading
from collections.abc import Callable

_log = logging.getLogger("controller")


class Threads:
    """Runs jobs on up to `limit` threads, which start when none is idle.

    Unlike a `ThreadPoolExecutor`'s, they do not keep Python from exiting.
    """

    def __init__(self, name: str, limit: float) -> None:
        self._name, self._limit = name, limit
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False) and self._count < self._limit:
            self._count += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._idle, self._count = threading.Semaphore(0), 0

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except BaseException:
                _log.exception("A job of the thread %s raised.", self._name)
            self._idle.release()


# A group plans one call at a time, so these are few. They have no limit because a plan can wait
# for a call that it makes itself.
PLANNERS = Threads("dataproto-planner", float("inf"))
FALLBACKS = Threads("dataproto-fallback", 4)
CALLBACKS = Threads("dataproto-callback", 1)
TIDIER = Threads("dataproto-tidier", 1)  # frees what derived futures can no longer return
