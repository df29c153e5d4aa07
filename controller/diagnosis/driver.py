"""Where the user's code is on the driver: in an episode, a fallback or a dispatch function."""

import itertools
import os
import threading
from collections.abc import Iterable

from controller import errors
from controller.backends import stacks
from controller.backends.stacks import Stack

_LIBRARY = os.path.dirname(errors.__file__) + os.sep
_THREADS = {
    "dataproto-episodes": "The event loop of all episodes",
    "dataproto-pool": "A thread of the pool",
}


def running_code() -> str | None:
    parts = []
    for thread in threading.enumerate():
        for stack in stacks.of_threads([thread.ident]) if thread.name in _THREADS else ():
            if own := stacks.without_runners(_users_frames(stack)):
                parts.append(f"{_THREADS[thread.name]} is at:\n{stacks.as_text([own])}")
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


def _users_frames(stack: Stack) -> Stack:
    return [frame for frame in stack if not frame[0].startswith(_LIBRARY)]
