"""One chat behind a gateway. Requests come on the gateway's thread, and the chat has its own loop.

`generate` runs on the loop and in the context of the block that serves the chat, as if the episode
had called it. A reply is recorded on the gateway's thread, which alone knows if it can be written.
"""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from controller.chat.apis import APIS
from controller.chat.chat import Chat
from controller.chat.record import Exchange, digest
from controller.chat.request import Request, RequestError
from dataproto import DataProtoError

BLOCKED_SECONDS = 60.0  # A loop that has not begun a request by then is taken to be blocked.


@dataclass(eq=False)
class Unwritten:
    """A reply that is being generated, or that nobody was there to receive."""

    request: Request
    is_awaited: Callable[[], bool]  # whether the connection that asked for it last is open
    has_begun: bool = False
    outcome: concurrent.futures.Future[Exchange | RequestError] = field(init=False)


class Service:
    def __init__(self, chat: Chat, openings: dict[str, Chat]) -> None:
        self.chat, self.apis = chat, {path: api() for path, api in APIS.items()}
        self.failure: BaseException | None = None
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._tasks: set[asyncio.Task[object]] = set()
        self._lock = threading.Lock()  # for the rest, so that nothing is recorded after the end
        self._openings, self._opening = openings, ""  # those of the whole gateway, and its own
        self._is_open = True
        self._unwritten: list[Unwritten] = []

    # On the gateway's thread

    async def reply(self, request: Request, is_connected: Callable[[], bool]) -> Exchange:
        """A reply that is now in the record, so the caller must write it without waiting."""
        with self._lock:
            self._check()
            self._refuse_a_twin(request)
            unwritten = self._take_over(request, is_connected) or self._start(request, is_connected)
        outcome = asyncio.wrap_future(unwritten.outcome)
        while not (await asyncio.wait([outcome], timeout=BLOCKED_SECONDS))[0]:
            if not unwritten.has_begun:
                raise self.fail(_blocked())
        with self._lock:
            self._check()
            if not is_connected():
                raise RequestError("The connection is closed.")
            self._unwritten.remove(unwritten)
            if isinstance(exchange := outcome.result(), RequestError):
                raise exchange
            self.chat._record.add(exchange)
            return exchange

    def _refuse_a_twin(self, request: Request) -> None:
        """Twins would sample the same episode, and GRPO would learn nothing from their group."""
        if not self._opening:
            opening = digest(self.chat._seed, request)
            if self._openings.setdefault(opening, self.chat) is not self.chat:
                raise self.fail(_twins(self.chat._seed))
            self._opening = opening

    def _take_over(self, request: Request, is_connected: Callable[[], bool]) -> Unwritten | None:
        for each in self._unwritten:
            if not each.is_awaited() and each.request == request:
                each.is_awaited = is_connected
                return each
        return None

    def _start(self, request: Request, is_connected: Callable[[], bool]) -> Unwritten:
        self._unwritten.append(unwritten := Unwritten(request, is_connected))
        start = asyncio.run_coroutine_threadsafe
        unwritten.outcome = self._context.run(start, self._sample(unwritten), self._loop)
        return unwritten

    def _check(self) -> None:
        if self.failure is not None:
            raise self.fail(self.failure)
        if not self._is_open:
            raise unknown_key()

    # On any thread

    def fail(self, error: BaseException) -> RequestError:
        """The block will raise the first failure. Returns what clients are told until then."""
        if self.failure is None:
            self.failure = error
        return RequestError(f"The episode has failed: {self.failure!r}", status=500)

    def close(self) -> None:
        """Cancel what is being generated, and record nothing more."""
        with self._lock:
            self._is_open = False
            if self._openings.get(self._opening) is self.chat:
                self._openings.pop(self._opening, None)
            unwritten, self._unwritten = self._unwritten, []
        for each in unwritten:
            each.outcome.cancel()

    # On the chat's loop

    async def wait_closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _sample(self, unwritten: Unwritten) -> Exchange | RequestError:
        unwritten.has_begun, task = True, asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            try:
                self._check()
                prepared = self.chat._prepare(unwritten.request)
            except RequestError as refusal:  # The agent may go on, unlike after a failure.
                return refusal
            return await self.chat._sample(unwritten.request, *prepared)
        except (Exception, asyncio.CancelledError) as error:
            return self.fail(error) if self._is_open else unknown_key()
        finally:
            self._tasks.remove(task)


def unknown_key() -> RequestError:
    message = "No chat has this API key. Use endpoint.key, inside the block that gave it."
    return RequestError(message, status=401, code="invalid_api_key")


def _twins(seed: str) -> DataProtoError:
    return DataProtoError(
        f"Two chats are being served with the seed {seed} and the same first request, so they "
        "would sample the same replies. Give each episode its own seed, such as its unit's number."
    )


def _blocked() -> DataProtoError:
    return DataProtoError(
        f"The event loop that serves this chat has been blocked for {BLOCKED_SECONDS:g} s. Run an "
        "agent with a blocking client in asyncio.to_thread, and start a subprocess with "
        "asyncio.create_subprocess_exec."
    )
