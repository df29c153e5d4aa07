"""One step of a run's trace: when each rank worked, and so when it idled."""

from typing import Any, NamedTuple


class Span(NamedTuple):
    method: str
    start: float  # in seconds since the step began
    end: float


def middle_step(trace: dict[str, Any], epochs: int) -> tuple[dict[str, list[Span]], float]:
    """Each rank's calls in the trace's middle step, and its seconds. An actor's update ends one."""
    events = trace["traceEvents"]
    roles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    calls: dict[tuple[str, int], list[Span]] = {}
    updates = []
    of_ranks = (e for e in events if e["ph"] == "X" and "rank" in e["args"])  # not the driver's
    for event in sorted(of_ranks, key=lambda e: e["ts"]):
        span = Span(event["name"], event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6)
        worker = roles[event["pid"]], event["args"]["rank"]
        calls.setdefault(worker, []).append(span)
        if (worker, span.method) == (("Actor", 0), "update") and "unfinished" not in event["args"]:
            updates.append(span.end)
    ends = updates[epochs - 1 :: epochs]
    first = min(spans[0].start for spans in calls.values())
    start, end = [first, *ends][len(ends) // 2], ends[len(ends) // 2]
    return {
        f"{role} {rank}": [
            Span(span.method, max(span.start, start) - start, min(span.end, end) - start)
            for span in spans
            if span.start < end and span.end > start
        ]
        for (role, rank), spans in sorted(calls.items())
    }, end - start


def busy_seconds(spans: list[Span]) -> float:
    """Of spans that are in order of their starts, and may overlap."""
    total = until = 0.0
    for span in spans:
        total += max(span.end - max(span.start, until), 0)
        until = max(until, span.end)
    return total
