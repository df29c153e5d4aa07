"""An event loop for a worker that Ray gives none, and the end of a worker's tasks."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import Any

import torch


class LoopThread:
    """One loop for the worker's life, in a thread, since the caller may be in a loop of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="dataproto-loop", daemon=True)
        self._thread.start()

    def run(self, awaitable: Awaitable[Any]) -> Any:
        """Wait for it. Grad mode belongs to a thread, so it is carried to the loop's and back."""
        has_grad = torch.is_grad_enabled()

        async def wait() -> Any:
            nonlocal has_grad
            torch.set_grad_enabled(has_grad)
            try:
                return await awaitable, None
            except (SystemExit, KeyboardInterrupt) as stop:  # It would stop the loop itself.
                return None, stop
            finally:
                has_grad = torch.is_grad_enabled()

        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        try:
            value, stop = future.result()
        finally:
            future.cancel()  # After Ctrl-C, the method must not run on beside the next one.
            torch.set_grad_enabled(has_grad)
        if stop is not None:
            raise stop
        return value

    def close(self, seconds: float) -> None:
        """Cancel the tasks that are left, and wait up to `seconds` for them."""
        ended = asyncio.run_coroutine_threadsafe(cancel_other_tasks(), self._loop)
        ended.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        self._thread.join(min(seconds, threading.TIMEOUT_MAX))

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()


async def cancel_other_tasks() -> None:
    """As `asyncio.run` does at its end, so that their `finally` and `with` blocks end."""
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        if not task.cancelling():  # Else it is in its `finally` already.
            task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
