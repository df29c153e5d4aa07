"""examples/agent.py. Its tests on Ray share one start of its five workers."""

import importlib.util
import os
import shutil
import signal
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch

from controller import Checkpoints, Dispatch, WorkerDiedError, register
from dataproto import DataProto

HIGHER, LOWER, GUESS = 8, 9, 7  # tokens; a digit is its own
STEPS, GROUP, BATCH = 4, 4, 28  # The groups are half the size of the example's, to save time.


@pytest.fixture(scope="module")
def agent():
    """It is not in `sys.modules`, so its classes travel by value, as those of a script do."""
    path = Path(__file__).parents[1] / "examples/agent.py"
    spec = importlib.util.spec_from_file_location("agent_example", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.GROUP, module.BATCH = GROUP, BATCH
    return module


@pytest.fixture(scope="module")
def ranks_of_games(tmp_path_factory):
    """A folder in which the sandboxes note where each game was last opened."""
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def groups(agent, ranks_of_games):
    class Watched(agent.Sandbox):
        notes = ranks_of_games

        @register(Dispatch.ONE_TO_ALL)
        def state(self):
            return os.getpid(), len(self.games)

        @register(Dispatch.queue())
        def open(self, game, secret):
            Path(self.notes, str(game)).write_text(str(self.rank))
            return super().open(game, secret)

    agent.Sandbox = Watched
    with agent.start(options(agent, "unused")) as started:
        yield started


@pytest.fixture(scope="module")
def run(agent, groups, tmp_path_factory):
    """The first steps: their log, games and weights, and a copy of the checkpoint of step 2."""
    generators, learner, episode = groups
    folder, log, games = tmp_path_factory.mktemp("agent"), [], {}
    weights = [dict(learner.weights())]

    async def recorded(game):
        games[game] = await episode(game)
        return games[game]

    for metrics in agent.train(generators, learner, recorded, options(agent, folder / "whole")):
        log.append(untimed(metrics))
        weights.append(dict(learner.weights()))
        if metrics["step"] == 3:
            shutil.copytree(folder / "whole", folder / "stopped")
    return log, games, weights, folder


def options(agent, folder, steps=STEPS):
    return agent.parser.parse_args([str(folder), f"--steps={steps}", "--save-every=2"])


def untimed(metrics):
    return {key: value for key, value in metrics.items() if key != "stream/wait"}


def one_process(agent, folder, weights):
    model = agent.Generator(agent.make_llama(folder, seed=1)).model
    model.load_state_dict(weights)
    return model


def log_probs_of(model, tokens):
    """Of one game's guesses, which are every second token."""
    return model(tokens[None]).logits[0, ::2].log_softmax(-1).gather(1, tokens[1::2, None])[:, 0]


def test_advantages_compare_the_games_of_one_secret_and_count_each_once(agent):
    games = torch.tensor([0, 0, 0, *range(1, 8), 7])
    reward = torch.tensor([1.0] + [0.0] * 3 + [1.0] * 4)[games]
    batch = DataProto({"unit": games + BATCH, "reward": reward})
    agent.add_advantages(batch)
    expected = [1.5] * 3 + [-0.5] * 3 + [0] * 5  # The first four have a mean of 0.25, and std 0.5.
    assert batch.batch["advantage"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.ray
def test_each_game_follows_the_rules_and_has_weights_one_step_old(agent, run, tmp_path):
    log, games, weights, _ = run
    model = one_process(agent, tmp_path, weights[0])
    for step, metrics in enumerate(log):
        model.load_state_dict(weights[max(step - 1, 0)])
        wins = 0
        for game in range(BATCH * step, BATCH * (step + 1)):
            row, secret = games[game].batch[0], game // GROUP % 7
            told, guesses = row["tokens"][::2].tolist(), row["tokens"][1::2].tolist()
            hints = [GUESS if each > 6 else HIGHER if each < secret else LOWER for each in guesses]
            assert told == [GUESS, *hints[:-1]]
            assert len(guesses) == (guesses.index(secret) + 1 if secret in guesses else 3)
            assert row["loss_mask"].tolist() == [False, True] * len(guesses)
            assert row["reward"] == (secret in guesses)
            torch.testing.assert_close(row["log_probs"][1::2], log_probs_of(model, row["tokens"]))
            wins += secret in guesses
        assert metrics["reward"] == pytest.approx(wins / BATCH)


@pytest.mark.ray
def test_the_sharded_learner_takes_the_steps_of_one_process(agent, run, tmp_path):
    log, games, weights, _ = run
    model = one_process(agent, tmp_path, weights[0])
    optimizer = torch.optim.Adam(model.parameters(), 5e-4)
    rows, means = [games[game].batch[0] for game in range(BATCH)], []
    for _ in range(3):
        losses = []
        for game, row in enumerate(rows):
            peers = [each["reward"].item() for each in rows[game // GROUP * GROUP :][:GROUP]]
            advantage = (row["reward"] - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6)
            ratio = (log_probs_of(model, row["tokens"]) - row["log_probs"][1::2]).exp()
            clipped = ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(min=0.8)
            losses.append(-advantage * clipped)
        optimizer.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        optimizer.step()
        means.append(loss.item())
    assert log[0]["loss"] == pytest.approx(statistics.mean(means), abs=1e-5)
    # A weight moves by up to 1.5e-3. Adam magnifies the rounding of a gradient that is near zero.
    torch.testing.assert_close(weights[1], model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.ray
def test_a_resumed_run_is_the_same(agent, groups, run):
    log, _, weights, folder = run
    stopped = folder / "stopped"
    assert [untimed(each) for each in agent.train(*groups, options(agent, stopped))] == log[2:]
    torch.testing.assert_close(dict(groups[1].weights()), weights[-1], rtol=0, atol=0)
    assert Checkpoints(stopped).steps == [2, 4]


@pytest.mark.ray
def test_a_killed_sandbox_costs_only_its_own_games_a_retry(agent, groups, ranks_of_games, tmp_path):
    generators, learner, episode = groups
    gateway, _, sandboxes, tokenizer, seed = episode.args
    before, tries, lost, victims = [pid for pid, _ in sandboxes.state()], Counter(), {}, []

    def rank_of(game):
        return int((ranks_of_games / str(game)).read_text())

    class Killing:
        """A tokenizer that kills the sandbox of game 10 in the middle of that game."""

        def __getattr__(self, name):
            return getattr(tokenizer, name)

        def decode(self, reply, **options):
            if not victims:
                victims.append(rank_of(10))
                os.kill(before[victims[0]], signal.SIGKILL)
            return tokenizer.decode(reply, **options)

    async def counted(game):
        tries[game] += 1
        reader = Killing() if game == 10 else tokenizer
        try:
            return await agent.play(gateway, generators, sandboxes, reader, seed, game)
        except WorkerDiedError as error:
            lost[game] = list(error.ranks)
            raise

    log = list(agent.train(generators, learner, counted, options(agent, tmp_path, steps=2)))
    # Sessions go to each rank in turn. One that had not yet reached the worker has lost nothing.
    assert 10 in lost and all(game % 2 == 0 and ranks == victims for game, ranks in lost.items())
    assert [tries[game] for game in range(2 * BATCH)] == [
        1 + (game in lost) for game in range(2 * BATCH)
    ]
    assert sum(metrics.get("stream/retries", 0) for metrics in log) == len(lost)
    after, open_games = zip(*sandboxes.state())
    assert [rank for rank in (0, 1) if after[rank] != before[rank]] == victims
    assert open_games == (0, 0)
