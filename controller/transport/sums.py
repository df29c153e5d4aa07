"""The columns that any running group names in `balance` or `totals`.

Whoever stores a block sums these columns' rows, so that the driver can plan a call without
fetching them.
"""

import threading
from collections.abc import Iterable

from dataproto.transit import Key

wanted: tuple[Key, ...] = ()
_wanted_by: dict[object, frozenset[Key]] = {}
_lock = threading.RLock()  # Reentrant, since a dropped group's finalizer may run at any point.


def want(owner: object, keys: Iterable[Key]) -> None:
    """Set the columns that `owner` needs summed. With no keys, the owner is forgotten."""
    global wanted
    with _lock:
        _wanted_by[owner] = frozenset(keys)
        if not _wanted_by[owner]:
            del _wanted_by[owner]
        wanted = tuple(frozenset().union(*_wanted_by.copy().values()))
