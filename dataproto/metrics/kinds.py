"""The table of reductions, and the rules that give a key its kind."""

import math
import re
from collections.abc import Callable

from dataproto.errors import DataProtoError
from dataproto.metrics.stats import Stats

REDUCTIONS: dict[str, Callable[[Stats], float]] = {
    "mean": lambda stats: stats.mean,
    "sum": lambda stats: stats.total,
    "min": lambda stats: stats.low,
    "max": lambda stats: stats.high,
    "last": lambda stats: stats.last,
    "std": lambda stats: math.sqrt(stats.spread / stats.weight) if stats.high - stats.low else 0.0,
}
TAKES_WEIGHT = ("mean", "std")

# Two more things that can be declared of a key, though not with `reduce=`.
TIMER = "timer"  # summed within a rank, then the max over ranks
WEIGHTED = "weighted"  # no kind was named, but a weight was given: it cannot become a sum

_ADDITIVE = ("sum", TIMER)


def kind_of(key: str, declared: str | None) -> str:
    """The declared kind; else `max` or `min` if it is a word of the key; else `mean`."""
    if declared is not None and declared != WEIGHTED:
        return declared
    words = re.split(r"[\W_]+", key.lower())
    return next((word for word in reversed(words) if word in ("max", "min")), "mean")


def agree(key: str, first: str | None, second: str | None) -> str | None:
    """What two declarations of one key come to, if they can both hold."""
    if first is None or second is None or first == second:
        return first or second
    if WEIGHTED in (first, second):
        named = second if first == WEIGHTED else first
        if named not in _ADDITIVE:
            return named
        raise DataProtoError(
            f"Metric {key!r} is a {named}, but one of its entries has a weight, which is for "
            "'mean' and 'std' only. Drop the weight, or use two keys."
        )
    raise DataProtoError(
        f"Metric {key!r} is declared both as {first!r} and as {second!r}. "
        "Use one kind everywhere, or two keys."
    )


def renamed(old: str, new: str, declared: str | None) -> str | None:
    """The declaration with which a key keeps its kind under a new name."""
    if old == new:
        return declared
    kind = kind_of(old, declared)
    return declared if kind == kind_of(new, declared) else kind


def value_of(stats: Stats, kind: str) -> float | None:
    """Reduce to one number; None if there was nothing to reduce."""
    if stats.ends_in_nan if kind == "last" else stats.nans:
        return math.nan
    if kind in _ADDITIVE:
        return stats.total
    return REDUCTIONS[kind](stats) if stats.weight else None
