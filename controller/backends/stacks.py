"""Where a worker's methods are, as text that is equal for workers that are at the same place."""

import asyncio
import gc
import itertools
import linecache
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

Frame = tuple[str, int, str]  # the file, the line and the function
Stack = Sequence[Frame]  # the outermost frame first

IDLE = "It is running no method."
_HOST = "controller/backends/host.py"
# The files of what starts a thread, a task or a callback, before any code of a user's is reached.
_RUNNERS = re.compile(
    r"/(threading|selectors|concurrent/futures/\w+|(asyncio|uvloop|ray/_private)/[\w/]+"
    r"|controller/(control/(loop|pool)|backends/(worker_loop|ray/\w+)))\.py$"
)
# Of coroutines and of both kinds of generator: the attributes for the frame and for what it awaits.
_LINKS = {"cr_frame": "cr_await", "gi_frame": "gi_yieldfrom", "ag_frame": "ag_await"}


def of_threads(idents: Iterable[int | None]) -> list[Stack]:
    innermost = sys._current_frames()
    frames = [innermost[ident] for ident in idents if ident in innermost]
    return [[_place(each) for each, _ in traceback.walk_stack(frame)][::-1] for frame in frames]


def of_tasks(tasks: Iterable[asyncio.Task[Any]]) -> list[Stack]:
    """A task that is running is left out, since it is on its thread's stack."""
    waiting = [task for task in tasks if not getattr(task.get_coro(), "cr_running", False)]
    return [stack for task in waiting for stack in _follow(task, ())]


def describe(threads: Iterable[Stack], tasks: Iterable[Stack] = ()) -> str:
    """Each stack from the user's code down. Equal tasks are given once, with their number."""
    return as_text(map(_users_part, threads), map(_users_part, tasks)) or IDLE


def as_text(threads: Iterable[Stack], tasks: Iterable[Stack] = ()) -> str:
    parts = sorted({_text(stack) for stack in threads if stack})
    counts = Counter(_text(stack) for stack in tasks if stack)
    for text, count in sorted(counts.items(), key=lambda item: item[::-1]):
        parts.append(f"{'1 task waits' if count == 1 else f'{count} tasks wait'} at:\n{text}")
    return "\n".join(parts)


def is_in_a_method(stack: Stack) -> bool:
    return any(file.endswith(_HOST) for file, _, _ in stack)


def without_runners(stack: Stack) -> Stack:
    """The stack from its first frame that is not this library's, Ray's or an event loop's."""
    return list(itertools.dropwhile(lambda frame: _RUNNERS.search(frame[0]), stack))


def _users_part(stack: Stack) -> Stack:
    """What the host has called; or else what an event loop has, such as a background task."""
    ours = [index for index, (file, _, _) in enumerate(stack) if file.endswith(_HOST)]
    return stack[ours[-1] + 1 :] if ours else without_runners(stack)


def _text(stack: Stack) -> str:
    lines = []
    for file, line, function in stack:
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)


def _place(frame: FrameType) -> Frame:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _follow(task: asyncio.Task[Any], above: tuple[Any, ...]) -> Iterator[Stack]:
    """The task's stack, continued into each task that it waits for."""
    frames = list(_awaiting_frames(task.get_coro()))
    stack = [*map(_place, frames)]
    inner = [each for each in _awaited_tasks(task, frames) if each not in above]
    for each in inner:
        yield from ([*stack, *rest] for rest in _follow(each, (*above, task)))
    if not inner:
        yield stack


def _awaiting_frames(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        # The awaitable of an `async for` has no attribute that leads to its generator.
        candidates = awaitable, *gc.get_referents(awaitable)
        links = (
            (each, name) for each in candidates for name in _LINKS if hasattr(type(each), name)
        )
        suspended, name = next(links, (None, ""))
        if suspended is None:
            return
        if frame := getattr(suspended, name):
            yield frame
        awaitable = getattr(suspended, _LINKS[name])


def _awaited_tasks(task: asyncio.Task[Any], frames: list[FrameType]) -> list[asyncio.Task[Any]]:
    """Before Python 3.14, asyncio has no public way to tell what a task waits for."""
    waiter = getattr(task, "_fut_waiter", None)
    found = [waiter, *getattr(waiter, "_children", ())]  # `await task`, and `gather`
    if frames and frames[-1].f_globals.get("__package__") == "asyncio":
        names = frames[-1].f_locals  # of `wait_for`, `wait` and a `TaskGroup`
        found += [names.get("fut"), *names.get("fs", ()), *getattr(names.get("self"), "_tasks", ())]
    return [
        each for each in dict.fromkeys(found) if isinstance(each, asyncio.Task) and not each.done()
    ]
