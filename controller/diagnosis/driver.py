"""Where the user's code is on the driver: in an episode, a fallback or a dispatch function."""

import itertools
import os
import threading
from collections.abc import Iterable

from controller import waiting
from controller.backends import stacks
from controller.backends.stacks import Stack

_LIBRARY = os.path.dirname(waiting.__file__) + os.sep
# The threads that run a user's code, what each is called in a text, and the file that calls it.
_THREADS = {
    "dataproto-episodes": ("The event loop of all episodes", "asyncio/events.py"),
    "dataproto-planner": ("A dispatch function", "scheduling/threads.py"),
    "dataproto-fallback": ("A fallback", "scheduling/threads.py"),
}


def running_code() -> str | None:
    parts = []
    for thread in threading.enumerate():
        if thread.name in _THREADS:
            label, caller = _THREADS[thread.name]
            for stack in stacks.of_threads([thread.ident]):
                if own := _users_frames(_called_by(caller, stack)):
                    parts.append(f"{label} is at:\n{stacks.as_text([own])}")
    return "\n".join(dict.fromkeys(parts)) or None


def waiting_code(tasks: Iterable[Stack]) -> str | None:
    return stacks.as_text((), map(_users_frames, tasks)) or None


def place_of(thread: int | None) -> str | None:
    """The file and line at which a thread has called the library."""
    for stack in stacks.of_threads([thread]):
        for (file, line, _), (called, _, _) in itertools.pairwise(stack):
            if called.startswith(_LIBRARY):
                return None if file == threading.__file__ else f"{file}:{line}"
    return None


def _called_by(caller: str, stack: Stack) -> Stack:
    return list(itertools.dropwhile(lambda frame: not frame[0].endswith(caller), stack))[1:]


def _users_frames(stack: Stack) -> Stack:
    return [frame for frame in stack if not frame[0].startswith(_LIBRARY)]
