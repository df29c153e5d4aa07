"""Workers that run one after another in the caller's thread, behind the same serialization."""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from typing import Any

from controller.backends import stacks
from controller.backends.host import Host
from controller.backends.process_state import ProcessState
from controller.backends.protocol import OnReply, Placement
from controller.transport.messages import Cause, Envelope, Failure
from controller.transport.store import PROCESS_STORE, Handle, Node, Store
from controller.waiting import Watchable
from controller.worker import acting_as

_one_at_a_time = threading.RLock()  # The random generators are the whole process's.
_turn = ContextVar("turn", default=_one_at_a_time)


class LocalBackend:
    """The scheduler only queues messages. Whichever thread has submitted a call serves them."""

    has_timeouts = False
    store: Store = PROCESS_STORE
    waiting_for: str | None = None

    def __init__(self, placement: Placement) -> None:
        self.nodes: Sequence[Node] = [None] * placement.size
        self.pids: Sequence[int | None] = [os.getpid()] * placement.size
        self.addresses: Sequence[str] = ["127.0.0.1"] * placement.size
        self._hosts: list[Host] = []
        self._states = [ProcessState() for _ in self.nodes]
        self._sent: deque[tuple[int, Envelope, Sequence[Handle], OnReply]] = deque()
        self._unanswered: set[tuple[int, int]] = set()  # ranks and numbers
        self._running: int | None = None  # the rank whose turn it is
        self._drivers: set[queue.SimpleQueue[Any]] = set()

    @property
    def workers(self) -> list[Any]:
        return [host.workers.get("", host.workers) for host in self._hosts]

    def start(self, classes: Mapping[str, type], seconds: float) -> None:
        self._hosts = [Host(lambda: classes) for _ in self.nodes]

    def send(
        self, rank: int, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply
    ) -> None:
        self._unanswered.add((rank, envelope.number))
        self._sent.append((rank, envelope, message, on_reply))
        for news in self._drivers.copy():
            news.put(None)

    def cancel(self, rank: int, number: int) -> None:
        if (rank, number) in self._unanswered:
            self._hosts[rank].cancel(number)

    def drive(self, call: Watchable) -> None:
        news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            self._drivers.add(news)
            call.watch(news.put)
            while self._sent or not call.is_done:
                if not self._sent:
                    news.get()
                    continue
                with _alone():
                    if self._sent:  # Another thread may have had its turn first.
                        self._serve_next()
        finally:
            self._drivers.discard(news)

    def check(self) -> None:
        pass

    def replace(self, rank: int) -> None:
        raise AssertionError("A local worker can neither die nor time out.")

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._hosts[rank].workers[role], method)

    def dead_ranks(self) -> list[int]:
        return []

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        texts = dict.fromkeys(ranks, stacks.IDLE)
        if (rank := self._running) is not None and rank in texts:
            texts[rank] = stacks.describe(*self._hosts[rank].stacks())
        return texts

    def stop(self, busy: Set[int] = frozenset(), seconds: float = 0) -> None:
        deadline = time.monotonic() + seconds
        for rank, host in enumerate(self._hosts):
            is_busy = rank in busy or rank == self._running
            host.close(0 if is_busy else max(deadline - time.monotonic(), 0))

    def _serve_next(self) -> None:
        """Wherever an interrupt falls, the message is either still queued or has been answered."""
        rank, envelope, message, on_reply = self._sent[0]
        try:
            self._sent.popleft()
            self._running = rank
            with acting_as(rank, len(self._hosts)), self._states[rank].entered():
                body, reply = self._hosts[rank].serve(envelope, message)
            self._running = None
            on_reply(self.store.put(reply), self.store.put(body))
        except BaseException:
            self._running = None
            on_reply(_INTERRUPTED, None)  # The schedule ignores a second answer.
            raise
        finally:
            self._unanswered.discard((rank, envelope.number))


_INTERRUPTED = Failure(Cause.RAISED, "It was interrupted.")


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A worker lends its turn to the groups that it calls, from any thread, one at a time."""
    with _turn.get():
        token = _turn.set(threading.RLock())
        try:
            yield
        finally:
            _turn.reset(token)
