"""The metric entry: its identity, its rank, and the immutable layers that hold entries."""

import itertools
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from dataproto.errors import DataProtoError
from dataproto.metrics import kinds, stats
from dataproto.metrics.device import OnDevice, fetch
from dataproto.metrics.measure import Measurement
from dataproto.metrics.stats import Stats

# (id, measurement, weight of a single number, rank). A bare tuple, because every `add` makes one
# and every call pickles them, and a class would make both several times slower.
Entry = tuple[int, Measurement, float, int]
Table = dict[str, list[Entry]]

DRIVER_RANK = -1


class _Writer:
    """Where this process's new entries get their id and rank."""

    def __init__(self) -> None:
        self.rank = DRIVER_RANK  # unless `recording_as` says otherwise
        self.draw_ids()

    def draw_ids(self) -> None:
        # From the OS, so that no seed, restart or fork makes two processes count alike.
        self.ids = itertools.count(int.from_bytes(os.urandom(15)))


writer = _Writer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=writer.draw_ids)

rank_override: ContextVar[int] = ContextVar("rank_override")


@contextmanager
def recording_as(rank: int) -> Iterator[None]:
    """Book what this thread or task records to `rank`. Others keep the process's rank."""
    token = rank_override.set(rank)
    try:
        yield
    finally:
        rank_override.reset(token)


class Layer:
    """Entries that no longer change, so that any number of `Metrics` can share them.

    A layer that arrives as bytes is unpickled only if it is read. A worker that merely passes on
    what it was sent pays nothing for it, however many ranks wrote it.
    """

    __slots__ = ("_source",)

    def __init__(self, source: Table | bytes | memoryview) -> None:
        self._source = source

    @property
    def table(self) -> Table:
        source = self._source
        if not isinstance(source, dict):
            source = self._source = pickle.loads(source)
        return source


def distinct(runs: Iterable[Iterable[Entry]]) -> list[Entry]:
    """The set union of one key's entries, in first-seen order."""
    return list({entry[0]: entry for run in runs for entry in run}.values())


def flatten(tables: Sequence[Table]) -> Table:
    """The set union of tables. Do not change the result: it may be one of them."""
    if len(tables) == 1:
        return tables[0]
    runs = defaultdict(list)
    for table in tables:
        for key, entries in table.items():
            runs[key].append(entries)
    return {key: distinct(each) for key, each in runs.items()}


def fetch_all(tables: Iterable[Table]) -> None:
    """Bring every measurement to the host together."""
    entries = (entry for table in tables for run in table.values() for entry in run)
    fetch(entry[1] for entry in entries if isinstance(entry[1], OnDevice))


def on_host(key: str, measured: Measurement) -> float | Stats:
    if not isinstance(measured, OnDevice):
        return measured
    fetch([measured])
    if measured.invalid or measured.fetched is None:
        raise DataProtoError(
            f"Metric {key!r} was given a negative or non-finite weight on its device. "
            "Mend the weight where the metric is recorded."
        )
    return measured.fetched


def stats_of(key: str, measured: Measurement, weight: float) -> Stats:
    value = on_host(key, measured)
    return value if isinstance(value, Stats) else stats.of_number(value, weight)


def without_nans(key: str, entries: Iterable[Entry]) -> list[Entry]:
    """The same entries, with their NaN elements skipped."""
    return [(id_, stats_of(key, m, w).without_nans(), 1.0, rank) for id_, m, w, rank in entries]


def pooled(key: str, entries: Iterable[Entry], skip_nan: bool) -> Stats:
    result = stats.pool([stats_of(key, measured, weight) for _, measured, weight, _ in entries])
    return result.without_nans() if skip_nan else result


def reduce_by_rank(
    key: str, entries: Iterable[Entry], kind: str, skip_nan: bool
) -> dict[int, float]:
    by_rank = defaultdict(list)
    for entry in entries:
        by_rank[entry[3]].append(entry)
    values = {r: kinds.value_of(pooled(key, by_rank[r], skip_nan), kind) for r in sorted(by_rank)}
    return {rank: value for rank, value in values.items() if value is not None}


def reduce(key: str, entries: Iterable[Entry], kind: str, skip_nan: bool) -> float | None:
    if kind != kinds.TIMER:
        return kinds.value_of(pooled(key, entries, skip_nan), kind)
    seconds = reduce_by_rank(key, entries, kind, skip_nan).values()
    return kinds.value_of(stats.pool([stats.of_number(each, 1.0) for each in seconds]), "max")
