"""Order and faults, when the worker is an engine."""

import asyncio
import gc
import inspect
import random
import threading
import time
from concurrent.futures import CancelledError

import pytest
import torch

from controller import Dispatch, Method, Stream, WorkerDiedError, WorkerError, WorkerGroup, register
from controller.control.thread import CONTROL
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.engine import Engine, column, kill, nap_of, pids, prompt_at, prompts, rows
from tests.controller.probe import echo


def true_staleness(batch, step):
    return [step - version for version in column(batch, "version")]


def test_a_streams_staleness_is_true_with_a_slow_async_load(engines, backend):
    seconds = 0.1 * (backend == "ray")
    with Stream(prompt_at, engines.generate.submit, 4, ahead=1) as stream:
        for step in range(8):
            batch = next(stream).get()
            assert true_staleness(batch, step) == column(batch, "staleness") == [min(step, 1)] * 4
            engines.load.submit(step + 1, seconds)


def test_of_two_loads_the_later_stays_though_the_first_is_slower(engines):
    engines.load.submit(1, 0.1)
    engines.load.submit(2)
    assert column(engines.in_shards(rows(4)), "version") == [2] * 4


def test_a_failed_load_takes_down_later_calls_until_one_succeeds(engines):
    before = engines.generate.submit(rows(2))
    load = engines.load.submit(1, failing=range(4))
    later = [
        engines.generate.options(fallback=echo).submit(rows(2)),
        engines.in_shards.submit(rows(4)),
    ]
    assert column(before, "version") == [0, 0]
    for read in *(each.get for each in later), lambda: engines.generate(rows(2)):
        with pytest.raises(WorkerError, match="state that load sets.*cannot load 1") as caught:
            read()
        assert caught.value.method == "load" and isinstance(caught.value.__cause__, OSError)
    del load  # Its failure has been raised, through the calls that it took down.
    engines.load.submit(2)
    assert column(engines.generate(rows(8)), "version") == [2] * 8


def test_a_failed_argument_counts_and_cancelling_does_not(on_ray, engines, two):
    slow = two.on_zero.submit(lambda worker: time.sleep(0.2))
    assert engines.load.submit(slow).cancel()
    assert column(engines.generate(rows(1)), "version") == [0]
    load = engines.load.submit(two.on_zero.submit(lambda worker: 1 / 0))
    with pytest.raises(WorkerError, match="state that load sets.*ZeroDivisionError"):
        engines.generate(rows(1))
    assert load.done()


def test_a_stream_raises_each_failed_load_once_whatever_its_settings(engines):
    with Stream(prompt_at, engines.generate.submit, 2, retries=3, on_error="skip") as stream:
        delivered = column(next(stream), "unit")
        engines.load.submit(1, failing=range(4))
        delivered += column(next(stream), "unit")
        with pytest.raises(WorkerError, match="cannot load 1"):
            next(stream)
        engines.load.submit(2)
        for _ in range(3):
            delivered += column(batch := next(stream), "unit")
        assert column(batch, "version") == [2, 2]
    assert delivered == list(range(10))


def kill_the_engine(worker, ranks):
    worker.is_dead = worker.rank in ranks


def test_dead_engines_cost_no_row_and_are_replaced(engines, backend, caplog):
    before = pids(engines)
    engines.load(7)
    engines.everywhere(kill_the_engine, [1, 2])
    out = engines.generate.options(slots=1, fallback=lambda piece, error: 1 / 0)(rows(40), 0.01)
    assert column(out, "id") == list(range(40)) and column(out, "version") == [7] * 40
    assert reduce_metrics(out.metrics)["queue/retries"] <= 16
    assert sum("ever fewer pieces" in text for text in caplog.messages) == 2
    if backend == "ray":
        assert [a == b for a, b in zip(before, pids(engines))] == [True, False, False, True]
        assert engines.everywhere(lambda w: (w.version, w.is_dead)) == [(7, False)] * 4
        assert sum("is being replaced" in text for text in caplog.messages) == 2


def test_a_sick_worker_that_recovers_gets_its_share_again():
    with WorkerGroup(Engine, 2, backend="local") as group:
        group.everywhere(kill_the_engine, [1])
        method = group.generate.options(slots=1)
        assert reduce_metrics(method(rows(100)).metrics)["queue/retries"] <= 10
        group.everywhere(kill_the_engine, [])
        assert column(method(rows(200)), "rank")[-40:].count(1) >= 15


def flaky(worker, piece):
    if random.SystemRandom().random() < 0.2:
        raise ConnectionError
    return piece


def bad_rows(worker, piece):
    assert not 10 <= int(piece.batch["id"]) < 50
    return piece


def out_until(worker, piece, end):
    assert time.time() > end
    return piece


def test_bad_rows_a_flaky_service_or_an_outage_replace_nobody(on_ray, engines):
    before, method = pids(engines), engines.run.options(retries=2, fallback=lambda p, e: p)
    assert len(method(flaky, rows(300))) == 300
    assert reduce_metrics(method(bad_rows, rows(120)).metrics)["queue/fallbacks"] == 40
    assert len(method.options(retries=1000)(out_until, rows(100), time.time() + 0.4)) == 100
    assert pids(engines) == before


def test_a_piece_is_not_charged_for_a_worker_that_was_already_dead(on_ray, engines):
    kill(pids(engines)[1])
    method = engines.generate.options(slots=1, retries=0, fallback=lambda piece, error: 1 / 0)
    assert reduce_metrics(method(rows(8)).metrics) == {"generated": 8}


@pytest.mark.timeout(60)
def test_fallbacks_may_wait_for_other_fallbacks(two):
    fail, everyone = (lambda worker, piece: 1 / 0), threading.Barrier(8)

    def second(piece, error):
        everyone.wait(30)
        return piece

    def first(piece, error):
        return two.queued.options(fallback=second)(fail, piece)

    assert column(two.queued.options(fallback=first)(fail, rows(8)), "id") == list(range(8))


def test_a_fallback_that_raises_names_the_method_the_rows_and_the_workers_error(two):
    def fallback(piece, error):
        raise ValueError("no default")

    def fail_on_two(worker, piece):
        return {0: piece, 1: piece}[int(piece.batch["id"])]

    said = r"(?s)no default.*fallback of queued.*rows \[2\].*KeyError: 2"
    with pytest.raises(ValueError, match=said):
        two.queued.options(fallback=fallback)(fail_on_two, rows(3))

    def says_it_all(piece, error):
        raise ValueError("no default") from None

    with pytest.raises(ValueError, match="^no default$"):
        two.queued.options(fallback=says_it_all)(fail_on_two, rows(3))


@pytest.mark.timeout(60)
def test_no_finalizer_waits_for_its_own_thread(engines):
    """The collector may run on any thread, so each finalizer is run on the control thread."""
    raised = []
    other = WorkerGroup(Engine, 1, backend="local")

    async def episode(prompt):
        await asyncio.sleep(60 * int(prompt.batch["id"]))
        return prompt

    def batches(produce):
        with Stream(prompt_at, produce, 1, ahead=20) as stream:
            yield from stream

    class Tidy:
        def __del__(self):
            engines.load.submit(5).cancel()
            other.close()
            try:
                engines.load(6)
            except DataProtoError as error:
                raised.append(str(error))

    dropped = [batches(lambda p: engines.generate.submit(p, 0.01)), batches(episode), Tidy()]
    next(dropped[0]), next(dropped[1])
    CONTROL.ask(lambda: (dropped.clear(), gc.collect()))
    assert len(raised) == 1 and "A finalizer cannot" in raised[0]
    assert len(engines.generate(rows(3))) == 3
    with pytest.raises(WorkerError, match="closed"):
        other.load(1)


def test_a_dispatch_fn_that_waits_for_a_later_call_is_told_so(two, four, on_ray):
    later = []

    def dispatch(group, value):
        later[0].get()
        return ([value] * 2,), {}

    slow = four.on_zero.submit(lambda worker: time.sleep(0.2))
    custom = {"dispatch_fn": dispatch, "collect_fn": lambda group, results: results}
    stuck = two.all_to_all.options(dispatch_mode=custom).submit(slow)
    later.append(two.all_to_all.submit(1))
    with pytest.raises(DataProtoError, match="wait for ever.*In a dispatch_fn"):
        stuck.get(timeout=30)


@pytest.mark.parametrize("option", ["together", "balance", "columns"])
@pytest.mark.parametrize("method", ["queued", "rows"])
def test_rows_that_all_fell_back_to_nothing_give_a_result_with_no_rows(two, method, option):
    nothing = two.queued.options(fallback=lambda p, e: DataProto()).submit(
        lambda w, p: 1 / 0, rows(2)
    )
    value = ["id"] if option == "columns" else "id"
    out = getattr(two, method).options(**{option: value})(lambda w, data: data.batch["id"], nothing)
    assert len(out) == 0 and reduce_metrics(out.metrics) == {"queue/fallbacks": 2}


def test_cancel_with_running_aborts_async_pieces(on_ray, engines):
    async def hold(worker):
        worker.notes.append("began")
        try:
            await asyncio.sleep(60)
        finally:
            worker.notes.append("aborted")

    def notes():
        return [note for each in engines.everywhere(lambda worker: worker.notes) for note in each]

    future = engines.run.submit(hold)
    while not notes():
        pass
    assert not future.cancel() and future.cancel(running=True)
    with pytest.raises(CancelledError):
        future.get()
    while notes() != ["began", "aborted"]:
        time.sleep(0.01)


def test_a_group_cannot_be_sent_to_a_worker(two):
    for given in two, two.rows, {"nested": [two]}:
        with pytest.raises(DataProtoError, match="stay on the driver.*episode"):
            two.everywhere(echo, given)


def test_the_class_of_methods_has_a_signature(two):
    assert "group" in inspect.signature(Method).parameters
    assert str(inspect.signature(two.all_to_all)) == "(value)"


@pytest.mark.ray
def test_one_restart_mends_a_stream_whose_worker_was_killed_and_loses_no_load():
    class Fragile(Engine):
        generate = register(Dispatch.queue(slots=4))(Engine.generate)

    with WorkerGroup(Fragile, 1) as group:
        generate = group.generate
        stream, delivered, restarts = Stream(prompts(24), generate.submit, 3, ahead=2), [], 0
        while len(delivered) < 24:
            try:
                batch, step = next(stream).get(), len(delivered) // 3
                assert max(true_staleness(batch, step)) <= max(column(batch, "staleness")) <= 2
                delivered += column(batch, "unit")
                if step == 2:
                    kill(pids(group)[0])
                group.load.submit(step + 1)
            except WorkerDiedError:
                restarts += 1
                group.restart()
    assert delivered == list(range(24)) and restarts == 1


def test_chaos_delivers_every_unit_once_within_the_true_bound(on_ray, engines):
    """Slow loads, failed loads, dead engines and kills."""
    generate, delivered, failed_loads = engines.generate.options(retries=3), [], 0
    produce = lambda prompt: generate.submit(prompt, nap_of(column(prompt, "id")))  # noqa: E731
    victims, is_failing = pids(engines), False
    with Stream(prompts(240), produce, 8, ahead=1, max_staleness=2, retries=2) as stream:
        while len(delivered) < 240:
            step = len(delivered) // 8
            try:
                batch = next(stream).get()
            except WorkerError as error:
                assert error.method == "load"
                failed_loads, is_failing = failed_loads + 1, False
                engines.load.submit(step)
                continue
            truth = torch.tensor(true_staleness(batch, step))
            assert (truth <= batch.batch["staleness"]).all() and truth.max() <= 2
            delivered += column(batch, "unit")
            if step == 2:
                engines.everywhere(kill_the_engine, [3])
            if step in (5, 14):
                kill(victims[step % 2])
            is_failing |= step in (8, 13)  # and so are all loads, until one has been noticed
            engines.load.submit(step + 1, 0.05, failing=range(4) if is_failing else ())
    assert sorted(delivered) == list(range(240)) and 2 <= failed_loads <= 6
    assert [a == b for a, b in zip(victims, pids(engines))] == [False, False, True, False]
