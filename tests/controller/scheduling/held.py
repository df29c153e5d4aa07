"""A local group whose calls finish only when a test says so, and in any order."""

import contextlib
import random
import threading
from unittest import mock

from controller import Dispatch, register
from controller.call import submit
from controller.control import waiting
from controller.control.thread import CONTROL
from tests.controller.probe import Probe


class AsyncProbe(Probe):
    @register(Dispatch.queue(slots=1000))
    async def overlapping(self, function, *args):
        return function(self, *args)


class Held:
    """In its `with` block, a caller who waits has messages served in a seeded order."""

    def __init__(self, group, seed=0, in_any_order=False):
        self._scheduler = group._runtime.scheduler
        self._backend, self._in_any_order = self._scheduler.backend, in_any_order
        self._random, self._finish_times, self._now = random.Random(seed), {}, 0.0
        self._serve, self._alone = self._backend.serve_next, threading.RLock()

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        run_here = submit.run_here

        def unless_held(call):
            if call.scheduler is not self._scheduler:
                run_here(call)

        self._patches.enter_context(mock.patch.object(submit, "run_here", unless_held))
        serve = mock.patch.object(self._backend, "serve_next", lambda wait: self.finish())
        self._patches.enter_context(serve)
        waiting.unattended.add(self._backend)
        self._patches.callback(waiting.unattended.discard, self._backend)
        return self

    def __exit__(self, *exception):
        with self._patches:
            while self.finish():
                pass

    @property
    def ranks(self):
        """Those of the messages that have been sent and not served."""
        self._settle()
        return [rank for rank, *_ in self._backend._sent.copy()]

    def finish(self, position=None):
        """Serve that message, or else the one that is due first, if there is any."""
        with self._alone:
            if not (ranks := self.ranks):
                return False
            if position is None:
                firsts = map(ranks.index, sorted(set(ranks)))
                able = range(len(ranks)) if self._in_any_order else firsts
                position = min(able, key=self._finish_time)
                self._now = max(self._now, self._finish_time(position))
            sent = self._backend._sent
            chosen = sent[position]
            del sent[position]
            sent.appendleft(chosen)
            self._serve(wait=True)
            self._settle()
            return True

    def _finish_time(self, position):
        rank, envelope, *_ = self._backend._sent[position]
        long_tailed = self._now + self._random.lognormvariate(0, 2)
        return self._finish_times.setdefault((rank, envelope.number), long_tailed)

    def _settle(self):
        CONTROL.ask(lambda: None)
