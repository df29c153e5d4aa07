"""Threads for what a scheduler must not do itself: plans, and users' functions."""

import logging
import os
import queue
import threading
from collections.abc import Callable

_log = logging.getLogger("controller")
_SPARE = 4  # idle threads that a pool keeps


class Threads:
    """Runs each job at once, on a new thread if none is idle; or with `in_turn`, on one thread.

    Jobs may wait for each other, so a fixed number of threads could all be waiting. These do not
    keep Python from exiting, and take no lock that a finalizer could find held.
    """

    def __init__(self, name: str, in_turn: bool = False) -> None:
        self._name, self._in_turn = name, in_turn
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        try:
            self._tokens.pop()
            needs_a_thread = self._in_turn
        except IndexError:
            needs_a_thread = not self._in_turn
        if needs_a_thread:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # One for each idle thread. In turn, the only one is the right to start the thread.
        self._tokens = [None] * self._in_turn

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except BaseException:
                _log.exception("A job of the thread %s raised.", self._name)
            if not self._in_turn:
                if len(self._tokens) >= _SPARE:
                    return
                self._tokens.append(None)


PLANNERS = Threads("dataproto-planner")
FALLBACKS = Threads("dataproto-fallback")
CALLBACKS = Threads("dataproto-callback", in_turn=True)
TIDIER = Threads("dataproto-tidier", in_turn=True)  # frees what derived futures no longer need
