"""Schedules worked out on paper: how long work takes when nothing but the work takes time."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


def long_tail(count: int) -> list[float]:
    """Log-normal seconds, with a median of 60 ms and a sigma of 1, capped at 1.2 s."""
    return np.random.default_rng(0).lognormal(np.log(0.06), 1, count).clip(max=1.2).tolist()


class Slots:
    """Jobs start in the order given, each in the first slot that is free."""

    def __init__(self, count: int) -> None:
        self._free_at = [0.0] * count

    def start(self, seconds: float, now: float = 0) -> float:
        """When the job ends."""
        end = max(now, self._free_at[0]) + seconds
        heapq.heapreplace(self._free_at, end)
        return end


def list_schedule(seconds: Sequence[float], workers: int) -> float:
    return max(map(Slots(workers).start, seconds))


def synchronous(seconds: Sequence[float], batch_size: int, learning: float) -> float:
    """Each unit of a batch has a slot, and the learner waits for the slowest."""
    return float((np.reshape(seconds, (-1, batch_size)).max(1) + learning).sum())


class _Unit(NamedTuple):
    due: int  # the last step that may take it
    end: float


def stream(
    seconds: Iterator[float],
    *,
    steps: int,
    batch_size: int,
    slots: int,
    learning: float,
    ahead: int,
    max_staleness: int,
) -> float:
    """When the learner ends its last step, if it takes each batch as early as the bound allows."""
    now, producers, pending = 0.0, Slots(slots), list[_Unit]()
    for step in range(steps):
        while len(pending) < (ahead + 1) * batch_size:
            pending.append(_Unit(step + max_staleness, producers.start(next(seconds), now)))
        if max_staleness == ahead:
            ready, pending = max(unit.end for unit in pending[:batch_size]), pending[batch_size:]
        else:
            ready, pending = _earliest_batch(pending, step, batch_size, now)
        now = max(now, ready) + learning
    return now


def episodes(
    seconds: Sequence[float], batch_size: int, learning: float, loading: float, loads_wait: bool
) -> float:
    """When the learner ends its last step, with one batch ahead and a slot for every episode.

    `seconds` are the episodes' lengths. They fill one batch more than the learner takes.
    """
    longest = np.reshape(seconds, (-1, batch_size)).max(1).tolist()
    ends, now = longest[:2], 0.0
    for step in range(len(longest) - 1):
        now = max(now, ends[step]) + learning
        if step + 2 < len(longest):  # These episodes begin once the new weights are loaded.
            loaded = (max(now, *ends) if loads_wait else now) + loading
            ends.append(loaded + longest[step + 2])
    return now


def _earliest_batch(
    pending: list[_Unit], step: int, batch_size: int, now: float
) -> tuple[float, list[_Unit]]:
    """When the oldest finished units fill a batch and leave room for the rest; and the rest."""
    for moment in sorted(max(now, unit.end) for unit in pending):
        taken = [index for index, unit in enumerate(pending) if unit.end <= moment][:batch_size]
        rest = [unit for index, unit in enumerate(pending) if index not in taken]
        has_room = all(unit.due > step + place // batch_size for place, unit in enumerate(rest))
        if len(taken) == batch_size and has_room:
            break
    return moment, rest
