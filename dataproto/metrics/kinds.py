"""The table of reductions, and the rules that give a key its kind.

A key's *declaration* is what its entries have said of its kind: nothing (None), a kind, or
`WEIGHTED`. That of a label's key, `KEY/by/LABEL`, also ends in `/by/LABEL`. This tells it from a
key that a user named so, and lets it follow `KEY`, whose kind may be declared only later.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Literal

from dataproto.errors import DataProtoError
from dataproto.metrics.stats import Stats

Reduction = Literal["mean", "sum", "min", "max", "last", "std", "distribution"]
Declared = Mapping[str, str | None]

DISTRIBUTION = "distribution"
REDUCTIONS: dict[str, Callable[[Stats], float]] = {
    "mean": lambda stats: stats.mean,
    "sum": lambda stats: stats.total,
    "min": lambda stats: stats.low,
    "max": lambda stats: stats.high,
    "last": lambda stats: stats.last,
    "std": lambda stats: math.sqrt(stats.spread / stats.weight) if stats.high - stats.low else 0.0,
    DISTRIBUTION: lambda stats: stats.mean,  # where there is room for one number only
}
TAKES_WEIGHT = ("mean", "std")

# Two more things that can be declared of a key, though not with `reduce=`.
TIMER = "timer"  # summed within a rank, then the max over ranks
WEIGHTED = "weighted"  # no kind was named, but an entry counts more than once, so it is no sum

BY = "/by/"

_ADDITIVE = ("sum", TIMER)


def split(declared: str | None) -> tuple[str | None, str]:
    """What a declaration says of the kind, and its `/by/LABEL` if it has one."""
    if declared is None or BY not in declared:
        return declared, ""
    start = declared.index(BY)
    return declared[:start] or None, declared[start:]


def parent_of(key: str, declared: str | None) -> str | None:
    """The key that this one is a label of, if it is."""
    suffix = split(declared)[1]
    return key.removesuffix(suffix) if suffix else None


def kind_of(key: str, declared: str | None) -> str:
    """The declared kind; else `max` or `min` if it is a word of the last segment; else `mean`."""
    named, suffix = split(declared)
    if named is not None and named != WEIGHTED:
        return named
    words = re.split(r"[\W_]+", _last_segment(key.removesuffix(suffix)))
    return next((word for word in reversed(words) if word in ("max", "min")), "mean")


@functools.lru_cache(4096)
def is_ambiguous(key: str) -> bool:
    """Whether `max` or `min` is a word of the key's last segment, but not all of it."""
    return isinstance(key, str) and kind_of(key, None) not in ("mean", _last_segment(key))


def ambiguous(key: str) -> DataProtoError:
    word = kind_of(key, None)
    return DataProtoError(
        f"Metric {key!r} has the word {word!r} in its name, which may or may not be how to reduce "
        f'it. Pass reduce="{word}" or reduce="mean".'
    )


def inherited(declared: Declared, key: str) -> str | None:
    """A key's declaration, with what it takes from its parent if it is a label's."""
    own = declared.get(key)
    named, suffix = split(own)
    if not suffix or named not in (None, WEIGHTED):
        return own
    return _joined(split(inherited(declared, key.removesuffix(suffix)))[0] or named, suffix)


def kind_in(declared: Declared, key: str) -> str:
    return kind_of(key, inherited(declared, key))


def agree(key: str, first: str | None, second: str | None) -> str | None:
    """What two declarations of one key come to, if they can both hold."""
    if first is None or second is None or first == second:
        return first or second
    (first, our_suffix), (second, their_suffix) = split(first), split(second)
    if our_suffix or their_suffix:
        return _joined(agree(key, first, second), max(our_suffix, their_suffix, key=len))
    if WEIGHTED in (first, second):
        named = second if first == WEIGHTED else first
        if named not in (*_ADDITIVE, DISTRIBUTION):
            return named
        raise DataProtoError(
            f"Metric {key!r} is a {named}, but one of its entries has a weight, or is one number "
            "under a mask, which counts once for each element kept, or is a DTensor, which counts "
            "once on each rank. Give the elements themselves, with no weight, or use two keys."
        )
    raise DataProtoError(
        f"Metric {key!r} is declared both as {first!r} and as {second!r}. "
        "Use one kind everywhere, or two keys."
    )


def renamed(old: str, new: str, declared: str | None) -> str | None:
    """The declaration with which a key keeps its kind under a new name."""
    if old == new:
        return declared
    named, suffix = split(declared)
    kind, suffix = kind_of(old, declared), suffix if new.endswith(suffix) else ""
    return _joined(named if kind == kind_of(new, _joined(named, suffix)) else kind, suffix)


def value_of(stats: Stats, kind: str) -> float | None:
    """Reduce to one number; None if there was nothing to reduce."""
    if stats.ends_in_nan if kind == "last" else stats.nans:
        return math.nan
    if kind in _ADDITIVE:
        return stats.total
    return REDUCTIONS[kind](stats) if stats.weight else None


def _last_segment(key: str) -> str:
    return key.rpartition("/")[2].lower()


def _joined(named: str | None, suffix: str) -> str | None:
    return (named or "") + suffix or None
