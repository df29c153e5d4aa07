"""`as_completed`, `wait`, callbacks, `cancel` and `await`."""

import asyncio
import queue
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest

from controller import DataProtoFuture, WorkerError, wait
from dataproto import DataProtoError
from tests.batches import assert_rows, make
from tests.controller.probe import echo, fail_on, wait_for
from tests.controller.scheduling.held import Held


@pytest.fixture
def local(probes):
    return probes("local", 2)


@pytest.fixture
def held(local):
    with Held(local) as held:
        yield held


def gated(worker, data, folder):
    for i in data.batch["id"].tolist():
        wait_for(folder / str(i))
    return data


@pytest.mark.parametrize("method", ["queued", "rows", "rows_padded_balanced", "mesh_balanced"])
def test_as_completed_gives_each_row_once_with_its_position(four, method):
    data = make(range(10, 17))
    data.batch["cost"] = data.batch["id"] % 3
    parts = list(getattr(four, method).submit(echo, data).as_completed())
    for rows, part in parts:
        assert rows.dtype == np.int64 and part.done()
        assert_rows(part.get(), rows + 10)
    assert sorted(np.concatenate([rows for rows, _ in parts])) == list(range(7))


def test_as_completed_yields_in_the_order_of_finishing(on_ray, four, tmp_path):
    parts = four.queued.submit(gated, make(range(4)), tmp_path).as_completed()
    for i in (2, 0, 3, 1):
        threading.Timer(0.02, (tmp_path / str(i)).touch).start()
        assert next(parts)[0].tolist() == [i]
    assert list(parts) == []


def test_as_completed_yields_what_finished_before_it_raises(local, held):
    future = local.rows.submit(fail_on, make(range(4)), 1)
    held.finish(0)
    parts = future.as_completed()
    assert next(parts)[0].tolist() == [0, 1]
    held.finish()
    with pytest.raises(WorkerError, match="rank 1"):
        next(parts)


def test_a_derived_future_is_one_part(two):
    [(rows, part)] = two.queued.submit(echo, make(range(4)))[1:3].as_completed()
    assert rows.tolist() == [0, 1]
    assert_rows(part.get(), [1, 2])


def test_wait_returns_once_enough_are_done(on_ray, four, tmp_path):
    a, b, c = futures = [four.queued.submit(gated, make([i]), tmp_path) for i in range(3)]
    assert wait(futures, timeout=0.05) == wait(futures, count=0) == ([], futures)
    (tmp_path / "1").touch()
    assert wait(futures) == ([b], [a, c])
    (tmp_path / "2").touch()
    assert wait(futures, count=2, timeout=float("inf")) == ([b, c], [a])
    (tmp_path / "0").touch()
    assert wait(futures, count=3) == (futures, [])


def test_a_failed_future_is_done(two):
    failed = two.rows.submit(fail_on, make(range(2)), 0)
    assert wait([failed]) == ([failed], [])
    with pytest.raises(WorkerError):
        failed.get()


def test_wait_refuses_what_could_never_return(local):
    with pytest.raises(DataProtoError, match="2 of 1"):
        wait([local.all_to_all.submit(None)], count=2)
    with pytest.raises(DataProtoError, match="takes futures"):
        wait([make([0])])
    assert wait([]) == ([], [])


def test_callbacks_run_once_in_order_and_off_the_schedulers_thread(local, held, caplog):
    seen = queue.SimpleQueue()
    future = local.queued.submit(echo, make([0]))
    derived = future.repeat(2)
    future.add_done_callback(lambda f: 1 / 0)
    future.add_done_callback(lambda f: seen.put((f, threading.current_thread().name)))
    derived.add_done_callback(lambda f: seen.put(len(f.get())))
    assert seen.empty()
    held.finish()
    assert [seen.get(timeout=30) for _ in range(2)] == [(future, "dataproto-pool"), 2]
    assert "ZeroDivisionError" in caplog.text
    future.add_done_callback(seen.put)
    assert seen.get_nowait() is future and seen.empty()


def test_a_callback_may_call_the_group(two):
    seen = queue.SimpleQueue()
    future = two.queued.submit(echo, make(range(3)))
    future.add_done_callback(lambda f: seen.put(two.rows(echo, f)))
    assert_rows(seen.get(timeout=30), range(3))


def test_cancel_drops_a_queues_remaining_pieces(on_ray, two, tmp_path):
    def note(worker, data):
        (tmp_path / f"ran {int(data.batch['id'])}").touch()
        wait_for(tmp_path / "go")
        return data

    future, heard = two.queued.submit(note, make(range(9))), threading.Event()
    future.add_done_callback(lambda f: heard.set())
    assert future.cancel() and future.done() and not future.cancel()
    with pytest.raises(CancelledError):
        future.get()
    (tmp_path / "go").touch()
    assert two.all_to_all(1) == [1, 1] and heard.wait(30)
    assert sorted(path.name for path in tmp_path.glob("ran *")) == ["ran 0", "ran 1"]


def test_a_call_that_has_been_sent_is_not_cancelled(local, held):
    future = local.rows.submit(echo, make(range(2)))
    held.finish()
    assert not future.cancel()
    assert_rows(future.get(), range(2))
    assert not future.cancel()


def test_a_cancelled_call_frees_those_behind_it_and_fails_those_it_feeds(local, held):
    first = local.queued.submit(echo, make(range(2)))
    second = local.rows.submit(echo, first)
    fed, behind = local.rows.submit(echo, second), local.all_to_all.submit(1)
    assert second.cancel()
    with pytest.raises(CancelledError):
        fed.get()
    assert behind.get() == [1, 1]
    assert_rows(first.get(), range(2))


def test_a_derived_future_cancels_its_calls_but_for_those_another_needs(local, held):
    local.queued.submit(echo, make(range(2)))  # It fills both workers.
    shared, own = (local.queued.submit(echo, make([i])) for i in range(2))
    scored, other = local.queued.submit(echo, own), local.queued.submit(echo, shared)
    derived = DataProtoFuture.concat([shared, own.union(scored)])
    assert derived.cancel()
    for future in derived, own, scored:
        assert future.done()
        with pytest.raises(CancelledError):
            future.get()
    assert_rows(other.get(), [0])


def test_await_leaves_the_loop_free_and_does_not_poll(on_ray, two, tmp_path):
    async def main():
        future = two.queued.submit(gated, make([0]), tmp_path)
        waiting = asyncio.ensure_future(future)
        await asyncio.sleep(0.05)
        before = time.thread_time()
        await asyncio.sleep(0.3)
        assert time.thread_time() - before < 0.01 and not waiting.done()
        (tmp_path / "0").touch()
        return await waiting

    assert_rows(asyncio.run(main()), [0])
