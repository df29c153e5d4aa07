"""The cuts that a cutter keeps for a while, so that readers on one node fetch the same object."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

import ray

from controller.transport.packet import Packed

KEPT_SECONDS = 60.0

_kept: dict[str, dict[Any, Any]] = {}  # only the latest source's
_expiry = threading.Timer(0, _kept.clear)


def shared_cut(source: str, function: Callable[[Packed], Packed], wrapped: Any) -> Any:
    """`function` of an object. Its reference comes, and the result's goes, in a list of one."""
    global _expiry
    _expiry.cancel()
    _expiry = threading.Timer(KEPT_SECONDS, _kept.clear)
    _expiry.daemon = True
    _expiry.start()

    if source not in _kept:
        _kept.clear()
    [whole], cuts = wrapped, _kept.setdefault(source, {})
    if (key := (whole.binary(), pickle.dumps(function))) not in cuts:
        cuts[key] = ray.put(function(ray.get(whole)))
    return [cuts[key]]
