import copy
import gc
import json
import math
import pickle
import tracemalloc

import pytest
import torch
import torch.distributed as dist

from dataproto import BestTracker, DataProtoError, MetricAccumulator, Metrics, reduce_metrics
from tests.dataproto.test_metrics import recorded


def test_steps_count_once_each_and_validation_by_its_elements():
    training, validation = MetricAccumulator(), MetricAccumulator()
    for values in ([1.0] * 9, [11.0]):
        training.add(recorded("loss", values), weight=1)
        validation.add(recorded("loss", values))
    assert (training.flush(), validation.flush()) == ({"loss": 6}, {"loss": 2})


def test_an_unsampled_task_is_absent_and_never_stale():
    interval = MetricAccumulator(skip_nan=True)
    interval.add({"a": 1, "b": math.nan}, weight=1)
    interval.add({"a": math.nan, "c": 4}, weight=1)
    assert interval.flush() == {"a": 1, "c": 4}
    assert interval.flush() == {}


def test_an_echoed_entry_counts_once_across_flushes():
    interval, rollout = MetricAccumulator(counters=["tokens"]), Metrics({"tokens": 100})
    for epoch in range(150):
        interval.add(Metrics([rollout, {"loss": epoch}]))
    assert interval.flush()["tokens"] == 100
    interval.add(rollout)
    assert interval.flush() == {"tokens": 0, "tokens/total": 100, "tokens/per_second": 0}


def test_an_entry_counts_once_however_many_adds_lie_between():
    batches = [pickle.dumps(Metrics({"n": [1] * 30, "m": 1})) for _ in range(101)]
    interval, resumed = MetricAccumulator(counters=["n", "m"]), MetricAccumulator()
    for batch in batches * 2:
        interval.add(pickle.loads(batch))
    resumed.load_state_dict(json.loads(json.dumps(interval.state_dict())))
    for each in (copy.copy(interval), interval, resumed):
        for batch in reversed(batches):
            each.add(pickle.loads(batch))
        reduced = each.flush()
        assert (reduced["n/total"], reduced["m/total"]) == (3030, 101)


def test_a_renamed_entry_counts_once_under_each_key():
    interval, steps = MetricAccumulator(["n", "val/n"]), [Metrics({"n": 1}) for _ in range(3)]
    for prefix in ("", "val/") * 2:
        for step in steps:
            interval.add(Metrics().merge(step, prefix))
        steps.reverse()
    assert [interval.flush()[key] for key in ("n", "val/n/total")] == [3, 3]


def test_a_state_of_version_3_loads():
    state = {
        "version": 3,
        "interval": {"loss": ["weighted", [6.0, 3.0, 0.0, 2.0, 2.0, 2.0, 0.0, 0.0, 0.0]]},
        "seconds": 1.0,
        "totals": {},
        "own_totals": {},
        "counted": {
            "keys": ["loss"],
            "pages": [[0, 0, "eJztyDENAAAIA7Dh3zQChgGS9mzS5jgAAADgrwUf7AAC"]],
        },
    }
    interval = MetricAccumulator()
    interval.load_state_dict(state)
    interval.add(Metrics._of({"loss": None}, {"loss": [(5, 100.0, 1.0, 0), (6, 6.0, 1.0, 0)]}))
    assert interval.flush() == {"loss": 3}


def test_a_tracker_must_be_told_which_way_is_better():
    with pytest.raises(TypeError, match="mode"):
        BestTracker("val/reward")


def test_totals_are_exact_and_survive_a_state_dict():
    interval = MetricAccumulator(counters=["tokens"])
    interval.add({"tokens": torch.tensor(2**24)})
    interval.flush()
    echoed = recorded("tokens", torch.tensor([[1.0, 0.0]]), reduce="sum")
    interval.add(echoed)
    state = json.loads(json.dumps(interval.state_dict()))
    resumed = MetricAccumulator(counters=["tokens"])
    resumed.load_state_dict(state | {"seconds": 1000.0})
    resumed.add(echoed)
    result = resumed.flush()
    assert result["tokens/total"] == 2**24 + 1
    assert result["tokens/per_second"] == pytest.approx(1 / 1000, rel=0.01)


def test_a_timer_is_averaged_over_the_adds_that_had_it():
    interval, seconds = MetricAccumulator(), []
    for blocks in (1, 0, 3):
        metrics = Metrics()
        for _ in range(blocks):
            with metrics.timer("t"):
                pass
        seconds += metrics.get("t", [])[:]
        interval.add(metrics)
    assert interval.flush()["t"] == pytest.approx(sum(seconds) / 2)


def test_a_refused_add_changes_nothing():
    interval = MetricAccumulator()
    interval.add(recorded("x", 1, reduce="sum"))
    with pytest.raises(DataProtoError, match="'x'"):
        interval.add(Metrics({"new": 1}).merge(recorded("x", 1, reduce="max")))
    with pytest.raises(DataProtoError, match="weight"):
        interval.add({"new": 1}, weight=-1)
    assert interval.flush() == {"x": 1}


def test_memory_hardly_grows_with_the_steps():
    interval, sizes = MetricAccumulator(counters=["tokens"]), []
    tracemalloc.start()
    for step in range(1, 6_001):
        interval.add({"loss": 1 / step, "tokens": 7}, weight=1)
        if step in (2_000, 6_000):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert abs(sizes[1] - sizes[0]) < 10_000  # One pointer a step would be 32,000.


def _metrics_of(rank, keys):
    if rank == 2:
        return Metrics({"loss": math.nan})
    metrics = recorded("loss", [[1.0, 1.0], [0.0] * 8][rank])
    metrics.merge({f"only/{rank}/{n}": n for n in range(keys)})
    metrics.add("tokens", 10 + rank, reduce="sum")
    metrics.add("spread", [rank * 2.0], reduce="std")
    return metrics


def _flush_on(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    interval, found = MetricAccumulator(counters=["tokens"], skip_nan=True), []
    for keys in (1, 200):
        interval.add(_metrics_of(rank, keys))
        before = dist.group.WORLD._get_sequence_number_for_group()
        result = interval.flush(group=dist.group.WORLD)
        found.append([result, dist.group.WORLD._get_sequence_number_for_group() - before])
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def test_three_processes_with_different_keys_get_the_drivers_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_flush_on, (tmp_path,), nprocs=3)
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first]
    for (result, collectives), keys, total in zip(first, (1, 200), (21, 42)):
        assert (collectives, result.pop("tokens/total")) == (2, total)
        assert result.pop("tokens/per_second") > 0
        assert result == reduce_metrics([_metrics_of(r, keys) for r in range(3)], skip_nan=True)
        assert (result["loss"], result["spread"]) == (0.2, 1)


def test_the_best_step_follows_the_global_loss_not_rank_zeros():
    tracker, best = BestTracker("loss", "min", patience=1), []
    for step, (first, second) in enumerate([(4, 4), (3, 2), (2, 3), (1, 4), (0, 5)]):
        ranks = [recorded("loss", first, weight=1), recorded("loss", second, weight=3)]
        if tracker.update(reduce_metrics(ranks)):
            best.append(step)
        if tracker.should_stop:
            break
    assert (best, step, tracker.best) == ([0, 1], 3, 2.25)


def test_tracker_ignores_nan_and_small_gains_and_resumes():
    tracker = BestTracker("r", mode="max", patience=1, min_delta=0.5)
    assert [tracker.update({"r": r}) for r in (math.nan, 1, 1.4)] == [False, True, False]
    resumed = BestTracker("r", mode="max", patience=1, min_delta=0.5)
    resumed.load_state_dict(tracker.state_dict())
    assert (resumed.update({"r": 1.5}), resumed.should_stop) == (False, True)
    with pytest.raises(DataProtoError, match="'r'"):
        tracker.update({"other": 1})


def test_a_loaded_counter_stays_a_counter():
    saved, loaded = MetricAccumulator(["tokens"]), MetricAccumulator()
    saved.add({"tokens": 7})
    saved.flush()
    loaded.load_state_dict(saved.state_dict())
    loaded.add({"tokens": [10, 20]})
    assert loaded.flush()["tokens/total"] == 37


def test_a_total_under_a_mask_is_refused_as_a_counter():
    interval, mask = MetricAccumulator(counters=["tokens"]), torch.ones(4, 30)
    with pytest.raises(DataProtoError, match="'tokens'.*one number under a mask"):
        interval.add(recorded("tokens", 120, mask=mask))
    interval.add(recorded("tokens", 1, mask=mask))
    assert interval.flush()["tokens"] == 120


def test_a_state_of_version_1_loads():
    state = {
        "version": 1,
        "interval": {"loss": ["weighted", [6.0, 3.0, 0.0, 2.0, 2.0, 2.0, 0.0, 0.0, 0.0]]},
        "seconds": 1.0,
        "totals": {},
        "own_totals": {"tokens": 7.0},
        "recent_adds": [[["loss", 5]]],
    }
    interval = MetricAccumulator()
    interval.load_state_dict(state)
    interval.add(Metrics._of({"loss": None}, {"loss": [(5, 100.0, 1.0, 0)]}))  # It was counted.
    interval.add({"loss": 6, "tokens": 1})
    reduced = interval.flush()
    assert (reduced["loss"], reduced["tokens/total"]) == (3, 8)
