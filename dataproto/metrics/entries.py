"""The metric entry: its identity, its rank, and the immutable layers that hold entries."""

import itertools
import os
import pickle
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextvars import ContextVar

from dataproto.errors import DataProtoError
from dataproto.metrics import distribution, kinds, stats
from dataproto.metrics.device import OnDevice, fetch
from dataproto.metrics.measure import Measurement
from dataproto.metrics.stats import Stats

# (id, measurement, weight of a single number, rank). A bare tuple, because every `add` makes one
# and every call pickles them, and a class would make both several times slower.
Entry = tuple[int, Measurement, float, int]
Table = dict[str, list[Entry]]

DRIVER_RANK = -1

MAX_LAYERS = 16
_LAYER_RATIO = 4  # After compaction, a layer has at least this many times the entries of the next.
_ID_BYTES, _HEADER_BYTES = 16, 24  # A layer's bytes are its id, its size and its pickled table.


class _Writer:
    """Where this process's new entries get their id and rank."""

    def __init__(self) -> None:
        self.rank = DRIVER_RANK  # unless `recording_as` says otherwise
        self.draw_ids()

    def draw_ids(self) -> None:
        # From the OS, so that no seed, restart or fork makes two processes count alike.
        self.ids = itertools.count(int.from_bytes(os.urandom(15)))


writer = _Writer()
# Guards every `Metrics`. With one lock, a merge cannot deadlock and a copy need not make its own.
# It is held for bookkeeping only, never while a tensor is measured or a device is waited for.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=writer.draw_ids)
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

rank_override: ContextVar[int] = ContextVar("rank_override")


class Layer:
    """Entries that no longer change, so that any number of `Metrics` can share them.

    A layer that arrives as bytes is unpickled only if it is read. A worker that merely passes on
    what it was sent pays nothing for it, however many ranks wrote it.
    """

    __slots__ = ("_bytes", "_id", "_table", "size")

    def __init__(self, source: Table | bytes | memoryview) -> None:
        self._table: Table | None = None
        self._bytes: bytes | memoryview | None = None
        if isinstance(source, dict):
            self._table = source
            self._id, self.size = next(writer.ids), sum(map(len, source.values()))
        else:
            self._bytes = source if isinstance(source, bytes) else memoryview(source)
            self._id = int.from_bytes(self._bytes[:_ID_BYTES])
            self.size = int.from_bytes(self._bytes[_ID_BYTES:_HEADER_BYTES])

    @property
    def table(self) -> Table:
        if self._table is None:
            self._table = pickle.loads(memoryview(self._bytes or b"")[_HEADER_BYTES:])
        return self._table

    @property
    def has_bytes(self) -> bool:
        return self._bytes is not None

    def to_bytes(self) -> bytes:
        """What an equal `Layer` can be made of, in any process."""
        if self._bytes is None:
            header = self._id.to_bytes(_ID_BYTES) + self.size.to_bytes(_HEADER_BYTES - _ID_BYTES)
            self._bytes = header + pickle.dumps(for_sending(self.table), protocol=5)
        self._bytes = bytes(self._bytes)
        return self._bytes

    def __hash__(self) -> int:
        return hash(self._id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and self._id == other._id


def compacted(layers: list[Layer]) -> list[Layer]:
    """The same entries in few layers.

    Only neighbours of like size are joined, so an entry is copied a logarithmic number of times
    in its life, and a large layer is left alone with its bytes.
    """
    if len(layers) <= MAX_LAYERS:
        return layers
    starts: list[int] = []  # of the runs of layers that become one
    sizes: list[int] = []
    for start, layer in enumerate(layers):
        size = layer.size
        while sizes and sizes[-1] <= size * _LAYER_RATIO:
            start, size = starts.pop(), size + sizes.pop()
        starts.append(start)
        sizes.append(size)
    runs = (layers[a:b] for a, b in itertools.pairwise([*starts, len(layers)]))
    return [Layer(flatten([each.table for each in run])) if run[1:] else run[0] for run in runs]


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


def for_sending(table: Table) -> Table:
    """The table with nothing left on a device."""
    if not any(isinstance(entry[1], OnDevice) for run in table.values() for entry in run):
        return table
    fetch_all([table])
    return {
        key: [(id_, on_host(key, value), weight, rank) for id_, value, weight, rank in run]
        for key, run in table.items()
    }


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


def pool(key: str, parts: Sequence[Stats], kind: str) -> Stats:
    return distribution.pool(key, parts) if kind == kinds.DISTRIBUTION else stats.pool(parts)


def pooled(key: str, entries: Iterable[Entry], skip_nan: bool, kind: str = "mean") -> Stats:
    result = pool(key, [stats_of(key, value, weight) for _, value, weight, _ in entries], kind)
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
