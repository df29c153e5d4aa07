"""Which weights a call sees beside async methods, and how calls, episodes and groups end."""

import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest
import torch

from controller import (
    Dispatch,
    Stream,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
    WorkerTimeoutError,
    register,
    session,
    wait,
)
from controller.control.thread import CONTROL
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.backends.watching import eventually
from tests.controller.engine import Engine, column, kill, pids, prompt_at, prompts, rows
from tests.controller.scheduling.held import Held


def fail(worker, *args):
    raise OSError("disk full")


def notes_of(group):
    return [note for each in group.everywhere(lambda worker: worker.notes) for note in each]


@pytest.fixture
def local():
    with WorkerGroup(Engine, 2, backend="local") as group:
        yield group


# Order


def test_a_load_waits_for_the_pieces_that_are_running(engines):
    running = engines.generate.submit(rows(8), 0.1)
    engines.load(1)
    assert column(running, "version") == column(running, "last") == [0] * 8


def test_a_load_with_a_priority_and_any_other_call_start_beside_them(on_ray, engines):
    running = engines.generate.submit(rows(4), 0.5)
    assert engines.everywhere(lambda worker: worker.version) == [0] * 4
    engines.load.options(priority=1)(1)
    assert (column(running, "version"), column(running, "last")) == ([0] * 4, [1] * 4)


def test_an_async_call_ends_before_any_later_work_starts(engines):
    async def update(worker):
        await asyncio.sleep(0.05)
        worker.version = 5

    engines.everywhere.submit(update)
    piece = engines.generate.submit(rows(4))
    assert engines.everywhere(lambda worker: worker.version) == [5] * 4
    assert column(piece, "version") == [5] * 4


def test_a_call_with_overlap_serves_beside_later_work(engines):
    async def serve(worker):
        worker.stop = asyncio.Event()
        await worker.stop.wait()
        return "stopped"

    async def stop(worker):
        worker.stop.set()

    serving = engines.everywhere.options(overlap=True).submit(serve)
    engines.load(1)
    assert column(engines.generate(rows(4)), "version") == [1] * 4 and not serving.done()
    engines.everywhere(stop)
    assert serving.get() == ["stopped"] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"overlap": True, "replay": True},
        {"dispatch_mode": Dispatch.queue(), "overlap": True},
        {"replay": "yes"},
    ],
)
def test_options_with_no_meaning_are_refused(local, options):
    with pytest.raises(DataProtoError, match="overlap|replay must be"):
        local.everywhere.options(**{"replay": False} | options)


# Failures that nobody reads


def test_an_unread_failure_is_raised_once_by_the_next_call_and_that_does_not_run(engines):
    wait([future := engines.everywhere.submit(fail)])
    assert notes_of(engines) == []  # Its future can still be read.
    del future
    with pytest.raises(WorkerError, match="disk full") as caught:
        engines.everywhere(lambda worker: worker.notes.append("ran"))
    assert "nobody has read" in caught.value.__notes__[0]
    assert notes_of(engines) == []


def test_a_failure_that_has_passed_on_or_was_cancelled_does_not_count(local):
    with pytest.raises(WorkerError, match="disk full"):
        local.run(print, local.run.submit(fail), local.run.submit(fail))
    stream = Stream(prompts(4), lambda prompt: local.run.submit(fail), 2)
    with stream, pytest.raises(WorkerError):
        next(stream)
    with Held(local):
        local.load.submit(0)
        assert local.everywhere.submit(fail).cancel()
    assert notes_of(local) == []


def test_an_episode_or_a_callback_is_not_given_an_unread_failure(local):
    async def episode(prompt):
        return await local.generate.submit(prompt)

    found, done = [], local.run.submit(lambda worker: 1)
    local.everywhere.submit(fail)
    done.add_done_callback(lambda _: found.append(local.run(lambda worker: 2)))
    assert len(list(Stream(prompts(2), episode, 1))) == 2 and found == [2]
    with pytest.raises(WorkerError):
        notes_of(local)


def test_close_raises_an_unread_failure_once_though_its_future_is_held(local):
    held = local.everywhere.submit(fail)
    with pytest.raises(WorkerError, match="disk full"):
        local.close()
    local.close()
    assert held.done()


# The state of new workers


class Careless(Worker):
    def __init__(self):
        self.state = {}

    @register(Dispatch.ONE_TO_ALL)
    def set(self, value):
        self.state["value"] = value

    @register(Dispatch.ONE_TO_ALL)
    def load(self, tensors):
        self.state |= dict(tensors)
        return len(self.state)

    @register(Dispatch.queue())
    def read(self):
        return {name: float(value) for name, value in self.state.items()}


@pytest.mark.parametrize(
    "replaces", [lambda g: g.read.options(retries=1)(), lambda g: session(g).__enter__()]
)
@pytest.mark.parametrize("sets", [lambda g: g.set(1), lambda g: g.load({"w": torch.ones(1)})])
def test_state_that_is_not_declared_raises_once_workers_can_be_replaced(replaces, sets):
    with WorkerGroup(Careless, 1, backend="local") as group:
        sets(group)
        assert len(group.read()) == 1
        with pytest.raises(DataProtoError, match="probably sets.*replay=True.*replay=False.*never"):
            replaces(group)
    with WorkerGroup(Careless, 1, backend="local") as group:
        group.read.options(retries=1)()
        with pytest.raises(DataProtoError):
            sets(group)


@pytest.mark.parametrize("form", [dict, lambda tensors: list(tensors.items())])
def test_buckets_and_an_adapter_are_all_repeated_and_only_their_newest(form):
    class Counting(Careless):
        @register(Dispatch.ONE_TO_ALL, replay=True)
        def load(self, tensors):
            self.state |= dict(tensors) | {"loads": self.state.get("loads", 0) + 1}

    with WorkerGroup(Counting, 1, backend="local") as group:
        for step in range(5):
            for names in ["a", "b"], ["c"]:
                group.load(form(dict.fromkeys(names, torch.tensor(step))))
        for step in 5, 6:
            group.load(form({"a.lora": torch.tensor(step)}))
        group.restart()
        assert group.read() == {"a": 4, "b": 4, "c": 4, "a.lora": 6, "loads": 3}


def test_after_a_restart_state_that_cannot_be_repeated_has_to_be_set_again():
    with WorkerGroup(Careless, 1, backend="local") as group:
        group.set.options(replay="never")(3)
        group.restart()
        with pytest.raises(WorkerError, match="lack the state that set sets"):
            group.read()
        group.set.options(replay="never")(4)
        assert group.read() == {"value": 4}


class Fragile(Engine):
    def __init__(self, folder):
        super().__init__()
        time.sleep(0.3 * (folder / "slow").exists())


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    with WorkerGroup(Fragile, 1, args=[folder := tmp_path_factory.mktemp("fragile")]) as group:
        yield group, folder


@pytest.mark.ray
def test_a_worker_whose_optimizer_has_stepped_is_not_replaced_and_a_restart_loses_no_turn(fragile):
    def step(worker):
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()

    async def episode(prompt):
        await asyncio.to_thread(is_restarting.wait)
        await asyncio.sleep(0.2)
        return await group.generate.submit(prompt)

    (group, folder), is_restarting = fragile, threading.Event()
    group.load(7)
    group.everywhere(step)
    kill(pids(group)[0])
    with pytest.raises(WorkerDiedError, match="restart"):
        group.generate(rows(1))
    (folder / "slow").touch()
    with Stream(prompts(1), episode, 1) as stream:
        stream._top_up()
        is_restarting.set()
        group.restart()
        assert column(next(stream), "version") == [7]


@pytest.mark.ray
def test_a_load_that_had_begun_when_the_group_broke_has_to_be_made_again(fragile):
    group, _ = fragile
    group.load(1)
    begun = group.load.submit(2, 60)
    time.sleep(0.3)
    group.restart()
    with pytest.raises(WorkerError):
        begun.get()
    with pytest.raises(WorkerError, match="lack the state that load sets"):
        group.generate(rows(1))
    group.load(3)
    assert column(group.generate(rows(1)), "version") == [3]


@pytest.mark.ray
def test_close_finishes_the_calls_and_a_stateful_sessions_pieces_and_cancels_the_rest(fragile):
    async def save(worker, name):
        await asyncio.sleep(0.3)
        (folder / name).touch()

    group, folder = fragile
    with session(group) as one:
        released = one.run.submit(save, "released")
    group.everywhere.options(overlap=True).submit(lambda worker: asyncio.sleep(600))
    needed = group.run.submit(lambda worker: asyncio.sleep(0.3, "saved"))
    group.everywhere.submit(save, needed)
    cancelled = group.generate.submit(rows(2), 600)
    group.close()
    assert released.get() is None and (folder / "saved").exists()
    with pytest.raises(CancelledError):
        cancelled.get()


@pytest.mark.ray
def test_close_names_the_call_that_it_has_to_kill(fragile):
    group, _ = fragile
    group.restart()
    group.everywhere.submit(lambda worker: asyncio.sleep(600))
    with pytest.raises(WorkerTimeoutError, match="for everywhere, and then killed it on rank 0"):
        group.close(timeout=0.3)


# Cancelling


def test_an_await_that_runs_out_cancels_its_piece(on_ray, engines):
    async def hang(worker):
        try:
            await asyncio.sleep(600)
        finally:
            worker.notes.append("interrupted")

    async def episode(prompt):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engines.run.submit(hang), 0.2)
        return prompt

    assert column(next(Stream(prompts(1), episode, 1)), "id") == [0]
    eventually(lambda: notes_of(engines) == ["interrupted"])


@pytest.mark.parametrize("is_awaited", [False, True])
@pytest.mark.parametrize("ending", ["fails", "is closed", "is closed in its finally"])
def test_a_release_in_a_finally_block_always_runs(engines, ending, is_awaited):
    async def release(worker):
        await asyncio.sleep(0.05)
        worker.notes.append("released")

    async def episode(i):
        with session(engines) as sandbox:
            try:
                await asyncio.sleep(600 * (ending == "is closed"))
                assert ending != "fails"
            finally:
                releasing = sandbox.run.submit(release)
                await (releasing if is_awaited else asyncio.sleep(0))
        await asyncio.sleep(600)

    with Stream(lambda i: None if i else i, episode, 1) as stream:
        if ending == "fails":
            with pytest.raises(AssertionError):
                next(stream)
        else:
            stream._top_up()
    engines.load(0)  # It waits for the session's calls.
    assert notes_of(engines) == ["released"]


def test_a_failed_episode_cancels_all_its_tasks():
    async def episode(i):
        tasks.append(asyncio.create_task(asyncio.sleep(600)))
        raise KeyError

    tasks = []
    with pytest.raises(KeyError):
        next(Stream(lambda i: i, episode, 1, ahead=0))
    assert tasks[0].cancelled()


def test_a_sessions_calls_belong_to_its_episode_from_any_thread(engines):
    async def episode(prompt):
        with session(engines) as one:  # An executor of one's own carries no context.
            await asyncio.get_running_loop().run_in_executor(None, one.generate, rows(3))
        return prompt

    batches = Stream(prompts(2), episode, 1)
    assert [reduce_metrics(each.get_metrics())["generated"] for each in batches] == [3, 3]


def test_cancel_in_a_finalizer_tells_the_truth(local):
    with Held(local):
        sent = local.everywhere.submit(lambda worker: worker.notes.append("sent"))
        with session(local):
            unsent = local.everywhere.submit(lambda worker: worker.notes.append("unsent"))
            assert CONTROL.ask(lambda: (sent.cancel(), unsent.cancel())) == (False, True)
        with pytest.raises(CancelledError):
            unsent.get()
    assert notes_of(local) == ["sent", "sent"]


# Streams


def test_each_try_has_its_own_copy_of_its_unit():
    async def episode(prompt):
        [messages] = prompt.non_tensor_batch["messages"]
        messages.append("half an answer")
        seen.append(list(messages))
        assert len(seen) > 1
        return prompt

    data, seen = DataProto(None, {"messages": [["question"]]}), []
    next(Stream(lambda i: None if i else data[[i]], episode, 1, retries=1))
    assert seen == [["question", "half an answer"]] * 2


def test_a_stream_whose_units_were_all_skipped_raises(local, caplog):
    caplog.set_level("ERROR", "controller")
    stream = Stream(prompts(50), lambda prompt: local.run.submit(fail), 8, on_error="skip")
    with pytest.raises(DataProtoError, match="no batch: all its 50 units.*disk full"):
        next(stream)
    assert list(stream) == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.usefixtures("heeds_ctrl_c")
def test_ctrl_c_at_any_line_of_next_loses_no_batch_and_no_metric(local):
    def measured(i):
        return local.generate.submit(prompt_at(i))

    def run(moment):
        """Returns whether `next()` has that many lines."""

        def tracer(frame, event, arg):
            nonlocal moment
            if "controller/stream/" not in frame.f_code.co_filename:
                return None
            if event == "line" and not (moment := moment - 1):
                signal.raise_signal(signal.SIGINT)
            return tracer

        keep = lambda future: column(future, "id") != [1]  # noqa: E731
        stream, batches = (
            Stream(lambda i: i if i < 3 else None, measured, 2, ahead=0, keep=keep),
            [],
        )
        sys.settrace(tracer)
        try:
            batches.append(next(stream))
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        [batch] = batches + list(stream)
        reduced = reduce_metrics(batch.get_metrics())
        assert (column(batch, "unit"), reduced["generated"], reduced["stream/rejected"]) == (
            [0, 2],
            3,
            1,
        )
        return moment <= 0

    assert next(moment for moment in range(1, 10_000) if not run(moment)) > 200
