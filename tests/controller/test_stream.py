"""`Stream`, over real futures that finish in a seeded, long-tailed order."""

import json
import pickle
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from controller import Stream, WorkerError, WorkerGroup
from dataproto import DataProto, DataProtoError, Metrics, reduce_metrics
from tests.controller.probe import echo
from tests.controller.scheduling.held import AsyncProbe, Held


@pytest.fixture(scope="module")
def producers():
    with WorkerGroup(AsyncProbe, 2, backend="local") as group:
        yield group


def prompt_at(i):
    return DataProto.from_dict({"id": torch.tensor([i])})


def prompts(count):
    return lambda i: prompt_at(i) if i < count else None


def generate(worker, prompt, version=0, fails=False):
    """Unit i has i % 3 + 1 rows."""
    i = int(prompt.batch["id"])
    prompt.metrics.add("made", 2.0**i, reduce="sum")  # The sum tells which units it counts.
    if fails:
        raise KeyError(i)
    prompt.batch["version"] = torch.tensor([version])
    return prompt.repeat(i % 3 + 1)


class Run:
    """A learner, whose version is the number of batches that it has had."""

    def __init__(self, group, case, version=0):
        self.group, self.version, self.rejects = group, version, case["rejects"]
        self.failures, self.starts, self.errors = Counter(case["failures"]), Counter(), 0
        self.batches, self.metrics, self.case = [], Metrics(), case
        self.stream = Stream(
            prompts(case["units"]),
            self.produce,
            case["size"],
            ahead=case["ahead"],
            max_staleness=case["ahead"] + case["slack"],
            keep=self.keep,
        )

    def produce(self, prompt):
        i = int(prompt.batch["id"])
        self.starts[i] += 1
        fails = self.starts[i] <= self.failures[i]
        return self.group.overlapping.submit(generate, prompt, self.version, fails)

    def keep(self, future):
        assert future.done()
        return int(future.get().batch["id"][0]) not in self.rejects

    def go(self, held, steps=None):
        while steps is None or len(self.batches) < steps:
            try:
                self.learn(next(self.stream).get())
            except WorkerError:
                self.errors += 1
            except StopIteration:
                break
            finally:
                self.check_counts()
            for _ in range(random.Random(self.version).randint(0, 4)):  # while it trains
                held.finish()
        return self

    def learn(self, batch):
        columns = (batch.batch[key].tolist() for key in ("id", "unit", "staleness", "version"))
        rows = list(zip(*columns))
        assert batch.batch["unit"].dtype == batch.batch["staleness"].dtype == torch.int64
        for (i, unit, staleness, version), count in Counter(rows).items():
            assert (unit, count, staleness) == (i, i % 3 + 1, self.version - version)
            assert 0 <= staleness <= self.case["ahead"] + self.case["slack"]
        self.batches.append([(unit, staleness) for _, unit, staleness, _ in dict.fromkeys(rows)])
        self.metrics.merge(batch.metrics)
        self.version += 1

    def check_counts(self):
        counts = self.stream.counts
        assert counts["started"] == counts["delivered"] + counts["rejected"] + counts["pending"]
        assert counts["pending"] <= (self.case["ahead"] + 1) * self.case["size"]

    @property
    def units(self):
        return [[unit for unit, _ in batch] for batch in self.batches]


def cases(slack=3, failures=4):
    units = st.integers(0, 23)
    return st.fixed_dictionaries(
        {
            "units": st.sampled_from([0, 1, 7, 16, 23, 24, 24]),
            "size": st.integers(1, 4),
            "ahead": st.integers(0, 2),
            "slack": st.integers(0, slack),
            "rejects": st.sets(units, max_size=12),
            "failures": st.lists(units, max_size=failures),
        }
    )


def in_source_order(case):
    kept = [i for i in range(case["units"]) if i not in case["rejects"]]
    return [kept[start : start + case["size"]] for start in range(0, len(kept), case["size"])]


def check_nothing_lost_or_repeated(case, units):
    expected = in_source_order(case)
    assert list(map(len, units)) == list(map(len, expected))
    assert sorted(i for batch in units for i in batch) == [i for batch in expected for i in batch]
    assert case["slack"] or units == expected


@settings(max_examples=60)
@given(case=cases(), seed=st.integers(0, 999))
def test_the_bound_the_counts_and_the_metrics_hold_for_any_timing(producers, case, seed):
    with Held(producers, seed, in_any_order=True) as held:
        run = Run(producers, case).go(held)
    check_nothing_lost_or_repeated(case, run.units)
    units = range(case["units"])
    rejected = len(case["rejects"].intersection(units))
    assert run.starts == {i: 1 + run.failures[i] for i in units}
    assert run.errors == sum(run.failures[i] for i in units)
    assert run.stream.counts == {
        "started": len(units),
        "delivered": len(units) - rejected,
        "rejected": rejected,
        "pending": 0,
    }
    reduced = reduce_metrics(run.metrics.merge(run.stream.metrics))
    assert reduced.get("made", 0) == 2 ** len(units) - 1
    assert reduced.get("stream/rejected", 0) == rejected and reduced["stream/wait"] >= 0


@settings(max_examples=40)
@given(case=cases(), steps=st.integers(0, 6), wait=st.booleans(), seed=st.integers(0, 999))
def test_a_resumed_stream_skips_and_repeats_nothing(producers, case, steps, wait, seed):
    with Held(producers, seed, in_any_order=True) as held:
        first = Run(producers, case).go(held, steps)
        state = first.stream.state_dict(wait=wait)
        first.stream.close()
        results = pickle.loads(pickle.dumps(state.pop("results", {})))
        second = Run(producers, case, first.version)
        second.stream.load_state_dict(json.loads(json.dumps(state)) | {"results": results})
        assert second.stream.counts == first.stream.counts
        second.go(held)
    check_nothing_lost_or_repeated(case, first.units + second.units)
    assert not results.keys() & second.starts.keys()


@settings(max_examples=25)
@given(case=cases(slack=0, failures=0), steps=st.integers(0, 6), seed=st.integers(0, 999))
def test_with_its_results_a_resumed_stream_equals_the_unbroken_one(producers, case, steps, seed):
    with Held(producers, seed, in_any_order=True) as held:
        unbroken = Run(producers, case).go(held)
    with Held(producers, seed + 1, in_any_order=True) as held:
        first = Run(producers, case).go(held, steps)
        second = Run(producers, case, first.version)
        second.stream.load_state_dict(
            pickle.loads(pickle.dumps(first.stream.state_dict(wait=True)))
        )
        second.go(held)
    assert first.batches + second.batches == unbroken.batches
    resumed = reduce_metrics(first.metrics.merge(second.metrics))
    for key in "made", "stream/rejected":
        assert resumed.get(key) == reduce_metrics(unbroken.metrics).get(key)


def units_of(batch):
    return list(dict.fromkeys(batch.get().batch["unit"].tolist()))


def producing(group):
    return lambda prompt: group.overlapping.submit(generate, prompt)


def test_quick_units_overtake_a_slow_one_until_it_is_due(producers):
    with Held(producers) as held:

        def produce(prompt):
            future = producers.overlapping.submit(generate, prompt)
            if int(prompt.batch["id"]):
                held.finish(-1)
            return future

        stream = Stream(prompt_at, produce, 2, ahead=1, max_staleness=3)
        batches = [next(stream) for _ in range(5)]
        assert [units_of(each) for each in batches] == [[1, 2], [3, 4], [5, 6], [0, 7], [8, 9]]
        assert batches[3].get().batch["staleness"][0] == 3


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_each_next_tops_up_the_units_under_way(producers, ahead):
    stream = Stream(prompt_at, producing(producers), 3, ahead=ahead)
    assert stream.counts["started"] == 0
    for step in range(4):
        staleness = next(stream).get().batch["staleness"]
        assert set(staleness.tolist()) == {min(step, ahead)}
        assert stream.counts["started"] == 3 * (step + ahead + 1)


def test_rejected_units_ride_on_the_next_batch(producers):
    def keep(future):
        return int(future.get().batch["id"][0]) in (1, 4)

    stream = Stream(prompts(6), producing(producers), 1, keep=keep)
    reduced = [reduce_metrics(batch.get_metrics()) for batch in stream]
    reduced.append(reduce_metrics(stream.metrics))
    assert [(r["made"], r["stream/rejected"]) for r in reduced] == [
        (1 + 2, 1),
        (4 + 8 + 16, 2),
        (32, 1),
    ]


def test_a_state_taken_after_a_failure_keeps_the_rejected_units_metrics(producers):
    case = {"units": 4, "size": 2, "ahead": 1, "slack": 0, "rejects": {0}, "failures": [1]}
    first, second = Run(producers, case), Run(producers, case | {"failures": []})
    with pytest.raises(WorkerError):
        next(first.stream)
    second.stream.load_state_dict(first.stream.state_dict(wait=True))
    reduced = reduce_metrics(next(second.stream).get_metrics())
    assert (reduced["made"], reduced["stream/rejected"]) == (1 + 2 + 4, 1)


def test_state_dict_waits_without_calling_keep(producers):
    seen = []
    with Held(producers, in_any_order=True):
        stream = Stream(prompt_at, producing(producers), 2, keep=lambda f: not seen.append(f))
        next(stream)
        assert sorted(stream.state_dict(wait=True)["results"]) == [2, 3]
    assert len(seen) == 2


def test_a_hundred_batches_of_rejections_raise(producers):
    finished = producers.rows.submit(echo, prompt_at(0))
    stream = Stream(prompt_at, lambda prompt: finished, 2, keep=lambda future: False)
    with pytest.raises(DataProtoError, match="rejected 200 units in a row"):
        next(stream)
    assert stream.counts["rejected"] == 200


@pytest.mark.parametrize("broken", ["source", "produce", "keep"])
def test_an_error_in_a_users_function_loses_no_unit(producers, broken):
    functions = {"source": prompts(6), "produce": producing(producers), "keep": lambda future: True}
    calls, whole = iter(range(99)), functions[broken]
    functions[broken] = lambda value: 1 / 0 if next(calls) == 1 else whole(value)
    stream = Stream(batch_size=2, **functions)
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert [units_of(batch) for batch in stream] == [[0, 1], [2, 3], [4, 5]]


def test_close_cancels_what_is_pending(producers):
    futures = []

    def produce(prompt):
        responses = producers.queued.submit(generate, prompt)
        futures.append(responses.union(producers.queued.submit(echo, responses.select([], []))))
        return futures[-1]

    with Held(producers) as held:
        with Stream(prompt_at, produce, 1, ahead=9) as stream:
            stream._top_up()
        assert len(held.ranks) == 2 and all(future.done() for future in futures)
    assert list(stream) == [] and stream.state_dict()["pending"] == list(range(10))


def test_units_of_different_widths_reach_a_learner_also_after_a_resume(two, four):
    def widen(worker, prompt):
        return DataProto.from_dict({"tokens": torch.ones(1, int(prompt.batch["id"]) % 2 + 1)})

    def stream():
        return Stream(
            prompts(5),
            lambda p: two.queued.submit(widen, p),
            2,
            keep=lambda f: True,
            pad_values={"tokens": 0},
        )

    with stream() as first, stream() as second:
        batches = [next(first)]
        second.load_state_dict(first.state_dict(wait=True))
        learned = [four.rows(echo, batch).batch for batch in [*batches, *second]]
    assert [each["tokens"].tolist() for each in learned] == [[[1, 0], [1, 1]]] * 2 + [[[1]]]
    assert [each["unit"].tolist() for each in learned] == [[0, 1], [2, 3], [4]]
    assert [each["staleness"].tolist() for each in learned] == [[0, 0], [1, 1], [1]]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 1, "ahead": -1}, "ahead"),
        ({"batch_size": 1, "ahead": 2, "max_staleness": 1}, "max_staleness"),
    ],
)
def test_bad_settings_are_refused(settings, name):
    with pytest.raises(DataProtoError, match=name):
        Stream(prompt_at, print, **settings)


def test_produce_must_return_a_future():
    with pytest.raises(DataProtoError, match="must return a future, not a DataProto"):
        next(Stream(prompt_at, lambda prompt: prompt, 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2}, "version is 2"),
        ({"pending": [2]}, "do not add up"),
        ({"started": None}, "Cannot load"),
        ({"settings": {"batch_size": 1}}, "could be too stale"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(producers, change, reason):
    stream = Stream(prompt_at, producing(producers), 2)
    next(stream)
    state = stream.state_dict(wait=True)
    del state["results"][3]
    with pytest.raises(DataProtoError, match=reason):
        stream.load_state_dict(state | change)
    assert units_of(next(stream)) == [2, 3]
