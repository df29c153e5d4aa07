import asyncio
import json
import time

import pytest

from controller import Stream, WorkerGroup, session, status
from controller.backends import folding
from controller.backends.stacks import IDLE
from controller.errors import name_ranges
from dataproto import DataProtoError
from tests.controller.backends.watching import eventually
from tests.controller.diagnosis.stuck import Generator, Learner, blocked, meanwhile
from tests.controller.engine import prompts, rows
from tests.controller.probe import echo
from tests.controller.scheduling.held import Held


def nothing(worker, *args):
    pass


def of(group, **options):
    [found] = json.loads(json.dumps(status(group, **options).as_dict()))["groups"]
    return found


def frame(function, file="train.py"):
    return f'  File "{file}", line 1, in {function}\n    {function}()'


@pytest.fixture
def learner():
    with WorkerGroup(Learner, 2, backend="local") as group:
        yield group


def test_each_call_that_is_not_sent_says_what_it_waits_for(learner):
    with WorkerGroup(Generator, 1, backend="local") as generator, Held(generator), Held(learner):
        scores = learner.score.submit(echo, rows(3))
        learner.update.submit(nothing)
        generator.load.submit(scores)
        assert [(c["method"], c["ranks"], c["waits_for"]) for c in of(learner)["calls"]] == [
            ("score", [0, 1], "a free slot"),
            ("update", [], "an earlier call of Learner.score"),
        ]
        [load] = of(generator)["calls"]
        assert load["waits_for"] == "the result of Learner.score"
        assert load["behind"] == [of(learner)["calls"][0]["id"]]
        assert "s for the result of Learner.score" in str(status())
        assert "Learner:" not in str(status(generator))


def test_a_calls_time_on_a_rank_leaves_out_its_wait_behind_an_earlier_one(learner):
    with Held(learner) as held:
        learner.update.submit(nothing)
        learner.update.submit(nothing)
        assert len(held.ranks) == 2
        time.sleep(0.1)
        before = time.monotonic()
        held.finish(0)
        first, second = of(learner)["ranks"]
        assert first["running"][0]["seconds"] <= time.monotonic() - before
        assert second["running"][0]["seconds"] >= 0.1
        assert (first["queued"], second["queued"]) == ([], ["update"])
        assert "update, then update\n" in str(status(learner))


def test_stacks_are_taken_only_when_asked_for(learner):
    with meanwhile(learner.update, blocked):
        eventually(lambda: "in blocked" in str(status(learner, stacks=True)))
        busy, idle = of(learner, stacks=True)["stacks"]
        assert (busy["ranks"], idle) == ([0], {"ranks": [1], "stack": IDLE})
        assert busy["stack"].splitlines()[0].endswith("in update")
        assert of(learner)["stacks"] == []


def test_a_stream_says_which_unit_it_needs_and_where_that_is(learner):
    def produce(prompt):
        return learner.score.submit(echo, prompt)

    with Held(learner), Stream(prompts(9), produce, batch_size=1, ahead=5) as stream:
        stream._top_up()
        [found] = status(stream).as_dict()["streams"]
        assert [unit["number"] for unit in found["units"]] == [0, 1, 2, 3, 4, 5]
        assert found["units"][0]["where"] == "is in Learner.score, which is on rank 0"
        assert found["units"][2]["where"] == "is in Learner.score, which waits for a free slot"
        assert "It needs unit 0 next" in str(status()) and __file__ in found["made_at"]
    assert found["made_at"] not in str(status())


def test_an_episode_may_ask(learner):
    async def episode(prompt):
        await asyncio.sleep(0)
        with session(learner):
            prompt.meta_info["status"] = str(status(stacks=True))
        return prompt

    with Stream(prompts(1), episode, batch_size=1) as stream:
        text = next(stream).get().meta_info["status"]
    assert f"a session of {__file__}" in text and "in episode" in text


def test_a_closed_group_says_so_and_anything_else_is_refused(learner):
    learner.close()
    assert str(status(learner, stacks=True)) == "Learner is closed."
    for wrong in (True, None, learner.update, Learner):
        with pytest.raises(DataProtoError, match="status takes groups and streams"):
            status(wrong)


def test_a_thousand_ranks_fit_one_screen(stalls, monkeypatch):
    deep = "\n".join(frame(f"layer_{n}") for n in range(40))
    stacks = dict.fromkeys(range(1000), f"{deep}\n{frame('all_reduce', 'torch/distributed/c.py')}")
    stacks |= {rank: f"{deep}\n{frame(f'odd_{rank // 20}')}" for rank in range(0, 400, 10)}
    stacks[617] = f"{frame('update')}\n{deep}\n{frame('next_batch')}"
    stalls.after(0)
    with WorkerGroup(Learner, 1000, backend="local") as group, Held(group):
        backend = group._runtime.scheduler.backend
        monkeypatch.setattr(backend, "stacks", lambda ranks, _: {r: stacks[r] for r in ranks})
        update = group.update.submit(nothing)
        for _ in range(20):
            group.score.submit(echo, rows(1))
        found = status(group, stacks=True)
        assert len(str(found).splitlines()) <= 40 and "0-999" in str(found)
        assert max(map(len, str(found).splitlines())) <= 100
        [whole] = found.as_dict()["groups"]
        assert (len(whole["ranks"]), len(whole["calls"])) == (1000, 21)
        assert {r: each["stack"] for each in whole["stacks"] for r in each["ranks"]} == stacks

        monkeypatch.setattr(backend, "serve_next", lambda wait: False)
        stalls.after(0.1)
        with meanwhile(
            pytest.raises,
            Exception,
            update.get,
            release=lambda: group.__exit__(None, KeyError(), None),
        ):
            first, text = stalls.next()
            stalls.after(0)
        monkeypatch.undo()
    assert first.endswith("Learner.update is on ranks 0-999.") and "rank 617:" in text
    assert text.index("in update\n") < text.index("in next_batch") < text.index("in all_reduce")


def test_the_odd_stack_comes_first_even_in_a_tie():
    waits = frame("all_reduce", "torch/distributed/distributed_c10d.py")
    stacks = {0: IDLE, 1: waits, 2: frame("load"), 3: frame("load"), 4: "Its process is dead."}
    assert [each.ranks for each in folding.fold(stacks)] == [[4], [2, 3], [1], [0]]
    assert name_ranges([4, 0, 1, 2, 7, 8]) == "ranks 0-2, 4, 7-8"
    assert name_ranges(range(0, 20, 2)) == "ranks 0, 2, 4, 6, 8, 10 and 4 more"


def test_a_long_stack_loses_the_frames_of_packages_before_the_users():
    installed = [frame(f"inner_{n}", "/usr/lib/python3.11/site-packages/x.py") for n in range(20)]
    stack = "\n".join([frame("update"), *installed[:10], frame("read_shard"), *installed[10:]])
    assert folding.shortened(stack, 8).splitlines() == [
        *frame("update").splitlines(),
        "  ... 10 more ...",
        *frame("read_shard").splitlines(),
        "  ... 9 more ...",
        *installed[-1].splitlines(),
    ]
    tasks = "\n".join(f"{count} tasks wait at:\n{stack}" for count in range(2, 12))
    headings = [line for line in folding.shortened(tasks, 16).splitlines() if line[0] != " "]
    assert headings == ["2 tasks wait at:", "3 tasks wait at:", "and 8 more"]
