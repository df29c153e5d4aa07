"""A stream that owns the sync of its weights."""

import asyncio

import pytest

from controller import Stream, WorkerError, WorkerGroup, session
from dataproto import DataProto, DataProtoError
from tests.controller.engine import Engine, column, nap_of, prompt_at, prompts


class Run:
    """A learner whose weights are its number of steps."""

    def __init__(self, engines, has_episodes):
        self.engines, self.step, self.failing = engines, 0, ()
        self.produce = self.episode if has_episodes else engines.generate.submit

    def sync(self):
        return self.engines.load.submit(self.step, 0.01, self.failing)

    async def episode(self, prompt):
        with session(self.engines, stateful=False) as one:
            turns = [
                await one.generate.submit(prompt, nap_of(column(prompt, "id"), n)) for n in (0, 1)
            ]
        return DataProto.concat(turns)

    def learn(self, batch):
        """Checks that the staleness is true, and returns the units."""
        ages = [self.step - version for version in column(batch, "version")]
        assert ages == column(batch, "staleness") and column(batch, "last") == column(
            batch, "version"
        )
        self.step += 1
        return sorted(set(column(batch, "unit")))


@pytest.mark.parametrize("has_episodes", [False, True])
@pytest.mark.parametrize("ahead", [0, 2])
def test_staleness_is_true_from_the_first_batch_and_after_a_resume(engines, has_episodes, ahead):
    engines.load(-5)
    run, units = Run(engines, has_episodes), []
    run.step = 10
    with Stream(prompts(24), run.produce, 3, ahead=ahead, sync=run.sync) as stream:
        units += run.learn(next(stream)) + run.learn(next(stream))
        state = stream.state_dict(wait=True)
        next(stream)
        engines.load(-5)
        stream.load_state_dict(state)
        units += [unit for batch in stream for unit in run.learn(batch)]
    assert units == list(range(24))


@pytest.mark.parametrize("has_episodes", [False, True])
def test_a_failed_load_is_raised_once_and_the_next_one_mends_it(engines, has_episodes):
    run, units, raised = Run(engines, has_episodes), [], 0
    with Stream(prompts(12), run.produce, 2, sync=run.sync, on_error="skip") as stream:
        units += run.learn(next(stream))
        run.failing = [1]
        while len(units) < 12:
            try:
                batch = next(stream)
            except WorkerError as error:
                assert "cannot load" in str(error)
                raised += 1
                continue
            finally:
                run.failing = ()
            units += run.learn(batch)
    assert units == list(range(12)) and raised == 1


def test_episodes_that_wait_for_their_load_hold_no_semaphore(engines):
    """If later ones took its two places, the earlier ones that the load waits for would starve."""
    run, places = Run(engines, has_episodes=True), asyncio.Semaphore(2)

    async def episode(prompt):
        with session(engines, stateful=False) as one:
            turns = []
            for _ in range(3):
                async with places:
                    turns.append(await one.generate.submit(prompt, 0.002))
        return DataProto.concat(turns)

    with Stream(prompts(16), episode, 4, ahead=2, sync=run.sync) as stream:
        assert [unit for batch in stream for unit in run.learn(batch)] == list(range(16))


def test_sync_must_return_a_future():
    with WorkerGroup(Engine, 1, backend="local") as group:
        stream = Stream(prompt_at, group.generate.submit, 1, sync=lambda: group.load(1))
        with pytest.raises(DataProtoError, match="must return the future of the load, not a list"):
            next(stream)
