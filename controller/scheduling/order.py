"""The order of calls. One order runs through all groups, so no wait can form a cycle."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Order = tuple[float, ...]
LAST: Order = (math.inf,)

_numbers = itertools.count()
_within: ContextVar[Order] = ContextVar("within", default=LAST)


def next_order() -> Order:
    """The place of a call that is made now."""
    return just_before(_within.get())


def just_before(order: Order) -> Order:
    """A new place, after all those that were taken just before `order` so far."""
    return (*order[:-1], next(_numbers), math.inf)


def just_after(order: Order) -> Order:
    return (*order, next(_numbers), math.inf)


def go_ahead_of(order: Order) -> None:
    """As `ahead_of`, for the rest of a context that is the caller's alone."""
    _within.set(order)


@contextmanager
def ahead_of(order: Order) -> Iterator[None]:
    """Calls that are made in the block come just before `order`.

    An episode keeps its place this way. So does a function that a call runs on the driver: it may
    call a group, and must not then wait behind calls that are waiting for it.
    """
    token = _within.set(order)
    try:
        yield
    finally:
        _within.reset(token)
