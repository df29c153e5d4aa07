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
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from controller import (
    Dispatch,
    Execute,
    Worker,
    WorkerError,
    WorkerGroup,
    WorkerTimeoutError,
    register,
)
from controller.backends.stacks import IDLE
from dataproto import DataProto, reduce_metrics
from tests.controller.backends.watching import (
    eventually,
    is_gone,
    ranks_of,
    stack_of,
    stacks_of,
    start_descendants,
)
from tests.controller.probe import wait_for


class Plain(Worker):
    @register(Dispatch.ONE_TO_ALL, replay=False)
    def run(self, function, *args):
        return function(self, *args)

    @register(Dispatch.queue(retries=1))
    def piece(self, data, function, *args):
        function(self, *args)
        return data


class Engine(Plain):
    def __init__(self):
        torch.set_grad_enabled(False)

    @register(Dispatch.ONE_TO_ALL, replay=False)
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
    with WorkerGroup(Engine, 1, backend=backend) as group:
        yield group


@pytest.fixture(scope="module")
def plain(backend):
    with WorkerGroup(Plain, 2, backend=backend) as group:
        yield group


# Async workers


def test_an_async_method_has_the_workers_grad_mode(engine):
    async def swap(worker, has_grad):
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(has_grad)
        return before

    assert engine.wait(swap, True) == [False]
    assert engine.run(lambda worker: torch.is_grad_enabled()) == [True]
    assert engine.wait(swap, False) == [True]


def test_asyncio_run_on_the_loop_names_the_way_out(on_ray, engine):
    def nested(worker):
        return asyncio.run(asyncio.sleep(0, "done"))

    with pytest.raises(WorkerError, match="running event loop. On Ray.*asyncio.to_thread"):
        engine.run(nested)
    assert engine.wait(lambda worker: asyncio.to_thread(nested, worker)) == ["done"]


def test_1200_slots_all_run_and_leave_room_for_a_control_call(on_ray, engine):
    async def prepare(worker):
        worker.count, worker.go = 0, asyncio.Event()

    async def arrive(worker):
        worker.count += 1
        await worker.go.wait()

    engine.wait(prepare)
    future = engine.many.submit(rows(1200), arrive)
    eventually(lambda: engine.run.submit(lambda worker: worker.count).get(60) == [1200])
    assert stack_of(engine).startswith("1200 tasks wait at:\n")
    engine.run(lambda worker: worker.go.set())
    assert future.get(60).batch["id"].tolist() == list(range(1200))


async def wait_for_ever(worker, folder):
    try:
        (folder / "begun").touch()
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.05)
        (folder / "tidied").touch()


def test_cancel_runs_the_methods_finally_block_once(on_ray, engine, tmp_path):
    future = engine.many.submit(rows(1), lambda worker: wait_for_ever(worker, tmp_path))
    wait_for(tmp_path / "begun")
    assert [future.cancel(running=True) for _ in range(3)] == [True, False, False]
    with pytest.raises(CancelledError):
        future.get()
    wait_for(tmp_path / "tidied")


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_calls_that_overlap_each_have_their_own_modes(engine, mode):
    def modes():
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    async def child():
        await asyncio.sleep(0.001)
        return modes()

    async def in_a_mode(worker, seconds):
        with mode():
            before = modes()
            await asyncio.sleep(seconds)
            assert [modes(), *await asyncio.gather(child())] == [before] * 2
        return modes()

    engine.run(lambda worker: torch.set_grad_enabled(True) and None)
    overlapping = engine.wait.options(overlap=True)
    # The first to enter its block is the first to leave it.
    futures = [overlapping.submit(in_a_mode, seconds) for seconds in (0.1, 0.2)]
    assert engine.wait(lambda worker: child()) == [(True, False, False)]
    assert [each.get() for each in futures] == [[(True, False, False)]] * 2
    assert engine.run(lambda worker: modes()) == [(True, False, False)]


# Stacks


def functions_in(text):
    return [line.rpartition(" in ")[2] for line in text.splitlines() if line.startswith("  File")]


def test_a_stack_begins_at_the_users_method(plain, backend, tmp_path):
    def load(worker):
        (tmp_path / str(worker.rank)).touch()
        wait_for(tmp_path / "go")

    assert stacks_of(plain) == {}
    call = in_background(plain.run, load)
    eventually(lambda: functions_in(stack_of(plain)) == ["run", "load", "wait_for"])
    assert "return function(self, *args)" in stack_of(plain)
    if backend == "ray":
        eventually(lambda: len(set(stacks_of(plain).values())) == 1)
    else:
        assert stack_of(plain, 1) == IDLE
    (tmp_path / "go").touch()
    assert call.result(30) == [None, None]


def test_a_tasks_stack_follows_its_awaits(engine, tmp_path):
    async def tokens():
        yield await asyncio.Event().wait()

    async def generate():
        async for _ in tokens():
            pass

    async def request(worker):
        worker.request = asyncio.current_task()
        await asyncio.gather(*(asyncio.wait_for(generate(), 60) for _ in range(3)))

    call = engine.wait.options(overlap=True).submit(request)
    eventually(
        lambda: stack_of(engine).startswith("3 tasks wait at:\n") and "tokens" in stack_of(engine)
    )
    expected = ["wait", "request", "wait_for", "generate", "tokens", "wait"]
    assert functions_in(stack_of(engine)) == expected
    engine.wait(lambda worker: asyncio.sleep(0, worker.request.cancel()))
    with pytest.raises(WorkerError, match="CancelledError"):
        call.get(30)


def test_the_stack_of_a_method_that_blocks_the_loop(engine, tmp_path):
    async def block(worker):
        wait_for(tmp_path / "go")

    call = in_background(engine.wait, block)
    eventually(lambda: functions_in(stack_of(engine)) == ["wait", "block", "wait_for"])
    (tmp_path / "go").touch()
    call.result(30)


def test_the_stack_of_a_background_task_that_blocks_the_loop(on_ray, engine, tmp_path):
    def poll():
        wait_for(tmp_path / "go")

    async def start(worker):
        asyncio.get_running_loop().call_soon(poll)
        await asyncio.sleep(0.01)

    call = engine.wait.submit(start)
    eventually(lambda: functions_in(stack_of(engine))[:2] == ["poll", "wait_for"])
    (tmp_path / "go").touch()
    call.get(30)


def test_a_method_too_deep_for_a_dump_is_not_said_to_be_absent(on_ray, plain, tmp_path):
    def descend(worker, depth):
        if depth:
            return descend(worker, depth - 1)
        (tmp_path / "deep").touch()
        return ctypes.PyDLL(None).sleep(2)

    call = plain.run.options(execute_mode=Execute.RANK_ZERO).submit(descend, 150)
    wait_for(tmp_path / "deep")
    text = stack_of(plain)
    assert "in descend" in text and "no method" not in text.replace("no method is seen", "")
    call.get()


def test_a_rank_that_holds_the_gil_gives_its_stack_undisturbed(on_ray, plain, engine, tmp_path):
    def hold(worker):
        (tmp_path / type(worker).__name__).touch()
        return ctypes.PyDLL(None).sleep(3)  # A signal would make it return the seconds left.

    calls = [each.run.submit(hold) for each in (plain, engine)]
    wait_for(tmp_path / "Plain"), wait_for(tmp_path / "Engine")
    time.sleep(0.1)
    with ThreadPoolExecutor(2) as threads:
        texts = list(threads.map(stack_of, (plain, engine)))
    assert functions_in(texts[0]) == ["run", "hold"] and texts[0] == texts[1]
    assert [call.get() for call in calls] == [[0, 0], [0]]


def test_a_stopped_process_is_said_to_be(on_ray, plain):
    process = psutil.Process(ranks_of(plain)[1].pid)
    process.suspend()
    try:
        call = plain.run.submit(lambda worker: None)
        eventually(lambda: "SIGSTOP" in stack_of(plain, 1))
    finally:
        process.resume()
    call.get()


# Processes


def test_pids_and_addresses(plain):
    pids = plain.run(lambda worker: os.getpid())
    assert [(rank.node, rank.pid) for rank in ranks_of(plain)] == [("127.0.0.1", n) for n in pids]


def test_a_worker_that_reserves_no_gpu_sees_none(on_ray, plain):
    assert plain.run(lambda worker: os.environ["CUDA_VISIBLE_DEVICES"]) == ["", ""]


def test_printed_lines_carry_the_class_and_rank(on_ray, plain, capfd):
    plain.run(lambda worker: print("I am", "ab"[worker.rank]))
    seen = []
    eventually(lambda: seen.append(capfd.readouterr().out) or "I am b" in "".join(seen))
    assert "(Plain rank=1 pid=" in next(s for s in "".join(seen).splitlines() if "I am b" in s)


@pytest.mark.cold
def test_a_death_tells_what_had_begun_and_takes_the_descendants(on_ray, plain, tmp_path):
    def die_once(worker):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").write_text(str(worker.rank))
            os.kill(os.getpid(), signal.SIGKILL)

    def pids():
        return plain.run(lambda worker: os.getpid())

    families, before = plain.run(start_descendants), pids()
    assert reduce_metrics(plain.piece(rows(1), die_once).metrics) == {"queue/retries": 1}
    rank = int((tmp_path / "died").read_text())
    assert all(map(is_gone, families[rank])) and not any(map(is_gone, families[1 - rank]))

    pids()  # The successor serves.
    os.kill(before[1 - rank], signal.SIGKILL)
    assert not plain.piece(rows(2), lambda worker: None).metrics  # No piece is charged for it.
    assert all(map(is_gone, families[1 - rank])) and not set(before) & set(pids())


KEPT = []


def leave_things_unfinished(worker, folder):
    def write_late():
        time.sleep(0.5)
        child.communicate(b"child")

    def while_main_lives():
        while threading.main_thread().is_alive():
            time.sleep(0.01)
        (folder / "thread").write_text("thread")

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
    threading.Thread(target=while_main_lives).start()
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
@pytest.mark.cold
def test_close_leaves_whole_files_and_no_process(backend, cls, tmp_path):
    with WorkerGroup(cls, 1, backend=backend) as group:
        [pids] = group.run(leave_things_unfinished, tmp_path)
        if cls is Engine:
            group.wait(begin_a_task, tmp_path)
            wait_for(tmp_path / "begun")
    assert (tmp_path / "tidied").exists() == (cls is Engine)
    assert (tmp_path / "log").read_text() == "log"
    assert all(map(is_gone, pids))
    if backend == "ray":
        assert gzip.decompress((tmp_path / "zipped").read_bytes()) == b"zipped"
        for name in ("global", "child", "thread", "atexit"):
            assert (tmp_path / name).read_text() == name
        loaded = {"w": torch.zeros(10**6, dtype=torch.int64)}
        dcp.load(loaded, checkpoint_id=tmp_path / "checkpoint")
        assert loaded["w"].equal(torch.arange(10**6))


def test_close_kills_what_outlasts_its_timeout_and_names_it(on_ray, plain, tmp_path):
    """It is the last to use `plain`."""

    def linger(worker):
        atexit.register(time.sleep, 600)
        atexit.register((tmp_path / str(worker.rank)).touch)
        return [os.getpid(), *start_descendants(worker)]

    families = plain.run(linger)
    hung = plain.run.options(execute_mode=Execute.RANK_ZERO).submit(lambda worker: time.sleep(600))
    with pytest.raises(WorkerTimeoutError, match="is on rank 0"):
        hung.get(timeout=0.01)  # So `close` does not wait for it.
    with pytest.raises(WorkerTimeoutError, match="^rank 1 of Plain did not exit in time"):
        plain.close(timeout=1.5)
    assert all(is_gone(pid) for family in families for pid in family)
    assert os.listdir(tmp_path) == ["1"]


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
