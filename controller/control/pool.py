"""The one pool of threads, for users' functions and for whatever else may block.

A job may call a group, and that call may need a job too. So that a full pool cannot deadlock, a
thread whose job is waiting runs those queued jobs that come no later in the order than the call
that it waits for. Such a job can wait only for still earlier ones.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import heapq
import itertools
import logging
import math
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from controller.control.order import FIRST, Order
from controller.control.thread import CONTROL, Action

_log = logging.getLogger("controller")
_IDLE_SECONDS, _POLL_SECONDS = 1.0, 0.02


class Kind(Enum):
    """A kind of job, and how many threads it may have. So no kind can starve another."""

    TO_THREAD = 64  # `asyncio.to_thread` in an episode
    FALLBACK = 16
    OWN = 15  # plans, reads of results, and what a backend does to processes
    CALLBACK = 1


MOST_THREADS = sum(kind.value for kind in Kind)


class Job(NamedTuple):
    order: Order  # The earliest runs first.
    number: int
    kind: Kind
    action: Action

    def run(self) -> None:
        try:
            contextvars.Context().run(self.action)
        except BaseException:
            _log.exception("A job of the pool raised.")


Inbox = queue.SimpleQueue[Job | None]


@dataclass(eq=False)
class Offer:
    """A waiting thread of the pool will run one job, of `order` or earlier, from its `inbox`."""

    inbox: Inbox
    order: Order


class Pool:
    """The public methods are for any thread. The attributes are the control thread's."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, action: Action, kind: Kind = Kind.OWN, order: Order = FIRST) -> None:
        CONTROL.post(self._add, Job(order, next(self._numbers), kind, action))

    def submit(self, action: Action, kind: Kind, order: Order) -> concurrent.futures.Future[Any]:
        """`run`, with a future of what the action returns."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except BaseException as error:
                    future.set_exception(error)

        self.run(run, kind, order)
        return future

    def poll(self, steps: Iterator[None]) -> None:
        """Run a generator that yields whenever it has to wait. Meanwhile it holds no thread."""

        def step() -> None:
            for _ in itertools.islice(steps, 1):
                CONTROL.post(CONTROL.set_timer, again, time.monotonic() + _POLL_SECONDS)

        again = functools.partial(self.run, step)
        again()

    def offer(self, offer: Offer) -> None:
        CONTROL.post(self._take, offer)

    def withdraw(self, offer: Offer) -> None:
        CONTROL.post(self._give_back, offer)

    def is_current(self) -> bool:
        return threading.current_thread().name == "dataproto-pool"

    def _reset(self) -> None:
        self._queued: dict[Kind, list[Job]] = {kind: [] for kind in Kind}  # heaps
        self._busy: Counter[Kind] = Counter()
        self._idle: dict[Inbox, float] = {}  # since when, the longest first
        self._offers: dict[Offer, None] = {}

    def _add(self, job: Job) -> None:
        heapq.heappush(self._queued[job.kind], job)
        self._hand_out()

    def _take(self, offer: Offer) -> None:
        self._offers[offer] = None
        self._hand_out()

    def _give_back(self, offer: Offer) -> None:
        self._offers.pop(offer, None)
        while not offer.inbox.empty():  # A job may have come just as the wait ended.
            if job := offer.inbox.get():
                self._add(job)

    def _hand_out(self) -> None:
        for kind, jobs in self._queued.items():
            while jobs and self._busy[kind] < kind.value and (inbox := self._free_thread()):
                self._busy[kind] += 1
                inbox.put(heapq.heappop(jobs))
            for offer in list(self._offers) if jobs else ():
                if jobs and jobs[0].order <= offer.order:
                    del self._offers[offer]
                    offer.inbox.put(heapq.heappop(jobs))

    def _free_thread(self) -> Inbox | None:
        if self._idle:
            return self._idle.popitem()[0]
        inbox = Inbox()
        thread = threading.Thread(None, self._work, "dataproto-pool", [inbox], daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
            thread.start()
            CONTROL.keepers.add(inbox)
            return inbox
        return None

    def _work(self, inbox: Inbox) -> None:
        while job := inbox.get():
            job.run()
            kind, job = job.kind, None  # An idle thread keeps no result alive.
            CONTROL.post(self._rest, inbox, kind)

    def _rest(self, inbox: Inbox, kind: Kind) -> None:
        self._busy[kind] -= 1
        self._idle[inbox] = time.monotonic()
        self._hand_out()
        self._end_idle_threads()

    def _end_idle_threads(self) -> None:
        """The last one stays while anything else is open, for the groups that close at exit."""
        now = time.monotonic()
        for inbox, since in list(self._idle.items()):
            is_last = len(self._idle) == 1 and len(CONTROL.keepers) > 1
            if since + _IDLE_SECONDS <= now and not is_last:
                del self._idle[inbox]
                CONTROL.keepers.remove(inbox)
                inbox.put(None)
        CONTROL.set_timer(self._end_idle_threads, now + _IDLE_SECONDS if self._idle else math.inf)


POOL = Pool()
