"""Workers that run one after another in the caller's thread, behind the same serialization."""

import asyncio
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from typing import Any, NamedTuple

from controller.backends import stacks
from controller.backends.host import Host, Served, serving
from controller.backends.process_state import ProcessState
from controller.backends.protocol import Reports, Whereabouts
from controller.control import waiting
from controller.control.pool import POOL
from controller.control.thread import CONTROL
from controller.transport.messages import Cause, Envelope, Failure, Message
from controller.transport.packet import Packed
from controller.transport.store import PROCESS_STORE, Handle, Node, Store
from controller.worker import acting_as

_one_at_a_time = threading.RLock()  # The random generators are the whole process's.
_turn = ContextVar("turn", default=_one_at_a_time)
_INTERRUPTED = Failure(Cause.INTERRUPTED, "It was interrupted.")


class _Process(NamedTuple):
    """What stands in for one."""

    host: Host
    state: ProcessState


class _Sent(NamedTuple):
    rank: int
    envelope: Envelope
    message: Message
    process: _Process
    is_background: bool


class LocalBackend:
    """The control thread only queues messages. A thread that submits or waits serves them."""

    store: Store = PROCESS_STORE
    reports: Reports
    nodes: Set[Node] = frozenset([None])
    waiting_for: str | None = None
    takes_bundles = False

    def __init__(self, classes: Mapping[str, type], size: int) -> None:
        self._classes, self._size = classes, size
        self._processes: dict[int, _Process] = {}  # Only the control thread changes this.
        self._sent: deque[_Sent] = deque()  # The thread whose turn it is takes from this.
        self._running: _Process | None = None

    def prepare(self) -> None:
        pass

    def worker(self, rank: int) -> Any:
        workers = self._processes[rank].host.workers
        return workers.get("", workers)

    def whereabouts(self, rank: int) -> Whereabouts:
        return Whereabouts(None, "127.0.0.1", os.getpid())

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._processes[rank].host.workers[role], method)

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        texts = dict.fromkeys(ranks, stacks.IDLE)
        for rank in ranks:
            if process := self._processes.get(rank):
                threads, tasks = process.host.stacks()
                texts[rank] = stacks.describe(threads if process is self._running else (), tasks)
        return texts

    def check(self) -> None:
        pass

    def defer(self) -> None:
        """A caller has left its call unfinished, so any thread that waits is to lend itself."""
        waiting.unattended.add(self)
        waiting.wake_waiters()

    def serve_next(self, wait: bool) -> bool:
        # A worker that waits must not be given the next message of its own group.
        if not self._sent or not (wait or _turn.get() is _one_at_a_time):
            return False
        with _alone(wait) as is_alone:
            if has_one := is_alone and bool(self._sent):  # Another thread may have been first.
                self._serve_first()
        if has_one and waiting.unattended:
            waiting.wake_waiters()  # They may have found the turn taken.
        return has_one

    def serve_the_rest(self) -> None:
        """Such as the other pieces of a call that has failed."""
        for _ in range(len(self._sent)):
            self.serve_next(wait=True)

    # For the control thread

    def send(
        self, rank: int, envelope: Envelope, message: Message, is_piece: bool, overlaps: bool
    ) -> None:
        self._sent.append(
            _Sent(rank, envelope, message, self._processes[rank], overlaps and not is_piece)
        )

    def flush(self) -> None:
        if self._sent:
            waiting.wake_waiters()

    def interrupt(self, rank: int, number: int) -> None:
        self._processes[rank].host.cancel(number)

    def start(self, ranks: range, seconds: float, then: Callable[[Exception | None], None]) -> None:
        self._close(ranks, seconds, lambda: then(None))
        for rank in ranks:
            self._processes[rank] = _Process(Host(lambda: self._classes), ProcessState())

    def stop(
        self, ranks: range, seconds: float, kills_busy: bool, then: Callable[[list[int]], None]
    ) -> None:
        self._close(ranks, seconds, lambda: then([]))
        if not self._processes:
            waiting.unattended.discard(self)
            self._sent.clear()

    def _close(self, ranks: range, seconds: float, then: Callable[[], None]) -> None:
        old = [self._processes.pop(rank) for rank in ranks if rank in self._processes]
        deadline = time.monotonic() + seconds

        def close() -> None:
            try:
                for each in old:
                    each.host.close(
                        0 if each is self._running else max(deadline - time.monotonic(), 0)
                    )
            finally:
                CONTROL.post(then)

        POOL.run(close)

    def _report(self, sent: _Sent, reply: Packed | Failure, body: Handle) -> None:
        if self._processes.get(sent.rank) is sent.process:
            self.reports.answered(sent.rank, sent.envelope.number, reply, body)

    # For the thread whose turn it is

    def _serve_first(self) -> None:
        """Wherever an interrupt falls, the message is either still queued or has been answered."""
        try:
            sent = self._sent[0]
        except IndexError:  # The group has just been closed.
            return
        try:
            self._sent.popleft()
            if self._processes.get(sent.rank) is sent.process:
                self._serve(sent)
        except BaseException:
            CONTROL.post(self._report, sent, _INTERRUPTED, None)  # A second answer is ignored.
            raise
        finally:
            self._running = None

    def _serve(self, sent: _Sent) -> None:
        (host, state), self._running = sent.process, sent.process

        def answer(served: Served) -> None:
            CONTROL.post(self._report, sent, *map(self.store.put, (served.reply, served.body)))

        async def in_the_background() -> None:
            answer(await host.serve_async(sent.envelope, sent.message))

        token = serving.set(host)
        try:
            with acting_as(sent.rank, self._size), state.entered():
                if sent.is_background:
                    host.loop.start(in_the_background())
                    host.loop.run(asyncio.sleep(0))  # By now it has come to its first wait.
                    return
                served = host.serve(sent.envelope, sent.message)
        finally:
            serving.reset(token)
        self._running = None
        answer(served)


@contextlib.contextmanager
def _alone(wait: bool) -> Iterator[bool]:
    """A worker lends its turn to the groups that it calls, from any thread, one at a time."""
    turn, token = _turn.get(), None
    try:
        if turn.acquire(blocking=wait):
            token = _turn.set(threading.RLock())
        yield token is not None
    finally:
        if token is not None:
            _turn.reset(token)
        with contextlib.suppress(RuntimeError):  # It was not acquired. An interrupt can hide which.
            turn.release()
