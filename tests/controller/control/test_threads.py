"""The driver's threads are bounded, and none is left when nothing is open."""

import asyncio
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from controller import Stream, WorkerGroup, session
from controller.control.pool import Kind
from controller.control.thread import CONTROL
from tests.controller.engine import Engine, column, prompts, rows


def ours():
    return [each.name for each in threading.enumerate() if each.name.startswith("dataproto")]


def fail(worker, piece):
    raise KeyError


def crowd():
    """20 groups, 300 slow fallbacks and 1,000 episodes at once. Returns the most threads seen."""
    counts = []

    def slowly(piece, error=None):
        time.sleep(0.005)
        counts.append(len(ours()))
        return piece

    async def episode(prompt):
        await asyncio.to_thread(slowly, prompt)
        return await groups[int(prompt.batch["id"]) % 20].generate.submit(prompt)

    groups = [WorkerGroup(Engine, 1, backend="local") for _ in range(20)]
    fallbacks = threading.Thread(
        target=groups[0].run.options(fallback=slowly), args=(fail, rows(300))
    )
    fallbacks.start()
    with Stream(prompts(1000), episode, 1000) as stream:
        assert column(next(stream), "id") == list(range(1000))
    fallbacks.join()
    for group in groups:
        group.close()
    assert len(counts) == 1300
    return max(counts)


def test_threads_are_bounded_and_none_stays():
    """In a process of its own, where no other test's group is open."""
    script = f"""
from {__name__} import crowd, ours
from controller.control.pool import MOST_THREADS
from tests.controller.backends.watching import eventually
assert 10 < crowd() <= MOST_THREADS + 3
eventually(lambda: not ours())
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.timeout(60)
def test_a_full_pool_whose_jobs_wait_for_queued_ones_does_not_deadlock(two):
    def nested(depth):
        inner = (
            (lambda piece, error: nested(depth - 1)(fail, piece))
            if depth
            else lambda piece, error: piece
        )
        return two.queued.options(fallback=inner)

    count = 3 * Kind.FALLBACK.value
    assert column(nested(2)(fail, rows(count)), "id") == list(range(count))


@pytest.mark.timeout(60)
def test_threads_of_later_episodes_that_wait_behind_a_load_do_not_starve_an_earlier_one(engines):
    go = threading.Event()

    async def episode(prompt):
        with session(engines, stateful=False) as one:
            while int(prompt.batch["id"]) == 1 and not go.is_set():
                await asyncio.sleep(0.01)
            return await asyncio.to_thread(one.generate, prompt)

    with Stream(prompts(2), episode, 1) as first:
        next(first)
        engines.load.submit(1)
        count = Kind.TO_THREAD.value + 8
        threading.Timer(0.5, go.set).start()
        later = Stream(lambda i: rows(3)[[2]] if i < count else None, episode, count)
        assert column(next(later), "version") == [1] * count


def test_a_timer_fires_though_the_queue_of_events_is_never_empty():
    fired = threading.Event()

    def flood():
        if not fired.is_set():
            CONTROL.post(flood)

    CONTROL.post(CONTROL.set_timer, fired.set, time.monotonic() + 0.05)
    CONTROL.post(flood)
    try:
        assert fired.wait(30)
    finally:
        fired.set()
