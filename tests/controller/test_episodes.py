"""Streams whose `produce` is a coroutine."""

import asyncio
import threading
import time

import pytest

from controller import DataProtoFuture, Stream, WorkerError, WorkerGroup, session, wait
from controller.stream import episodes
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.engine import Engine, column, kill, nap_of, pids, prompt_at, prompts


def talking(engines, noise=0):
    """Unit i has i % 3 + 1 turns, with a tool between them whose time depends on `noise`."""

    async def episode(prompt):
        [i], turns = column(prompt, "id"), []
        with session(engines, stateful=False) as one:
            for turn in range(i % 3 + 1):
                turns.append(await one.generate.submit(prompt, nap_of(noise, i, turn) / 4))
                await asyncio.sleep(nap_of(noise, turn, i) / 4)
        return DataProto.concat(turns)

    return episode


def train(engines, stream, steps):
    log = []
    for step in steps:
        batch = next(stream).get()
        log.append([column(batch, key) for key in ("unit", "version", "last", "staleness")])
        assert reduce_metrics(batch.metrics)["generated"] == len(batch)
        engines.load.submit(step + 1, 0.005)
    return log


def test_an_episode_sees_one_version_and_a_run_repeats_and_resumes_exactly(engines, tmp_path):
    expected = []
    for step in range(6):
        units = [i for i in range(4 * step, 4 * step + 4) for _ in range(i % 3 + 1)]
        versions = [max(step - 1, 0)] * len(units)
        expected.append([units, versions, versions, [min(step, 1)] * len(units)])
    with Stream(prompt_at, talking(engines), 4) as stream:
        assert train(engines, stream, range(6)) == expected
    engines.load(0)
    with Stream(prompt_at, talking(engines, noise=1), 4) as stream:
        log = train(engines, stream, range(3))
        stream.save(tmp_path)
    with Stream(prompt_at, talking(engines, noise=2), 4) as stream:
        stream.load(tmp_path)
        assert log + train(engines, stream, range(3, 6)) == expected


def test_sessions_of_nested_tasks_are_open_when_next_returns(engines):
    async def leaf(prompt):
        with session(engines) as one:
            await asyncio.sleep(0.05 * column(prompt, "id")[0])
            return await one.generate.submit(prompt)

    async def branch(prompt, depth):
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(branch(prompt, depth - 1) if depth else leaf(prompt))
        return task.result()

    async def episode(prompt):
        return DataProto.concat(await asyncio.gather(branch(prompt, 0), branch(prompt, 20)))

    with Stream(prompts(2), episode, 1) as stream:
        next(stream)
        engines.load.submit(1)
        assert column(next(stream), "version") == [0, 0]


def test_a_load_with_a_priority_reaches_episodes_under_way(engines):
    has_loaded = threading.Event()

    async def episode(prompt):
        with session(engines) as one:
            turns = [await one.generate.submit(prompt)]
            while column(prompt, "id") == [1] and not has_loaded.is_set():
                await asyncio.sleep(0.001)
            return DataProto.concat([*turns, await one.generate.submit(prompt)])

    with Stream(prompts(2), episode, 1) as stream:
        next(stream)
        engines.load.options(priority=1)(1)
        has_loaded.set()
        batch = next(stream)
    assert column(batch, "version") == [0, 1] and column(batch, "staleness") == [1, 1]


def test_every_calls_metrics_ride_with_the_unit_once(engines, two):
    def score(worker, data):
        data.metrics.add("scored", 1, reduce="sum")
        return data

    async def episode(prompt):
        await engines.generate.submit(prompt)  # not returned
        engines.generate.submit(prompt, 0.02)  # not even awaited
        with pytest.raises(WorkerError):
            await engines.run.submit(lambda worker: 1 / 0)
        assert await engines.run.submit(lambda worker: {"not": "a metric"}) == {"not": "a metric"}
        return two.rows.submit(score, engines.generate.submit(prompt))

    [batch] = Stream(prompts(3), episode, 3)
    reduced = reduce_metrics(batch.get_metrics())
    assert (reduced["generated"], reduced["scored"], len(batch.get())) == (9, 3, 3)


def test_an_episode_may_pass_on_a_future_that_is_newer_than_it(engines):
    newer = []

    async def episode(prompt):
        while column(prompt, "id") == [1] and not newer:
            await asyncio.sleep(0.001)
        return engines.in_shards.submit(newer[0].select(["id"]) if newer else prompt)

    with Stream(prompts(2), episode, 1) as stream:
        next(stream)
        with session(engines):
            newer.append(engines.in_shards.submit(prompt_at(7)))
            time.sleep(0.05)
        assert column(next(stream), "id") == [7]


@pytest.mark.parametrize(
    "block",
    [
        lambda group: group.generate(prompt_at(0)),
        lambda group: group.generate.submit(prompt_at(0)).get(),
        lambda group: DataProtoFuture.concat([prompt_at(0)]).get_metrics(),
        lambda group: wait([group.generate.submit(prompt_at(0), 0.05)]),
    ],
)
def test_blocking_in_an_episode_says_to_await(engines, block):
    async def episode(prompt):
        return block(engines)

    with Stream(prompts(1), episode, 1) as stream, pytest.raises(DataProtoError, match="await"):
        next(stream)


def test_awaiting_a_load_behind_the_own_session_raises(engines):
    async def episode(prompt):
        with session(engines):
            await engines.load.submit(1)

    with Stream(prompts(1), episode, 1) as stream, pytest.raises(DataProtoError, match="for ever"):
        next(stream)


def test_an_episode_must_return_a_batch():
    async def episode(prompt):
        return [prompt]

    with pytest.raises(DataProtoError, match="In unit 0: An episode must return a batch"):
        next(Stream(prompts(1), episode, 1))


def test_a_failed_episode_takes_its_tasks_and_its_measurements_with_it(engines):
    tries, ended = [], []

    async def turn(prompt, fails):
        with session(engines) as one:
            try:
                out = await one.generate.submit(prompt)
                await asyncio.sleep(0 if fails or len(tries) > 1 else 60)
                assert not fails
                return out
            finally:
                ended.append(len(tries))

    async def episode(prompt):
        tries.append(None)
        return DataProto.concat(
            await asyncio.gather(turn(prompt, False), turn(prompt, len(tries) < 2))
        )

    [batch] = Stream(prompts(1), episode, 1, retries=1)
    reduced = reduce_metrics(batch.get_metrics())
    assert ended == [1, 1, 2, 2] and (reduced["generated"], reduced["stream/retries"]) == (2, 1)


def test_close_cancels_running_pieces_and_lets_finally_blocks_make_calls(on_ray, engines):
    async def hold(worker):
        worker.notes.append("began")
        try:
            await asyncio.sleep(60)
        finally:
            worker.notes.append("aborted")

    async def episode(prompt):
        with session(engines, stateful=False) as one:
            try:
                return await one.run.submit(hold) if column(prompt, "id") != [0] else prompt
            finally:
                await one.run.submit(lambda worker: worker.notes.append("released"))

    def notes():
        urgent = engines.everywhere.options(priority=1)
        return sorted(note for each in urgent(lambda worker: worker.notes) for note in each)

    with Stream(prompts(3), episode, 1, ahead=2) as stream:
        next(stream)
        while notes().count("began") < 2:
            pass
    engines.load(0)  # It waits for the pieces, whose cancellation may take a moment.
    assert notes() == ["aborted"] * 2 + ["began"] * 2 + ["released"] * 3


def test_an_episode_that_ignores_its_cancellation_holds_up_nothing(engines, monkeypatch, caplog):
    monkeypatch.setattr(episodes, "CLEANUP_SECONDS", 0.1)
    is_released = threading.Event()

    async def episode(prompt):
        with session(engines):
            try:
                await asyncio.sleep(60 * column(prompt, "id")[0])
            finally:
                while column(prompt, "id") == [1] and not is_released.is_set():
                    await asyncio.sleep(0.01)
        return prompt

    with Stream(prompts(2), episode, 1) as stream:
        next(stream)
    assert engines.load.submit(1).get(timeout=30) and "units 1 have not ended" in caplog.text
    is_released.set()


def test_episodes_go_on_while_the_driver_is_busy_but_local_workers_only_while_it_waits(
    engines, backend
):
    turns = []

    async def episode(prompt):
        while column(prompt, "id") == [1] and len(turns) < 20:
            await asyncio.sleep(0.002)
            turns.append(await engines.generate.submit(prompt))
        return prompt

    with Stream(prompts(2), episode, 1) as stream:
        next(stream)
        time.sleep(0.05)
        before = len(turns)
        time.sleep(0.1)
        while backend == "ray" and len(turns) < 20:
            time.sleep(0.01)
        assert len(turns) == (20 if backend == "ray" else before)
        assert column(next(stream), "unit") == [1] and len(turns) == 20


def test_killing_a_sandbox_costs_only_its_own_episodes_a_retry(on_ray, engines):
    victim, starts, waiting = pids(engines)[2], [], []

    async def episode(prompt):
        with session(engines) as sandbox:
            starts.append((column(prompt, "id")[0], sandbox.rank))
            await sandbox.run.submit(lambda worker: None)
            waiting.append(None)
            if len(waiting) == 8:
                kill(victim)
            while len(waiting) < 8:
                await asyncio.sleep(0.001)
            return await sandbox.generate.submit(prompt)

    [batch] = Stream(prompts(8), episode, 8, retries=1)
    assert column(batch, "unit") == list(range(8))
    assert [unit for unit, _ in starts[8:]] == [unit for unit, rank in starts[:8] if rank == 2]
    assert reduce_metrics(batch.get_metrics())["stream/retries"] == 2


@pytest.mark.parametrize("wrapping", ["a task group", "raise from"])
def test_a_failed_load_is_not_skipped_however_an_episode_wraps_it(engines, wrapping):
    async def turn(prompt):
        try:
            return await engines.generate.submit(prompt)
        except WorkerError as error:
            raise ValueError("no turn") from error

    async def in_a_group(prompt):
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(turn(prompt))
        return task.result()

    load = engines.load.submit(1, failing=range(4))  # noqa: F841 (Its future is held, but not read.)
    episode = turn if wrapping == "raise from" else in_a_group
    with Stream(prompts(6), episode, 2, on_error="skip") as stream:
        with pytest.raises(WorkerError, match="cannot load 1"):
            next(stream)
        engines.load.submit(2)
        assert [column(batch, "unit") for batch in stream] == [[0, 1], [2, 3], [4, 5]]


def test_a_sandbox_whose_steps_fail_is_avoided_though_its_other_calls_succeed(caplog):
    caplog.set_level("ERROR", "controller")

    async def episode(prompt):
        with session(group) as one:
            try:
                return await one.generate.submit(prompt)
            finally:
                await one.run.submit(lambda worker: None)

    with WorkerGroup(Engine, 4, backend="local") as group:
        group.workers[0].is_dead = True
        stream = Stream(prompts(200), episode, 4, retries=3, on_error="skip")
        reduced = reduce_metrics(DataProtoFuture.concat(stream).get_metrics())
    assert reduced["generated"] == 200 and reduced["stream/retries"] <= 15


@pytest.mark.timeout(60)
def test_blocking_calls_in_threads_cannot_fill_a_pool(engines):
    async def episode(prompt):
        with session(engines) as one:
            await asyncio.sleep(0.05 * (column(prompt, "id")[0] < 80))
            return await asyncio.to_thread(one.generate, prompt)

    with Stream(prompts(120), episode, 40) as stream:
        for step, batch in enumerate(stream):
            assert column(batch, "version") == [max(step - 1, 0)] * 40
            engines.load.submit(step + 1)


def test_a_task_that_outlives_its_episode_has_lost_its_place(engines):
    go, tasks, made = threading.Event(), [], []

    async def later(prompt):
        await asyncio.to_thread(go.wait)
        made.append(engines.generate.submit(prompt))

    async def episode(prompt):
        tasks.append(asyncio.create_task(later(prompt)))
        return prompt

    next(Stream(prompts(1), episode, 1))
    with session(engines):
        engines.load.submit(1)
        go.set()
        while not made:
            time.sleep(0.001)
    assert column(made[0], "version") == [1]


def test_a_batch_is_stored_as_its_episode_returns_it():
    shared = prompt_at(0)

    async def episode(i):
        shared.batch["id"][0] = i
        return shared

    assert column(next(Stream(lambda i: i, episode, 4, ahead=0)), "id") == [0, 1, 2, 3]
