"""What the code that is running brings to the calls that it makes."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from controller.control.graph import Node
from controller.control.order import LAST, Order, just_before


class Scope(Node, ABC):
    """An episode, as its calls see it."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self.tasks: set[asyncio.Task[Any]] = set()  # for its event loop alone
        self.tasks_made = 0
        self.is_ending = False  # It has failed or been cancelled.

    @abstractmethod
    def adopt(self, node: Node) -> None:
        """The call or the session has been made for it. Any thread may say so."""

    @abstractmethod
    def stacks(self) -> list[Sequence[tuple[str, int, str]]]:
        """Where its tasks wait."""


class Caller(NamedTuple):
    place: Order = LAST  # Its calls go just before this.
    episode: Scope | None = None
    holds: tuple[Node, ...] = ()  # what cannot end while it waits: its sessions, a call it plans
    is_callback: bool = False

    @property
    def is_driver(self) -> bool:
        """Whether it is the program itself, and no function that the library runs for it."""
        return self.place is LAST and not self.is_callback

    def next_place(self) -> Order:
        """A task that outlives its episode has lost that episode's place."""
        is_left_behind = self.episode is not None and self.episode.is_done
        return just_before(LAST if is_left_behind else self.place)


CALLER = ContextVar("caller", default=Caller())  # noqa: B039 (It is a tuple.)


@contextmanager
def calling(**fields: Any) -> Iterator[None]:
    """Change some fields of the `Caller` for the length of the block."""
    token = CALLER.set(CALLER.get()._replace(**fields))
    try:
        yield
    finally:
        CALLER.reset(token)
