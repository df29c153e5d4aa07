"""What `status` finds, in about one screen, however many ranks and calls it has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from controller.backends import folding
from controller.diagnosis.findings import GroupStatus, RankStatus, StreamStatus
from controller.errors import name_ranges

T = TypeVar("T")

STACK_LINES = 24
_MOST_RANKS = 8  # that get a row each
_MOST_ROWS = 4  # of ranks that are alike, of calls, and of sessions


def of_group(group: GroupStatus) -> str:
    lines = [f"{group.name} {group.condition}." if group.condition else f"{group.name}:"]
    if any(rank.pid for rank in group.ranks):
        lines += _ranks(group.ranks)
    lines += _states(group.ranks)
    unsent = (call for call in group.calls if call.waits_for)
    lines += _rows(
        f"{_times(first.method, len(calls))} has waited {duration(first.seconds)} for "
        f"{first.waits_for}"
        for calls in _alike(unsent, lambda call: (call.method, call.waits_for))
        for first in calls[:1]
    )
    lines += _rows(
        f"{_times('a session', len(sessions))} of {first.opened_at} has been open for "
        f"{duration(first.seconds)}, on {name_ranges({each.rank for each in sessions})}"
        for sessions in _alike(group.sessions, lambda session: session.opened_at)
        for first in sessions[:1]
    )
    if group.stacks:
        lines.append(folding.as_text(group.stacks, STACK_LINES))
    return "\n".join(lines)


def of_stream(stream: StreamStatus) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in stream.counts.items())
    lines = [f"Stream of {stream.made_at}: {counts}"]
    for unit in stream.units[:1]:
        age = duration(unit.seconds)
        lines.append(f"  It needs unit {unit.number} next. That is {age} old, and {unit.where}.")
        if unit.stack:
            lines.append(folding.shortened(unit.stack, STACK_LINES))
    return "\n".join(lines)


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def some(names: Sequence[str], most: int, separator: str = ", ") -> str:
    more = [f"and {len(names) - most} more"] if len(names) > most else []
    return separator.join([*names[:most], *more])


def _states(ranks: Sequence[RankStatus]) -> list[str]:
    """Those of all replicas; or in a group that has none, of the ranks that do not simply serve."""
    rows = []
    for alike in _alike(ranks, lambda rank: rank.state):
        if alike[0].replica is not None:
            names = name_ranges({rank.replica or 0 for rank in alike}).replace("rank", "replica")
            rows.append(f"{names}: {alike[0].state}")
        elif alike[0].state != "serving":
            rows.append(f"{name_ranges(rank.rank for rank in alike)}: {alike[0].state}")
    return _rows(rows)


def _ranks(ranks: Sequence[RankStatus]) -> list[str]:
    rows = [[rank] for rank in ranks]
    if len(rows) > _MOST_RANKS:
        rows = _alike(ranks, lambda rank: frozenset(run.method for run in rank.running))
        rows.sort(key=len)
    table = [("rank", "node", "pid", "for", "runs"), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    heading, *lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    return [f"  {heading}", *_rows(lines, _MOST_RANKS if len(rows) == len(ranks) else _MOST_ROWS)]


def _cells(ranks: Sequence[RankStatus]) -> tuple[str, ...]:
    nodes = {rank.node for rank in ranks}
    ages = sorted(rank.running[0].seconds for rank in ranks if rank.running)
    running = _counted([run.method for run in rank.running] for rank in ranks)
    queued = _counted(rank.queued for rank in ranks)
    return (
        name_ranges(rank.rank for rank in ranks).partition(" ")[2],
        f"{len(nodes)} nodes" if len(nodes) > 1 else ranks[0].node,
        str(ranks[0].pid or "") if len(ranks) == 1 else "",
        " to ".join(dict.fromkeys(map(duration, ages[:1] + ages[-1:]))),
        (running or "nothing") + f", then {queued}" * bool(queued),
    )


def _counted(methods_by_rank: Iterable[list[str]]) -> str:
    """Each method, with the most that any of the ranks has of it."""
    most: Counter[str] = Counter()
    for methods in methods_by_rank:
        most |= Counter(methods)
    return some([_times(method, count) for method, count in most.items()], 3)


def _times(name: str, count: int) -> str:
    return name if count == 1 else f"{name} (x{count})"


def _alike(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _rows(rows: Iterable[str], most: int = _MOST_ROWS) -> list[str]:
    return [f"  {row}" for row in some(list(rows), most, "\n").splitlines()]
