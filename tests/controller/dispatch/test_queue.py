"""`Dispatch.queue`: the laws for any piece size, timing and failures, and then each option."""

import contextlib
import tempfile
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from controller import Dispatch, Execute, ResultError, Worker, WorkerError, WorkerGroup, register
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.batches import assert_rows, make
from tests.controller.probe import echo, measure, wait_for
from tests.controller.scheduling.held import Held
from tests.controller.scheduling.tries import count_a_try


def ids_of(data):
    return data.batch["id"].tolist()


def flaky(worker, data, folder, failures, copies, naps):
    """A piece fails as often as its worst row says, and has measured itself by then."""
    ids = ids_of(data)
    measure(worker, data, "id")
    time.sleep(sum(naps[i] for i in ids))
    if count_a_try(folder, f"{ids[0]}") <= max(failures[i] for i in ids):
        raise KeyError("flaky")
    return data[[n for n, i in enumerate(ids) for _ in range(copies[i])]]


def expected_pieces(uids, rows):
    """Whole groups in first-seen order, as many as fit."""
    pieces = []
    for uid in dict.fromkeys(uids):
        group = [n for n, each in enumerate(uids) if each == uid]
        if pieces and len(pieces[-1]) + len(group) <= rows:
            pieces[-1] = sorted(pieces[-1] + group)
        else:
            pieces.append(group)
    return pieces


def per_row(values):
    return st.lists(values, min_size=12, max_size=12)


@settings(max_examples=40)
@given(
    length=st.integers(1, 12),
    rows=st.integers(1, 5),
    retries=st.integers(0, 2),
    failures=per_row(st.sampled_from([0, 0, 0, 1, 2, 3])),
    copies=per_row(st.integers(0, 2)),
    costs=per_row(st.integers(0, 9)),
    uids=st.none() | per_row(st.sampled_from("abcde")),
    balance=st.booleans(),
    from_a_future=st.booleans(),
    seed=st.integers(0, 99),
)
def test_no_piece_size_timing_or_failure_changes_the_answer(
    four,
    backend,
    length,
    rows,
    retries,
    failures,
    copies,
    costs,
    uids,
    balance,
    from_a_future,
    seed,
):
    data = make(range(length), metrics={"before": 1.0})
    data.batch["cost"] = torch.tensor(costs[:length])
    if uids:
        data.non_tensor_batch["uid"], copies = np.array(uids[:length]), [1] * 12
    naps = np.random.default_rng(seed).choice([0, 0.004 * (backend == "ray")], 12).tolist()

    def fallback(piece, error):
        assert error.rows == ids_of(piece) and isinstance(error.__cause__, KeyError)
        ids = ids_of(measure(None, piece, "id"))
        return piece[[n for n, i in enumerate(ids) for _ in range(copies[i])]]

    method = four.queued.options(
        rows=rows,
        retries=retries,
        fallback=fallback,
        together=uids and "uid",
        balance="cost" if balance else None,
    )
    given = four.rows.submit(echo, data) if from_a_future else data
    timing = Held(four, seed) if backend == "local" else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, timing:
        out = method(flaky, given, folder, failures, copies, naps)

    assert_rows(out, [i for i in range(length) for _ in range(copies[i])])
    pieces = expected_pieces(uids[:length] if uids else range(length), rows)
    worst = [max(failures[i] for i in piece) for piece in pieces]
    counts = {
        "queue/retries": sum(min(each, retries) for each in worst),
        "queue/fallbacks": sum(each > retries for each in worst),
    }
    ids, reduced = np.arange(length), reduce_metrics(out.metrics)
    assert out.metrics["before"] == [1.0]
    assert (reduced["id/sum"], reduced["id/max"]) == (ids.sum(), ids.max())
    assert reduced["id/mean"] == pytest.approx(ids.mean())
    assert {key: reduced[key] for key in reduced if key.startswith("queue/")} == {
        key: count for key, count in counts.items() if count
    }


def with_rank(worker, data):
    data.batch["rank"] = torch.full([len(data)], worker.rank)
    return data


def test_one_row_submits_are_spread_over_the_ranks(four):
    futures = [four.queued.submit(with_rank, make([i])) for i in range(20)]
    assert {int(future.get().batch["rank"]) for future in futures} == {0, 1, 2, 3}


def test_a_quick_call_does_not_wait_behind_a_slow_one(on_ray, two, tmp_path):
    slow = two.queued.submit(lambda w, data: wait_for(tmp_path / "go") or data, make([0]))
    assert_rows(two.queued.submit(echo, make(range(5))).get(timeout=30), range(5))
    assert not slow.done()
    (tmp_path / "go").touch()
    assert_rows(slow.get(), [0])


def test_a_call_whose_input_is_ready_overtakes_but_not_past_another_kind(
    on_ray, two, four, tmp_path
):
    late = four.rows.submit(lambda w, data: wait_for(tmp_path / "go") or data, make([0]))
    first = two.queued.submit(echo, late)
    assert_rows(two.queued.submit(echo, make([1])).get(timeout=30), [1])
    between, last = two.all_to_all.submit(None), two.queued.submit(echo, make([2]))
    with pytest.raises(TimeoutError, match="waits for an earlier call of Probe.all_to_all"):
        last.get(timeout=0.2)
    assert not first.done() and not between.done()
    (tmp_path / "go").touch()
    assert_rows(last.get(), [2])


def test_a_piece_sees_exactly_the_calls_made_before_it(four, backend):
    def stamp(worker, data):
        time.sleep(0.002 * (worker.rank == 0))
        return DataProto.from_dict({"version": torch.full([len(data)], worker.version)})

    with Held(four) if backend == "local" else contextlib.nullcontext():
        futures = []
        for version in range(10):
            four.everywhere.submit(setattr, "version", version)
            futures.append(four.queued.submit(stamp, make(range(7))))
        seen = [future.get().batch["version"].tolist() for future in futures]
    assert seen == [[version] * 7 for version in range(10)]


@pytest.mark.parametrize("method", ["queued", "rows", "rows_padded_balanced", "mesh"])
def test_together_keeps_each_groups_advantages(four, method):
    def centred(worker, data):
        scores, uids = data.batch["score"], data.batch["uid"]
        same = (uids[:, None] == uids) & data.row_mask
        return DataProto.from_dict({"advantage": scores - (same * scores).sum(1) / same.sum(1)})

    scores = torch.tensor([1.0, 10, 3, 7, 20, 5, 0, 2])
    columns = {"uid": torch.tensor([0, 1, 0, 2, 1, 0, 3, 3]), "score": scores, "cost": scores}
    out = getattr(four, method).options(together="uid")(centred, DataProto.from_dict(columns))
    assert out.batch["advantage"].tolist() == [-2, -5, 0, 0, 5, 2, -1, 1]


def test_with_together_a_piece_returns_its_rows_or_only_metrics(two):
    method = two.queued.options(together="nested_id")
    data = DataProto.from_dict({"nested_id": torch.tensor([0, 1, 0])})
    out = method(lambda worker, piece: DataProto(metrics={"rows": len(piece)}), data)
    assert sorted(out.metrics["rows"]) == [1, 2]
    with pytest.raises(ResultError, match="got 2 rows on rank . and returned 1"):
        method(lambda worker, piece: piece[:1], data)


def test_balance_starts_the_costliest_pieces_first(probes):
    def count(worker, data):
        worker.started = getattr(worker, "started", 0) + 1
        return DataProto.from_dict({"place": torch.tensor([worker.started])})

    data = DataProto.from_dict({"cost": torch.tensor([2, 9, 1, 5])})
    places = probes("local", 1).queued.options(balance="cost")(count, data).batch["place"]
    assert (places - places.min()).tolist() == [2, 0, 3, 1]


@pytest.mark.parametrize("method", ["queued", "rows"])
def test_pad_values_joins_results_of_different_widths(two, method):
    def widen(worker, data):
        return DataProto.from_dict({"tokens": torch.ones(1, ids_of(data)[0], dtype=torch.int64)})

    out = getattr(two, method).options(pad_values={"tokens": -1})(widen, make([1, 3]))
    assert out.batch["tokens"].tolist() == [[1, -1, -1], [1, 1, 1]]
    with pytest.raises(DataProtoError, match="Register the method with pad_values"):
        getattr(two, method)(widen, make([1, 3]))


def test_a_piece_goes_to_every_rank_of_one_replica(four, tmp_path):
    def note(worker, data):
        [i] = ids_of(data)
        if count_a_try(tmp_path, f"{i} on {worker.rank % 2}") == 1 and (i, worker.rank % 2) == (
            3,
            0,
        ):
            raise KeyError("not the collector")
        (tmp_path / f"done {i} {worker.rank}").touch()
        return measure(worker, with_rank(worker, data), "id")

    out = four.queued.options(mesh="pairs", retries=1)(note, make(range(8)))
    assert_rows(out, range(8))
    assert set(out.batch["rank"].tolist()) == {1, 3}
    for i, rank in enumerate(out.batch["rank"].tolist()):
        assert (tmp_path / f"done {i} {rank - 1}").exists()
    reduced = reduce_metrics(out.metrics)
    assert (reduced["id/sum"], reduced["queue/retries"]) == (28, 1)


def fail_on_five(worker, data):
    if 5 in ids_of(data):
        raise KeyError("five")
    return data


def test_a_piece_with_no_tries_left_names_its_rows_and_fails_alone(four):
    failing = four.queued.options(rows=2, retries=1).submit(fail_on_five, make(range(9)))
    healthy = four.queued.submit(echo, make(range(9)))
    for _ in range(2):
        with pytest.raises(WorkerError, match=r"^On rows \[4, 5\]: queued failed on") as caught:
            failing.get()
        assert caught.value.rows == [4, 5] and isinstance(caught.value.__cause__, KeyError)
    assert_rows(healthy.get(), range(9))


@pytest.mark.parametrize(
    ("fallback", "error", "message"),
    [
        (lambda piece, error: 1 / 0, ZeroDivisionError, "division"),
        (lambda piece, error: 0.0, DataProtoError, "fallback of queued returned a float"),
    ],
)
def test_a_bad_fallback_fails_its_call(two, fallback, error, message):
    with pytest.raises(error, match=message):
        two.queued.options(fallback=fallback)(fail_on_five, make([4, 5]))


def test_a_fallback_runs_on_the_driver_and_may_call_its_group(two):
    threads = []

    def ask_again(piece, error):
        threads.append(threading.current_thread().name)
        return two.rows(echo, piece)

    rescued = two.queued.options(fallback=ask_again).submit(fail_on_five, make(range(8)))
    assert_rows(two.rows.submit(echo, rescued).get(timeout=30), range(8))
    assert threads == ["dataproto-pool"]


def test_a_fallback_gets_a_batch_where_the_method_gets_a_future(two):
    method = two.queued.options(materialize_futures=False, fallback=lambda piece, error: piece)
    given = two.rows.submit(echo, make([4, 5]))
    assert_rows(method(lambda worker, future: fail_on_five(worker, future.get()), given), [4, 5])


def test_an_empty_batch_gives_an_empty_result(two):
    assert_rows(two.queued(echo, make([])), [])


def test_a_call_with_no_batch_is_one_piece_and_returns_its_result_as_it_is(two):
    assert two.queued(echo, [1, 2]) == [1, 2]
    assert two.queued(echo, two.on_zero.submit(echo, {"a": None})) == {"a": None}
    rescued = two.queued.options(fallback=lambda piece, error: (piece, error.method))
    assert rescued(lambda worker: 1 / 0) == (None, "queued")


def test_options_leave_the_method_as_it_was(two):
    def size(worker, data):
        return DataProto(None, {"size": [len(data)]})

    threes = two.queued.options(rows=3, timeout=1e18)
    assert threes.options(retries=1)(size, make(range(4))).non_tensor_batch["size"].tolist() == [
        3,
        1,
    ]
    assert two.queued(size, make(range(2))).non_tensor_batch["size"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("own", "others", "reason"),
    [
        ({"rows": 0}, {}, "rows"),
        ({"rows": 1.5}, {}, "rows"),
        ({"retries": -1}, {}, "retries"),
        ({"timeout": 0}, {}, "more than 0 seconds"),
        ({"timeout": float("nan")}, {}, "more than 0 seconds"),
        ({"timeout": True}, {}, "more than 0 seconds"),
        ({"fallback": 0.0}, {}, "must be a function"),
        ({"fallback": lambda piece: piece}, {}, "must be a function of .piece, error."),
        ({"mesh": 3}, {}, "mesh must be the name"),
        ({"slots": 2}, {}, "async def"),
        ({}, {"pad": True}, "pad has no meaning"),
        ({}, {"replay": True}, "no worker a fixed share"),
        ({}, {"execute_mode": Execute.RANK_ZERO}, "chooses the rank itself"),
    ],
)
def test_what_has_no_meaning_is_refused_when_declared(probes, own, others, reason):
    with pytest.raises(DataProtoError, match=reason):
        register(Dispatch.queue(**own), **others)(lambda self, data: data)
    with pytest.raises(DataProtoError, match=reason):
        probes("local", 2).queued.options(**own, **others)


def test_an_async_fallback_is_refused():
    async def fallback(piece, error):
        return piece

    with pytest.raises(DataProtoError, match="not be async"):
        Dispatch.queue(fallback=fallback)


@pytest.mark.parametrize(("method", "option"), [("queued", "retrys"), ("rows", "retries")])
def test_an_unknown_option_is_refused(probes, method, option):
    with pytest.raises(DataProtoError, match=f"no option '{option}'"):
        getattr(probes("local", 2), method).options(**{option: 1})


def test_a_worker_has_no_more_pieces_than_slots():
    class Overlapping(Worker):
        @register(Dispatch.queue(slots=3))
        async def run(self, data):
            return data

    with WorkerGroup(Overlapping, 2, backend="local") as group, Held(group) as held:
        future = group.run.submit(make(range(9)))
        assert held.ranks == [0, 1, 0, 1, 0, 1]
        held.finish(3)
        assert held.ranks == [0, 1, 0, 0, 1, 1]
        assert_rows(future.get(), range(9))
