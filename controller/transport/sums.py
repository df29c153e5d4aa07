"""The columns that the running groups are balanced by, or total.

Whoever stores a block sums these columns' rows, so that the driver can plan a call without
fetching them.
"""

import weakref

from dataproto.transit import Key

wanted_by: weakref.WeakKeyDictionary[object, set[Key]] = weakref.WeakKeyDictionary()


def wanted() -> list[Key]:
    # Any thread may start or drop a group meanwhile, and `keyrefs` is a copy.
    owners = (reference() for reference in wanted_by.keyrefs())
    return list(set().union(*(wanted_by.get(each, ()) for each in owners if each is not None)))
