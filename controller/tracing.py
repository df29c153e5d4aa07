"""`trace`: a timeline of what every rank ran."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from controller.transport.messages import Timing


@dataclass(frozen=True, eq=False)
class Track:
    """A group, as a trace shows it."""

    name: str
    size: int


class _Run(NamedTuple):
    track: Track
    rank: int
    method: str
    timing: Timing
    failed: bool


_traces: dict[object, list[_Run]] = {}


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of the calls that are made and finish in the block, for Perfetto to open.

    The file is a Chrome trace. It has a track for each rank of each group, and an event for each
    call or piece, named for its method, with its `rows` and `bytes`. Times are those of each
    worker's own clock.

    ```python
    with trace("step.json"):
        actor.update(batch)
    ```
    """
    with Path(path).open("w") as file:  # Now, so that a bad path costs no step.
        runs = _traces[file] = []
        try:
            yield
        finally:
            del _traces[file]
            json.dump({"traceEvents": _events(runs.copy()), "displayTimeUnit": "ms"}, file)


def is_on() -> bool:
    return bool(_traces)


def record(track: Track, rank: int, method: str, timing: Timing, failed: bool) -> None:
    for runs in _traces.copy().values():
        runs.append(_Run(track, rank, method, timing, failed))


def _events(runs: list[_Run]) -> list[dict[str, Any]]:
    pids = {track: pid for pid, track in enumerate(dict.fromkeys(run.track for run in runs), 1)}
    events = [_name("process", pid, 0, track.name) for track, pid in pids.items()]
    # A viewer needs a track's events not to overlap, so a rank gets a lane for each that does.
    lane_ends: dict[tuple[Track, int], list[float]] = {}
    for track, pid in pids.items():
        events += [_name("thread", pid, rank, f"rank {rank}") for rank in range(track.size)]
    origin = min((run.timing.start for run in runs), default=0.0)
    for track, rank, method, timing, failed in sorted(runs, key=lambda run: run.timing.start):
        ends = lane_ends.setdefault((track, rank), [0.0])
        lane = next((n for n, end in enumerate(ends) if end <= timing.start), len(ends))
        pid, tid = pids[track], rank + lane * track.size
        if lane == len(ends):
            events.append(_name("thread", pid, tid, f"rank {rank}, slot {lane + 1}"))
        ends[lane : lane + 1] = [timing.end]
        sizes = {"rows": timing.rows, "bytes": timing.bytes_in, "result_bytes": timing.bytes_out}
        events.append(
            {
                "ph": "X",
                "name": method,
                "pid": pid,
                "tid": tid,
                "ts": (timing.start - origin) * 1e6,
                "dur": (timing.end - timing.start) * 1e6,
                "args": {"rank": rank, **sizes, "failed": failed},
            }
        )
    return events


def _name(of: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "pid": pid, "tid": tid, "args": {"name": name}}
