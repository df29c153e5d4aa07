"""The log alone names the cause of a hang. These hangs need no processes."""

import asyncio
import re
import time

import pytest

from controller import Dispatch, Stream, WorkerGroup, register, session, status
from controller.control import waiting
from tests.controller.backends.watching import eventually
from tests.controller.diagnosis.stuck import Generator, Learner, blocked, gate, meanwhile
from tests.controller.engine import prompts, rows
from tests.controller.probe import echo
from tests.controller.scheduling.held import Held


@pytest.fixture
def learner():
    with WorkerGroup(Learner, 2, backend="local") as group:
        yield group


@pytest.fixture
def generator():
    with WorkerGroup(Generator, 2, backend="local") as group:
        yield group


async def lost_reply(*given):
    while not gate.is_set():
        await asyncio.sleep(0.05)
    return given[-1]


def test_a_waiter_that_runs_the_worker_itself_is_reported_at_each_doubling(stalls, learner):
    def train():
        learner.update(blocked)

    with meanwhile(train):
        warnings = [stalls.next() for _ in range(3)]
    first, text = warnings[-1]
    assert first.endswith("Learner.update is on ranks 0-1.") and "in blocked" in text
    assert (
        f"The driver waits for update, at {__file__}:{train.__code__.co_firstlineno + 1}." in text
    )
    a, b, c = (float(re.match(r"No progress for (\S+) s", first)[1]) for first, _ in warnings)
    assert a >= 0.1 and b >= 2 * a - 0.11 and c >= max(2 * b - 0.11, 0.4)
    assert not waiting.waits


def test_zero_is_never(stalls, learner):
    stalls.after(0)
    learner.update(lambda worker: time.sleep(0.1))
    assert stalls.logged.empty()


def slowly(worker, data):
    gate.wait(0.02)
    return data


def test_a_backlog_is_no_progress(stalls):
    with WorkerGroup(Learner, 1, backend="local") as group, Held(group):
        group.score.submit(slowly, rows(100))
        with meanwhile(group.update, echo, 1):
            _, text = stalls.next("Learner.score is on rank 0 and waits for a free slot.")
    assert "Learner.update waits for an earlier call of Learner.score." in text


def test_a_task_of_an_input_is_progress(stalls, learner, generator):
    gate.clear()
    stalls.after(0.6)
    with Held(learner), Held(generator):
        generator.load(learner.score.submit(slowly, rows(45)))
    assert stalls.logged.empty()


def test_a_load_behind_a_session_that_nobody_closed(stalls, learner, generator):
    def forget():
        return session(generator).__enter__()

    forgotten = forget()

    def train():
        learner.update(echo, generator.load.submit(1))

    with meanwhile(train, release=lambda: forgotten.__exit__()):
        while stalls.logged.empty():  # The work of others is no progress.
            forgotten.score(echo, 1)
        first, text = stalls.next()
    place = f"{__file__}:{forget.__code__.co_firstlineno + 1}"
    assert first.endswith(f"the session that was opened at {place} is still open.")
    assert "Learner.update waits for the result of Generator.load." in text


def test_an_episode_that_never_ends(stalls):
    async def episode(prompt):
        return await lost_reply(prompt) if prompt.batch["id"] == 1 else prompt

    with Stream(prompts(4), episode, batch_size=2) as stream, meanwhile(next, stream):
        _, text = stalls.next("unit 1 is in its episode", showing="in lost_reply")
    assert "in episode" in text and "episodes.py" not in text


def test_an_episode_that_makes_calls_for_ever_and_holds_up_a_load(stalls, generator):
    async def talk(prompt):
        with session(generator) as one:
            while prompt.batch["id"] == 1 and not gate.is_set():
                await one.score.submit(lambda worker: time.sleep(0.01))
        return prompt

    def train():
        with Stream(prompts(2), talk, batch_size=1) as stream:
            next(stream)
            generator.load(1)

    with meanwhile(train):
        _, text = stalls.next("unit 1 is in", showing="in talk")
    assert "Generator.load waits for the session" in text and "in talk" in text


def test_an_episode_that_blocks_the_loop(stalls):
    async def episode(prompt):
        blocked()
        return prompt

    with Stream(prompts(1), episode, batch_size=1) as stream, meanwhile(next, stream):
        _, text = stalls.next()
    assert "The event loop of all episodes is at:" in text and "in blocked" in text


def test_a_stream_out_of_order_leads_to_the_piece_that_is_lost(stalls, generator):
    async def episode(prompt):
        return await generator.generate.submit(lost_reply, prompt)

    stream = Stream(prompts(1), episode, batch_size=1, max_staleness=3)
    with stream, meanwhile(next, stream):
        _, text = stalls.next("Generator.generate is on rank 0")
    assert "unit 0 is in Generator.generate" in text and "in lost_reply" in text


@pytest.mark.parametrize("wait", [lambda f: f.get(), lambda f: list(f.as_completed())])
def test_a_dispatch_function_that_hangs(stalls, learner, wait):
    def split(group, value):
        blocked()
        return (value,), {}

    class Custom(Learner):
        @register({"dispatch_fn": split, "collect_fn": lambda group, results: results})
        def run(self, value):
            pass

    def train():
        wait(group.run.submit(learner.update.submit(echo, 1)))

    with WorkerGroup(Custom, 2, backend="local") as group, Held(group), meanwhile(train):
        first, text = stalls.next("Custom.run")
    assert "its arguments to be split, on the driver" in first and "in split" in text


def test_a_stall_behind_an_async_call_names_overlap(stalls, generator):
    serve = generator.generate.options(dispatch_mode=Dispatch.ONE_TO_ALL, replay=False)
    with meanwhile(serve, lost_reply, 1):
        eventually(lambda: status(generator).groups[0].calls)
        with meanwhile(generator.score, echo, 1):
            eventually(lambda: "register it with overlap=True" in str(status(generator)))


def test_a_stall_behind_paused_pieces_names_priority(stalls, generator):
    with meanwhile(generator.generate, lost_reply, 1):
        eventually(lambda: status(generator).groups[0].calls)
        with meanwhile(generator.load, 1):
            eventually(lambda: "give it priority=1" in str(status(generator)))
