"""Work stays in proportion to the entries. It is counted, and never timed."""

import pickle
import sys

import pytest

from dataproto import DataProto, Metrics, append_to_dict, reduce_metrics
from dataproto.metrics import entries, transport
from dataproto.metrics.entries import Layer


def call(metrics, ranks=2):
    """What the controller does with a batch's metrics, where each rank adds one entry."""
    declared, parts = transport.export(metrics.copy(), {})
    sent, kept, result = (declared, list(range(len(parts)))), list(map(Layer, parts)), Metrics()
    for _ in range(ranks):
        layers = [Layer(memoryview(part)) for part in parts]
        theirs = transport.restore(sent, layers).copy()
        theirs.add("n", 1, reduce="sum")
        reply = transport.export(theirs, {layer: number for number, layer in enumerate(layers)})
        result.merge(transport.restore(pickle.loads(pickle.dumps(reply)), kept))
    return result


@pytest.mark.parametrize("keep", [lambda old, new: new, Metrics.merge], ids=["replace", "union"])
def test_a_call_does_not_handle_the_entries_that_its_batch_has_gathered(keep, monkeypatch):
    handled, metrics = [], Metrics({"old": list(range(20_000))})

    def counting(function):
        def counted(*args):
            table = function(*args)
            handled.append(sum(map(len, table.values())))
            return table

        return counted

    metrics = call(metrics)
    for name in ("flatten", "for_sending"):
        monkeypatch.setattr(entries, name, counting(getattr(entries, name)))
    for _ in range(1000):
        metrics = keep(metrics, call(metrics))
    assert sum(handled) < 1000 * 60  # Handling every entry would be 21,000 a call.
    assert reduce_metrics(metrics) == {"old": 9999.5, "n": 2002}


def lines_run(job, size):
    count, before = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        assert job(size) == size
    finally:
        sys.settrace(before)
    return count


def append_to_a_key(size):
    metrics = Metrics({"a": [], "b": []})
    for _ in range(size):
        metrics["a"].append(1)
        metrics["b"] += [1]
    return sum(metrics.copy()["a"]) * reduce_metrics(metrics)["b"]


def append_to_a_plain_dict(size):
    plain = {}
    for _ in range(size):
        step = Metrics()
        step.add("n", 1, reduce="sum")
        append_to_dict(plain, step)
    assert len(plain["n"]) == size
    return reduce_metrics(plain)["n"]


def join_pieces(size):
    pieces = [DataProto(metrics={f"key{n % (size // 4)}": 1}) for n in range(size)]
    joined = DataProto.concat(pieces).metrics
    assert set(reduce_metrics(joined).values()) == {1}
    return sum(map(len, joined.values()))


@pytest.mark.parametrize("job", [append_to_a_key, append_to_a_plain_dict, join_pieces])
def test_eight_times_the_entries_is_about_eight_times_the_work(job):
    assert lines_run(job, 1600) < 10 * lines_run(job, 200)


def test_a_list_that_was_read_does_not_hide_later_entries():
    metrics = Metrics({"x": 1})
    first = metrics["x"]
    metrics.add("x", 2)
    assert (first, metrics["x"]) == ([1], [1, 2])
    metrics.add("x", [3, 5], by="a")
    assert (metrics["x"], metrics["x/by/a"]) == ([1, 2, 4], [4])
    metrics.merge({"x": 6})
    first.append(7)
    assert metrics["x"] == [1, 2, 4, 6, 7]
    metrics.add("x", 0, reduce="sum")
    assert metrics["x/by/a"] == [8]
