"""`trace`: a timeline of what every rank ran, and of what the driver waited for."""

import json
import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from controller.transport.messages import Timing


@dataclass(eq=False)
class Track:
    """A group or the driver, as a trace shows it. A group has a row for each rank."""

    name: str
    size: int  # the most ranks that it has had


DRIVER = Track("driver", 2)
WAITS, EPISODES = range(2)  # its rows


class _Span(NamedTuple):
    track: Track
    row: int
    name: str
    start: float
    end: float
    details: dict[str, Any]


class _Begun(NamedTuple):
    track: Track
    row: int
    name: str
    start: float
    may_overlap: bool  # If not, it starts only when what is before it in its row has ended.


class _Recording:
    def __init__(self) -> None:
        self.spans: list[_Span] = []
        self.begun: dict[Hashable, _Begun] = {}
        self._last_ends: dict[tuple[Track, int], float] = {}  # by the driver's clock

    def end(self, begun: _Begun, **details: Any) -> None:
        """Add a span that no worker has timed."""
        track, row, name, start, may_overlap = begun
        start = start if may_overlap else max(start, self._last_ends.get((track, row), start))
        self.spans.append(_Span(track, row, name, start, time.time(), details))

    def note_an_end(self, track: Track, row: int) -> None:
        self._last_ends[track, row] = time.time()

    def end_the_rest(self) -> None:
        blocked = set()
        for begun in self.begun.copy().values():
            if (begun.track, begun.row) not in blocked:
                self.end(begun, failed=False, unfinished=True)
            if not begun.may_overlap:
                blocked.add((begun.track, begun.row))


_recordings: dict[_Recording, None] = {}


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of the calls that are made in the block, for Perfetto to open.

    The file is a Chrome trace. It has a track for each rank of each group, and an event for each
    call or piece, named for its method, with its `rows` and `bytes`. The driver has tracks for its
    waits and for episodes. What has not ended with the block is marked `unfinished`.

    ```python
    with trace("step.json"):
        actor.update(batch)
    ```

    The file is written even if the block raises. Events that overlap get further tracks, such as
    `rank 0, slot 2`. A call whose worker died is `unfinished` too, and one that no rank has begun
    has no event. A finished call is timed by its worker's clock, so tracks on different nodes line
    up only as well as their clocks do.
    """
    with Path(path).open("w") as file:  # Now, so that a bad path costs no step.
        _recordings[recording := _Recording()] = None
        try:
            yield
        finally:
            del _recordings[recording]
            recording.end_the_rest()
            events = _events(recording.spans.copy())
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def is_on() -> bool:
    return bool(_recordings)


def begin(key: Hashable, track: Track, row: int, name: str, may_overlap: bool = True) -> None:
    """Until `key` is given to `end` or `forget`, this counts as unfinished."""
    for recording in _recordings.copy():
        recording.begun[key] = _Begun(track, row, name, time.time(), may_overlap)


def end(key: Hashable, **details: Any) -> None:
    for recording in _recordings.copy():
        if begun := recording.begun.pop(key, None):
            recording.end(begun, **details)


def forget(key: Hashable) -> None:
    """A worker has answered, so its own timing is what counts."""
    for recording in _recordings.copy():
        if begun := recording.begun.pop(key, None):
            recording.note_an_end(begun.track, begun.row)


def record(track: Track, rank: int, method: str, timing: Timing, failed: bool) -> None:
    start, end, rows, bytes_in, bytes_out = timing
    details = {"rows": rows, "bytes": bytes_in, "result_bytes": bytes_out, "failed": failed}
    for recording in _recordings.copy():
        recording.spans.append(_Span(track, rank, method, start, end, details))


def _events(spans: list[_Span]) -> list[dict[str, Any]]:
    tracks = sorted(dict.fromkeys(span.track for span in spans), key=lambda t: t is not DRIVER)
    pids = {track: pid for pid, track in enumerate(tracks, 1)}
    first = len(pids) + 1  # Perfetto puts a thread first if it has the id of its process.
    events = [_name("process", pid, first, track.name) for track, pid in pids.items()]
    for track, pid in pids.items():
        events += [_name("thread", pid, first + n, _row_name(track, n)) for n in range(track.size)]
    # A viewer needs a thread's events not to overlap, so a row gets a lane for each that does.
    lane_ends: dict[tuple[Track, int], list[float]] = {}
    origin = min((span.start for span in spans), default=0.0)
    for track, row, name, start, end, details in sorted(spans, key=lambda span: span.start):
        ends = lane_ends.setdefault((track, row), [0.0])
        lane = next((n for n, last in enumerate(ends) if last <= start), len(ends))
        pid, tid = pids[track], first + row + lane * track.size
        if lane == len(ends):
            events.append(_name("thread", pid, tid, f"{_row_name(track, row)}, slot {lane + 1}"))
        ends[lane : lane + 1] = [end]
        events.append(
            {
                "ph": "X",
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": (start - origin) * 1e6,
                "dur": (end - start) * 1e6,
                "args": details if track is DRIVER else {"rank": row, **details},
            }
        )
    return events


def _row_name(track: Track, row: int) -> str:
    return ("waits", "episodes")[row] if track is DRIVER else f"rank {row}"


def _name(of: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "pid": pid, "tid": tid, "args": {"name": name}}
