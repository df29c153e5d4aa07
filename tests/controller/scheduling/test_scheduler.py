"""Order, threads and interrupts, with real workers."""

import contextlib
import gc
import os
import queue
import random
import signal
import threading
import time

import pytest

from controller import WorkerError
from tests.batches import make
from tests.controller.probe import echo, fail_on, wait_for
from tests.dataproto.test_container import tensors


def test_thousands_of_calls_may_wait_at_once(on_ray, two, tmp_path):
    def add_one(worker, data):
        return tensors(x=data.batch["x"] + 1)

    two.everywhere.submit(lambda worker: wait_for(tmp_path / "go"))
    future = tensors(x=[0, 1])
    for _ in range(2000):
        future = two.rows.submit(add_one, future)
    (tmp_path / "go").touch()
    assert future.get().batch["x"].tolist() == [2000, 2001]


def test_a_call_that_waits_keeps_its_arguments_and_its_place(on_ray, four, two, tmp_path):
    def slow(worker, data):
        wait_for(tmp_path / "go")
        return data

    def combine(worker, upstream, other, extra):
        worker.calls = ["first"]
        total = upstream.batch["y"] + other.batch["x"] + extra[0] + upstream.meta_info["v"][0]
        return tensors(total=total)

    data, other, extra = make(range(2), meta_info={"v": [1]}), tensors(x=[1, 1]), [1]
    unioned = tensors(y=[1, 1])
    first = two.rows.submit(combine, four.rows.submit(slow, data).union(unioned), other, extra)
    second = two.everywhere.submit(lambda worker: [*worker.calls, "second"])
    other.batch["x"] += 100
    unioned.batch["y"] += 100
    extra[0] = data.meta_info["v"][0] = 100
    (tmp_path / "go").touch()
    assert first.get().batch["total"].tolist() == [4, 4]
    assert second.get() == [["first", "second"]] * 2


def test_a_call_leaves_nothing_for_the_garbage_collector(two):
    gc.collect()
    gc.disable()
    try:
        two.rows_narrow(echo, make(range(4)))
        two.all_to_all(None)  # By now the scheduler has let go of the call before.
        calls = [each for each in gc.get_objects() if type(each).__name__ == "Call"]
        assert not any(call.spec.method == "rows_narrow" for call in calls)
    finally:
        gc.enable()


def test_pending_calls_take_no_thread_and_no_cpu_and_delay_no_error(on_ray, two, four, tmp_path):
    data = tensors(x=[0, 1])
    gate = two.rows.submit(lambda worker, data: wait_for(tmp_path / "go", 250) or data, data)
    failing = four.rows.submit(fail_on, data, 0, 1, 2, 3)
    threads = threading.active_count()
    pending = [two.queued.submit(echo, gate) for _ in range(10_000)]
    assert threading.active_count() <= threads + 2

    with pytest.raises(WorkerError, match="lost"):
        two.rows.submit(echo, failing).get(timeout=30)
    ours = [each for each in threading.enumerate() if each.name.startswith("dataproto")]
    clocks = [time.pthread_getcpuclockid(each.ident) for each in ours]
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.3)
    assert sum(map(time.clock_gettime, clocks)) - before < 0.01

    assert all(future.cancel() for future in pending[100:])
    (tmp_path / "go").touch()
    assert all(future.get().batch["x"].tolist() == [0, 1] for future in pending[:100])


class Spy:
    threads = queue.SimpleQueue()

    def __reduce__(self):
        Spy.threads.put(threading.current_thread().name)
        return _note_thread, ()


def _note_thread():
    Spy.threads.put(threading.current_thread().name)
    return Spy()


def test_a_users_objects_are_not_pickled_on_a_schedulers_thread(two):
    def attach(worker, data):
        data.meta_info["spy"] = Spy()
        return data

    def fail(worker, *args):
        raise KeyError(Spy())

    attached = two.queued.submit(attach, make([0]))
    with pytest.raises(WorkerError):
        two.queued.options(retries=1)(fail, attached, two.on_zero.submit(lambda worker: Spy()))
    assert isinstance(attached.get().meta_info["spy"], Spy)
    threads = {Spy.threads.get() for _ in range(Spy.threads.qsize())}
    assert threads and "dataproto-control" not in threads


def interrupt_repeatedly(action, times):
    """Repeat `action` until a real Ctrl-C arrives at a random moment, and yield after each.

    The test needs the fixture `heeds_ctrl_c`.
    """
    delays, sent = queue.SimpleQueue(), []

    def press():
        while (delay := delays.get()) is not None:
            time.sleep(delay)
            os.kill(os.getpid(), signal.SIGINT)
            sent.append(None)

    threading.Thread(target=press, daemon=True).start()
    try:
        for number in range(times):
            with contextlib.suppress(KeyboardInterrupt):
                delays.put(random.Random(number).uniform(0, 0.01))
                while len(sent) <= number:  # Python drops an interrupt that falls in a finalizer.
                    action()
                time.sleep(0.1)
            while len(sent) <= number:
                time.sleep(0.001)
            yield
    finally:
        delays.put(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.usefixtures("heeds_ctrl_c")
def test_a_group_is_usable_after_ctrl_c_at_any_moment(two):
    def action():
        two.rows(echo, two.queued.submit(echo, make(range(3), [])))

    for _ in interrupt_repeatedly(action, 100):
        assert two.all_to_all.submit([1, 2]).get(timeout=20) == [1, 2]
        assert len(two.queued.submit(echo, make(range(3), [])).get(timeout=20)) == 3
