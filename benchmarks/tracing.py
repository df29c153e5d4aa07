"""What `controller.trace` adds to a small call on four workers.

Blocks of 25 echoes of 16 rows by 256 take turns in random order, traced and not, and each figure
is a median. A traced block's time includes writing its file, which must have an event for each
rank of each call. What tracing costs when it is off is part of the small echo in `calls`.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.cluster import fresh_ray
from benchmarks.jobs import WORKERS
from benchmarks.measuring import columns, race, show, target
from benchmarks.ours import OurWorker
from controller import WorkerGroup, trace
from dataproto import DataProto

CALLS = 25


def compare(group: WorkerGroup, path: Path) -> None:
    data = DataProto(columns(16, 256))

    def plain() -> None:
        for _ in range(CALLS):
            group.echo(data)

    def traced() -> None:
        with trace(path):
            plain()

    times = race({"plain": plain, "traced": traced}, 81)
    events = json.loads(path.read_text())["traceEvents"]
    if sum(event["ph"] == "X" and event["name"] == "echo" for event in events) != CALLS * WORKERS:
        raise AssertionError("The trace lacks an event for each rank of each call")
    show("small echo", {name: seconds / CALLS for name, seconds in times.items()})
    target("time with tracing over time without", times["traced"] / times["plain"], most=1.05)


def run() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        fresh_ray(),
        WorkerGroup(OurWorker, WORKERS) as group,
    ):
        compare(group, Path(folder, "trace.json"))
