"""A backend around its messages: async workers, cancelling, stacks, deaths and stopping."""

import asyncio
import atexit
import ctypes
import gzip
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from controller import Dispatch, Execute, Worker, WorkerError, WorkerGroup, register
from controller.backends.local import LocalBackend
from controller.backends.stacks import IDLE
from controller.transport.messages import Cause
from dataproto import DataProto
from tests.controller.backends.watching import Watched, eventually, is_gone, start_descendants
from tests.controller.probe import wait_for


class Plain(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def run(self, function, *args):
        return function(self, *args)

    @register(Dispatch.queue(retries=1))
    def piece(self, data, function, *args):
        function(self, *args)
        return data


class Engine(Plain):
    def __init__(self):
        torch.set_grad_enabled(False)

    @register(Dispatch.ONE_TO_ALL)
    async def wait(self, function, *args):
        return await function(self, *args)

    @register(Dispatch.queue(slots=1200))
    async def many(self, data, function):
        await function(self)
        return data


def rows(count):
    return DataProto.from_dict({"id": torch.arange(count)})


def in_background(function, *args):
    """On the local backend, even `submit` runs the call."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return future


@pytest.fixture(scope="module")
def engine(backend):
    with Watched(WorkerGroup(Engine, 1, backend=backend)) as watched:
        yield watched


@pytest.fixture(scope="module")
def plain(backend):
    with Watched(WorkerGroup(Plain, 2, backend=backend)) as watched:
        yield watched


# Async workers


def test_an_async_method_has_the_workers_grad_mode(engine):
    async def swap(worker, has_grad):
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(has_grad)
        return before

    assert engine.group.wait(swap, True) == [False]
    assert engine.group.run(lambda worker: torch.is_grad_enabled()) == [True]
    assert engine.group.wait(swap, False) == [True]


def test_asyncio_run_on_the_loop_names_the_way_out(on_ray, engine):
    def nested(worker):
        return asyncio.run(asyncio.sleep(0, "done"))

    with pytest.raises(WorkerError, match="running event loop. On Ray.*asyncio.to_thread"):
        engine.group.run(nested)
    assert engine.group.wait(lambda worker: asyncio.to_thread(nested, worker)) == ["done"]


def test_1200_slots_all_run_and_leave_room_for_a_control_call(on_ray, engine):
    async def prepare(worker):
        worker.count, worker.go = 0, asyncio.Event()

    async def arrive(worker):
        worker.count += 1
        await worker.go.wait()

    engine.group.wait(prepare)
    future = engine.group.many.submit(rows(1200), arrive)
    eventually(lambda: engine.group.run.submit(lambda worker: worker.count).get(60) == [1200])
    assert engine.stack().startswith("1200 tasks wait at:\n")
    engine.group.run(lambda worker: worker.go.set())
    assert future.get(60).batch["id"].tolist() == list(range(1200))


async def wait_for_ever(worker, folder):
    try:
        (folder / "begun").touch()
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.05)
        (folder / "tidied").touch()


def test_cancel_runs_the_methods_finally_block_once(engine, tmp_path):
    call = in_background(engine.group.wait, wait_for_ever, tmp_path)
    wait_for(tmp_path / "begun")
    for _ in range(3):
        engine.cancel_last()
        time.sleep(0.01)
    with pytest.raises(WorkerError, match="CancelledError"):
        call.result(30)
    assert (tmp_path / "tidied").exists()
    engine.cancel_last()
    assert engine.group.wait(lambda worker: asyncio.sleep(0.01, "next")) == ["next"]


def test_cancel_stops_an_async_method_that_has_not_begun_but_no_plain_one(engine, tmp_path):
    def hold(worker):
        (tmp_path / "held").touch()
        wait_for(tmp_path / "go")
        return "whole"

    held = in_background(engine.group.run, hold)
    wait_for(tmp_path / "held")
    engine.cancel_last()
    sent = len(engine.sent)
    behind = in_background(engine.group.wait, wait_for_ever, tmp_path)
    eventually(lambda: len(engine.sent) > sent)
    engine.cancel_last()
    (tmp_path / "go").touch()
    assert held.result(30) == ["whole"]
    with pytest.raises(WorkerError, match="CancelledError"):
        behind.result(30)


# Stacks


def functions_in(text):
    return [line.rpartition(" in ")[2] for line in text.splitlines() if line.startswith("  File")]


def test_a_stack_begins_at_the_users_method(plain, tmp_path):
    def load(worker):
        (tmp_path / str(worker.rank)).touch()
        wait_for(tmp_path / "go")

    assert plain.backend.stacks([0, 1], 5) == {0: IDLE, 1: IDLE}
    call = in_background(plain.group.run, load)
    eventually(lambda: functions_in(plain.stack()) == ["run", "load", "wait_for"])
    assert "return function(self, *args)" in plain.stack()
    if not isinstance(plain.backend, LocalBackend):
        eventually(lambda: len(set(plain.backend.stacks([0, 1], 5).values())) == 1)
    else:
        assert plain.stack(1) == IDLE
    (tmp_path / "go").touch()
    assert call.result(30) == [None, None]


def test_a_tasks_stack_follows_its_awaits(engine, tmp_path):
    async def tokens():
        yield await asyncio.Event().wait()

    async def generate():
        async for _ in tokens():
            pass

    async def request(worker):
        await asyncio.gather(*(asyncio.wait_for(generate(), 60) for _ in range(3)))

    call = in_background(engine.group.wait, request)
    eventually(
        lambda: engine.stack().startswith("3 tasks wait at:\n") and "tokens" in engine.stack()
    )
    expected = ["wait", "request", "wait_for", "generate", "tokens", "wait"]
    assert functions_in(engine.stack()) == expected
    engine.cancel_last()
    assert call.exception(30)


def test_the_stack_of_a_method_that_blocks_the_loop(engine, tmp_path):
    async def block(worker):
        wait_for(tmp_path / "go")

    call = in_background(engine.group.wait, block)
    eventually(lambda: functions_in(engine.stack()) == ["wait", "block", "wait_for"])
    (tmp_path / "go").touch()
    call.result(30)


def test_a_rank_that_holds_the_gil_gives_its_stack_undisturbed(on_ray, plain, engine, tmp_path):
    def hold(worker):
        (tmp_path / type(worker).__name__).touch()
        return ctypes.PyDLL(None).sleep(3)  # A signal would make it return the seconds left.

    calls = [each.group.run.submit(hold) for each in (plain, engine)]
    wait_for(tmp_path / "Plain"), wait_for(tmp_path / "Engine")
    time.sleep(0.1)
    texts = [each.backend.stacks([0], 1.5)[0] for each in (plain, engine)]
    assert functions_in(texts[0]) == ["run", "hold"] and texts[0] == texts[1]
    assert [call.get() for call in calls] == [[0, 0], [0]]


def test_a_stopped_process_is_said_to_be(on_ray, plain):
    process = psutil.Process(plain.backend.pids[1])
    process.suspend()
    try:
        eventually(lambda: "SIGSTOP" in plain.stack(1))
    finally:
        process.resume()


# Processes


def test_pids_and_addresses(plain):
    assert list(plain.backend.pids) == plain.group.run(lambda worker: os.getpid())
    assert list(plain.backend.addresses) == ["127.0.0.1"] * 2
    assert plain.backend.waiting_for is None


def test_printed_lines_carry_the_class_and_rank(on_ray, plain, capfd):
    plain.group.run(lambda worker: print("I am", "ab"[worker.rank]))
    seen = []
    eventually(lambda: seen.append(capfd.readouterr().out) or "I am b" in "".join(seen))
    assert "(Plain rank=1 pid=" in next(s for s in "".join(seen).splitlines() if "I am b" in s)


def test_a_death_tells_what_had_begun_and_takes_the_descendants(on_ray, plain, tmp_path):
    def die_once(worker):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").write_text(str(worker.rank))
            os.kill(os.getpid(), signal.SIGKILL)

    families, before = plain.group.run(start_descendants), list(plain.backend.pids)
    plain.group.piece(rows(1), die_once)
    rank = int((tmp_path / "died").read_text())
    assert [(each.cause, each.had_begun) for each in plain.failures] == [(Cause.DIED, True)]
    assert all(map(is_gone, families[rank])) and not any(map(is_gone, families[1 - rank]))

    plain.failures.clear()
    os.kill(before[1 - rank], signal.SIGKILL)
    plain.group.piece(rows(2), lambda worker: None)
    assert [(each.cause, each.had_begun) for each in plain.failures] == [(Cause.DIED, False)]
    assert all(map(is_gone, families[1 - rank]))
    after = plain.group.run(lambda worker: os.getpid())
    assert list(plain.backend.pids) == after and not set(before) & set(after)


KEPT = []


def leave_things_unfinished(worker, folder):
    def write_late():
        time.sleep(0.5)
        child.communicate(b"child")

    worker.log = open(folder / "log", "w")  # noqa: SIM115
    worker.log.write("log")
    worker.itself = worker
    if "RANK" not in os.environ:
        return []
    worker.zipped = gzip.open(folder / "zipped", "wt")  # noqa: SIM115
    worker.zipped.write("zipped")
    KEPT.append(open(folder / "global", "w"))  # noqa: SIM115
    KEPT[-1].write("global")
    child = subprocess.Popen(f"cat > {folder}/child", shell=True, stdin=subprocess.PIPE)
    threading.Thread(target=write_late).start()
    atexit.register((folder / "atexit").write_text, "atexit")
    worker.pool = ThreadPoolExecutor(1)  # Its idle thread must not hold up the exit.
    worker.pool.submit(int)
    dcp.async_save({"w": torch.arange(10**6)}, storage_writer=SlowWriter(folder / "checkpoint"))
    return [os.getpid(), *start_descendants(worker)]


async def begin_a_task(worker, folder):
    worker.task = asyncio.create_task(wait_for_ever(worker, folder))


class SlowWriter(dcp.FileSystemWriter):
    def finish(self, *args, **kwargs):
        time.sleep(1)
        super().finish(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("cls", [Plain, Engine])
def test_close_leaves_whole_files_and_no_process(backend, cls, tmp_path, caplog):
    with WorkerGroup(cls, 1, backend=backend) as group:
        [pids] = group.run(leave_things_unfinished, tmp_path)
        if cls is Engine:
            group.wait(begin_a_task, tmp_path)
            wait_for(tmp_path / "begun")
    assert (tmp_path / "tidied").exists() == (cls is Engine)
    assert (tmp_path / "log").read_text() == "log"
    assert all(map(is_gone, pids)) and "did not exit" not in caplog.text
    if backend == "ray":
        assert gzip.decompress((tmp_path / "zipped").read_bytes()) == b"zipped"
        for name in ("global", "child", "atexit"):
            assert (tmp_path / name).read_text() == name
        loaded = {"w": torch.zeros(10**6, dtype=torch.int64)}
        dcp.load(loaded, checkpoint_id=tmp_path / "checkpoint")
        assert loaded["w"].equal(torch.arange(10**6))


def test_stop_kills_the_busy_at_once_and_the_slow_when_the_time_is_up(
    on_ray, plain, tmp_path, caplog
):
    """It is the last to use `plain`."""

    def linger(worker):
        atexit.register(time.sleep, 600)
        atexit.register((tmp_path / str(worker.rank)).touch)
        return [os.getpid(), *start_descendants(worker)]

    families = plain.group.run(linger)
    plain.group.run.options(execute_mode=Execute.RANK_ZERO).submit(lambda worker: time.sleep(600))
    plain.group.close(timeout=1)
    assert all(is_gone(pid) for family in families for pid in family)
    assert os.listdir(tmp_path) == ["1"]
    assert "rank 1 of Plain did not exit within 1 s" in caplog.text


def load_checkpoint(worker, folder):
    dcp.load({"w": torch.zeros(2)}, checkpoint_id=folder)


async def load_checkpoint_async(worker, folder):
    load_checkpoint(worker, folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_error_that_is_no_exception_fails_its_call_as_any_other(backend, tmp_path):
    assert not issubclass(dcp.CheckpointException, Exception)
    with WorkerGroup(Engine, 1, backend=backend) as group:
        before = group.run(lambda worker: os.getpid())
        for method, function in (group.run, load_checkpoint), (group.wait, load_checkpoint_async):
            with pytest.raises(WorkerError, match="failed on rank 0: CheckpointException"):
                method(function, tmp_path / "absent")
        assert group.run(lambda worker: os.getpid()) == before
