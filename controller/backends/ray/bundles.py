"""A worker's end of bundles: many small pieces in one of Ray's tasks, and many answers in one.

A task costs the driver far more than a small piece does. So pieces that are ready together share
a task, and a task brings back every answer that is ready, whichever task brought its piece.
"""

import asyncio
import marshal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from controller.backends.host import Served
from controller.transport.packet import Packed, detached

_SLOW_SECONDS = 0.02  # A plain bundle that takes longer than this has met a slow piece.


class Letter(NamedTuple):
    """A message, without its stored objects. It travels as a plain tuple."""

    position: int  # among those of its process
    number: int  # This and the next two are its `Envelope`.
    is_collected: bool
    failed_tries: int
    inline: list[bytes | None]  # None stands for a stored object.


class Ready:
    """The answers that no task has taken yet."""

    def __init__(self) -> None:
        self._small: list[tuple[int, bytes]] = []  # by number
        self._announce: list[int] = []
        self._large: dict[int, tuple[Packed, Packed]] = {}

    def add(self, number: int, served: Served) -> bool:
        """Returns whether it is small. If not, the driver fetches it, and so owns its body."""
        if served.body == b"" and isinstance(served.reply, bytes):
            self._small.append((number, served.reply))
            return True
        self._large[number] = detached(served.body), detached(served.reply)
        self._announce.append(number)
        return False

    def take(self, handed_back: Sequence[int] = ()) -> bytes:
        taken = marshal.dumps((list(handed_back), self._small, self._announce))
        self._small, self._announce = [], []
        return taken

    def take_large(self, number: int) -> tuple[Packed, Packed]:
        return self._large.pop(number)


class PlainBundles:
    """Pieces that run in turn, in the process's main thread.

    One task waits in `watch`, in a thread of its own. If a piece is slow, that task returns the
    answers so far and hands back the pieces that have not begun. So nothing waits for a slow piece.
    """

    def __init__(self, ready: Ready) -> None:
        self._ready, self._changed = ready, threading.Condition()
        self._waiting: deque[Letter] = deque()
        self._slow_at: float | None = None
        self._is_closed = False

    def serve(self, letters: Sequence[Letter], serve: Callable[[Letter], Served]) -> bytes:
        with self._changed:
            self._waiting.extend(letters[1:])
            self._slow_at = time.monotonic() + _SLOW_SECONDS
            self._changed.notify()
        letter = letters[0]
        while True:
            served = serve(letter)
            with self._changed:
                is_small = self._ready.add(letter.number, served)
                if served.has_failed or not (is_small and self._waiting):
                    return self._take()
                letter = self._waiting.popleft()

    def watch(self) -> bytes:
        with self._changed:
            while not self._is_closed:
                left = None if self._slow_at is None else self._slow_at - time.monotonic()
                if left is not None and left <= 0:
                    break
                self._changed.wait(left)
            return self._take()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _take(self) -> bytes:
        numbers, self._slow_at = [letter.number for letter in self._waiting], None
        self._waiting.clear()
        return self._ready.take(numbers)


class AsyncBundles:
    """Pieces that run together. A task returns as soon as any answer is ready.

    The driver sends an empty bundle whenever it expects answers and has no task under way.
    """

    def __init__(self, ready: Ready) -> None:
        self._ready = ready
        self._running: set[asyncio.Task[None]] = set()
        self._collectors: deque[asyncio.Future[None]] = deque()  # one for each task that waits
        self._has_news = False

    async def serve(
        self, letters: Sequence[Letter], serve: Callable[[Letter], Awaitable[Served]]
    ) -> bytes:
        async def run(letter: Letter) -> None:
            self._ready.add(letter.number, await serve(letter))

        loop = asyncio.get_running_loop()
        for letter in letters:
            self._running.add(task := loop.create_task(run(letter)))
            task.add_done_callback(self._note_an_end)
        self._collectors.append(collector := loop.create_future())
        self._wake()
        await collector
        self._has_news = False
        return self._ready.take()

    def _note_an_end(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        is_first, self._has_news = not self._has_news, True
        if is_first:  # Those that end in the same round of the loop go with it.
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        """One task takes the news. So do those that no piece is left for, or they would pile up."""
        spare = len(self._collectors) - len(self._running)
        for _ in range(min(max(spare, self._has_news), len(self._collectors))):
            if not (collector := self._collectors.popleft()).done():
                collector.set_result(None)
