import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dataproto import DataProto, MetricAccumulator, Metrics, reduce_metrics


def in_threads(job, times):
    """Call `job(0)` to `job(times - 1)` in each of eight threads, which switch all the time."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            runs = pool.map(lambda _: [job(n) for n in range(times)], range(8))
            return [result for run in runs for result in run]
    finally:
        sys.setswitchinterval(interval)


def test_an_accumulator_loses_nothing_to_adds_and_flushes_at_once():
    interval = MetricAccumulator(counters=["n"])

    def job(n):
        interval.add({"n": 1})
        return interval.flush()["n"] if n % 500 == 0 else 0

    flushed, last = sum(in_threads(job, 2000)), interval.flush()
    assert flushed + last["n"] == last["n/total"] == 16_000


def test_a_batch_loses_nothing_to_threads_that_read_rows_and_add():
    data = DataProto({"x": torch.ones(500)})
    data.meta_info["metrics"] = {"old": 1}

    def job(n):
        row = data[n]
        data.metrics.add("n", row.batch["x"], reduce="sum", by=n % 2)
        data.metrics.add(f"key{n % 50}", 1, reduce="sum")
        if n % 100 == 0:
            reduce_metrics(dict(data.metrics))
        return row.meta_info["metrics"]

    assert Metrics(in_threads(job, 500)) == {"old": [1]}
    reduced = reduce_metrics(data.metrics)
    assert (reduced["n"], reduced["n/by/1"], reduced["key7"]) == (4000, 2000, 80)


@pytest.mark.timeout(60)
def test_threads_may_append_and_merge_both_ways():
    a, b = Metrics(), Metrics()

    def job(n):
        ours, theirs = (a, b) if n % 2 else (b, a)
        ours.setdefault("x", []).append(1)
        ours.merge(theirs)

    in_threads(job, 40)
    assert len(a.merge(b)["x"]) == 320
