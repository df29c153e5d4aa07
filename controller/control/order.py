"""One order runs through the calls and sessions of all groups, so no wait can form a cycle.

A place in the order is a tuple. Between any two there is room for more: an episode takes one place
when it starts, and its calls go just before that.
"""

import itertools
import math

Order = tuple[float, ...]
FIRST: Order = ()
LAST: Order = (math.inf,)

_numbers = itertools.count()


def just_before(order: Order) -> Order:
    """A new place, after all those that were taken just before `order` so far."""
    return (*order[:-1], next(_numbers), math.inf)


def just_after(order: Order) -> Order:
    return (*order, next(_numbers), math.inf)


def id_of(order: Order) -> int:
    """The number that no other place has."""
    return int(order[-2])
