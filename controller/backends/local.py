"""Workers that run one after another in the caller's thread, behind the same serialization."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from controller import waiting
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
    """The scheduler only queues messages. A thread that submits or waits serves them."""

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
        waiting.wake_waiters()

    def cancel(self, rank: int, number: int) -> None:
        if (rank, number) in self._unanswered:
            self._hosts[rank].cancel(number)

    def drive(self, call: Watchable) -> None:
        """Lend this thread to the workers until the call has ended."""
        waiting.wait_for([[call]], 1, None, workers=self)
        for _ in range(len(self._sent)):  # such as the other pieces of a call that has failed
            self.serve_next(wait=True)

    def defer(self) -> None:
        """A call was not driven, so any thread that waits is to lend itself."""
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

    def stop(self, seconds: float) -> None:
        waiting.unattended.discard(self)
        deadline = time.monotonic() + seconds
        for rank, host in enumerate(self._hosts):
            host.close(0 if rank == self._running else max(deadline - time.monotonic(), 0))

    def _serve_first(self) -> None:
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


_INTERRUPTED = Failure(Cause.INTERRUPTED, "It was interrupted.")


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
