import asyncio
import doctest
import math

import numpy as np
import pytest
import torch

import workers
from controller import Dispatch, WorkerError, WorkerGroup, register
from dataproto import DataProto, DataProtoError, pad_dataproto_to_divisor, reduce_metrics
from workers import Actor, Critic, ModelSpec, Reward, UpdateSettings, process_group
from workers.learner import Learner

ARGS = ModelSpec(seed=1), UpdateSettings(kl_coef=0.1, entropy_coef=0.01, clip=0.2), 2


class Both(Actor):
    """An actor with a critic beside it, so that one group of three tests both."""

    def __init__(self, *args):
        super().__init__(*args)
        self.critic = Critic(*args)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def update_critic(self, data):
        return self.critic.update(data)

    @register(Dispatch.ONE_TO_ALL)
    def sum_in_a_new_group(self):
        total = torch.tensor(self.rank + 1)
        torch.distributed.all_reduce(total, group=torch.distributed.new_group())
        return int(total)

    @register(Dispatch.ONE_TO_ALL)
    def has_store(self):
        return process_group._file().exists()

    @register(Dispatch.ONE_TO_ALL)
    def weights(self):
        parameters = [*self.learner._parameters, *self.critic.learner._parameters]
        return torch.cat([parameter.detach().flatten() for parameter in parameters])


def rollout(rows):
    random = torch.Generator().manual_seed(rows)

    def lengths(width):
        return torch.arange(width) < torch.randint(1, width + 1, (rows, 1), generator=random)

    numbers = {
        key: torch.randn(rows, 5, generator=random) for key in ("advantages", "values", "returns")
    }
    return DataProto(
        {
            "prompt_ids": torch.randint(256, (rows, 4), generator=random),
            "prompt_mask": lengths(4).flip(1),
            "responses": torch.randint(10, (rows, 5), generator=random),
            "response_mask": lengths(5),
            "old_log_probs": torch.full((rows, 5), -2.2),
            "ref_log_probs": torch.full((rows, 5), -2.5),
            "noise": torch.rand(rows, 5, generator=random),
            **numbers,
        }
    )


@pytest.mark.ray
def test_one_rank_and_three_with_uneven_shards_learn_the_same():
    with (
        WorkerGroup(Both, 1, args=ARGS, backend="local") as one,
        WorkerGroup(Both, 3, args=ARGS) as three,
    ):
        assert three.has_store() == [True] * 3
        assert three.sum_in_a_new_group() == [6] * 3
        [before] = one.weights()
        for rows in (7, 2):  # shards of 3, 2, 2; then of 1, 1, 0
            for method in ("update", "update_critic"):
                alone, shared = (
                    reduce_metrics(getattr(g, method)(rollout(rows)).metrics) for g in (one, three)
                )
                for key in (key for key in alone if not key.startswith("time/")):
                    assert shared[key] == pytest.approx(alone[key], rel=1e-4), key
        [alone], shared = one.weights(), three.weights()
        assert all(torch.equal(weights, shared[0]) for weights in shared)
        assert (alone - before).abs().max() > 1e-3
        assert (alone - shared[0]).abs().max() < 5e-5
        texts = [g.generate(rollout(7)).non_tensor_batch["response"].tolist() for g in (one, three)]
        assert texts[0] == texts[1]
        three.finish()
        assert three.has_store() == [False] * 3


def test_prompts_that_a_join_has_padded_on_the_right_score_the_same():
    actor, data, wider = Actor(*ARGS), rollout(5), rollout(5)
    for key in ("prompt_ids", "prompt_mask"):
        wider.batch[key] = torch.nn.functional.pad(wider.batch[key], (0, 3))
    found, wanted = (actor.log_probs(each).batch["old_log_probs"] for each in (wider, data))
    assert torch.allclose(found, wanted, atol=1e-5)


def test_an_update_takes_the_token_count_from_the_driver(monkeypatch):
    data, counts = rollout(7), []
    monkeypatch.setattr(Learner, "step", lambda self, parts, loss, tokens, _: counts.append(tokens))
    monkeypatch.setattr(process_group, "join", lambda device: None)  # A collective would raise.
    for role in (Actor, Critic):
        with WorkerGroup(role, 2, args=ARGS, backend="local") as group:
            group.update(data)
    assert counts == [data.batch["response_mask"].sum()] * 4


def test_a_second_rank_on_a_gpu_is_refused(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"))
    process_group.claim_gpu(store, 0, "GPU-a")
    process_group.claim_gpu(store, 1, "GPU-b")
    with pytest.raises(DataProtoError, match="Ranks 1 and 2 are on one GPU"):
        process_group.claim_gpu(store, 2, "GPU-b")


@pytest.mark.parametrize("pretrained", [False, True])
def test_sampled_log_probs_match_a_plain_pass_over_each_unpadded_row(pretrained, tiny_gpt2):
    spec = ModelSpec(str(tiny_gpt2) if pretrained else None)
    data = rollout(12).select(["prompt_ids", "prompt_mask", "noise"])
    data.batch["prompt_ids"] %= 8
    actor = Actor(spec, UpdateSettings())
    data.union(actor.generate(data))
    mask, sampled = data.batch["response_mask"], data.batch["old_log_probs"]
    assert torch.allclose(
        actor.log_probs(data).batch["old_log_probs"][mask], sampled[mask], atol=1e-5
    )
    assert mask.all() != pretrained  # Only that one has a token that ends a response.
    for row in (item.batch for item in data):
        response = row["responses"][row["response_mask"]]
        tokens = torch.cat([row["prompt_ids"][row["prompt_mask"]], response])[None, :-1]
        logits = actor.model.logits(tokens, torch.ones_like(tokens).bool(), len(response))[0]
        expected = logits.log_softmax(-1)[range(len(response)), response]
        assert torch.allclose(row["old_log_probs"][: len(response)], expected, atol=1e-5)
    assert reduce_metrics(data.metrics)["tokens"] == data.batch["prompt_mask"].sum() + mask.sum()


def score(function, row=None, backend="local"):
    data = DataProto(
        None,
        {
            "prompt": ["p"] * 3,
            "response": ["a", "bb", "cccccc"],
            "row": [row or {}] * 3,
            "seed": [0, 1, 2],
        },
    )
    with WorkerGroup(Reward, 2, args=(function,), backend=backend) as group:
        return group.score(data)


def test_a_rewards_other_keys_become_metrics():
    out = score(lambda prompt, response, row: {"score": len(response), "long": len(response) > 2})
    reduced = reduce_metrics(out.metrics)
    assert out.batch["scores"].tolist() == [1, 2, 6]
    assert (reduced["reward/mean"], reduced["reward/long"]) == (3, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    "result",
    [None, math.nan, "1", {"reward": 1}, {"score": 1, "mean": 2}, 1e300],
)
def test_a_reward_that_is_no_number_raises(result):
    with pytest.raises(WorkerError, match="The reward function returned"):
        score(lambda prompt, response, row: result)


def test_extras_are_means_whatever_their_name_and_text_stays_with_its_row():
    def reward(prompt, response, row):
        is_long = len(response) > 2
        deep = {"min_gap": np.float32(len(response)), "why": ["a"]}
        return {"score": 1, "hit_max_length": is_long, "said": response, "in": deep, "no": None}

    out = score(reward)
    reduced = reduce_metrics(out.metrics)
    assert (reduced["reward/hit_max_length"], reduced["reward/in/min_gap"]) == (1 / 3, 3)
    assert out.non_tensor_batch["reward_texts"].tolist() == [
        {"reward/said": said, "reward/in/why": "['a']"} for said in ("a", "bb", "cccccc")
    ]


VERL_ROW = {"data_source": "s", "reward_model": {"ground_truth": "bb"}, "extra_info": {"n": 7}}


@pytest.mark.parametrize(
    "function",
    [
        lambda data_source, solution_str, ground_truth, extra_info=None: (
            (data_source, solution_str, extra_info) == ("s", ground_truth, {"n": 7})
        ),
        lambda ground_truth, solution_str, method="strict": solution_str == ground_truth,
        lambda solution_str, **rest: solution_str == rest["ground_truth"],
        lambda **given: given["solution_str"] == given["ground_truth"],
        lambda prompt, solution_str, row: solution_str == row["reward_model"]["ground_truth"],
        lambda *args, **kwargs: args[:2] == ("p", "bb"),
    ],
)
def test_verls_parameters_are_known_by_their_names(function):
    assert score(function, VERL_ROW).batch["scores"].tolist() == [0, 1, 0]


def trl_style(completions, answer, log_extra, log_metric, **kwargs):
    log_extra("said", completions)
    log_metric("level", 7)
    return [len(text) * times for text, times in zip(completions, answer)]


async def async_trl_style(prompts, completions, answer, **kwargs):
    return np.array(trl_style(completions, answer, **kwargs))


@pytest.mark.parametrize("function", [trl_style, async_trl_style])
def test_a_reward_in_trls_form_gets_lists(function):
    out = score(function, {"answer": 2})
    assert out.batch["scores"].tolist() == [2, 4, 12]
    assert reduce_metrics(out.metrics)["reward/level"] == 7
    assert out.non_tensor_batch["reward_texts"][1] == {"reward/said": "bb"}


def test_trls_completions_are_messages_if_the_prompt_is():
    def reward(prompts, completions, **kwargs):
        return [
            prompt == chat and completion == [{"role": "assistant", "content": "bb"}]
            for prompt, completion in zip(prompts, completions)
        ]

    chat = [{"role": "user", "content": "p"}]
    assert score(reward, {"prompt": chat}).batch["scores"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("result", [1.0, [1.0] * 4, [None, 1.0], "ab"])
def test_a_reward_in_trls_form_must_return_a_number_for_each_response(result):
    with pytest.raises(WorkerError, match="The reward function returned"):
        score(lambda completions, **kwargs: result)


def test_a_row_that_lacks_a_column_of_a_reward_in_trls_form_is_refused():
    assert Reward(trl_style).review({"answer": None}) == []
    with pytest.raises(DataProtoError, match="takes 'answer'"):
        Reward(trl_style).review({"solution": 1})


def test_an_async_reward_runs_a_ranks_rows_at_once_on_one_loop():
    meeting = asyncio.Barrier(2)

    async def reward(prompt, response, row):
        await asyncio.wait_for(meeting.wait(), 10)
        return 1 / len(response)

    role, rows = Reward(reward), {"prompt": ["p"] * 2, "row": [{}] * 2, "seed": [0, 1]}
    with pytest.raises(DataProtoError, match="raised ZeroDivisionError.*the response ''"):
        role.score(DataProto(None, {**rows, "response": ["", "a"]}))
    out = role.score(DataProto(None, {**rows, "response": ["a", "bb"]}))
    assert out.batch["scores"].tolist() == [1, 0.5]


def test_a_reward_may_be_awaited_or_run_a_loop_of_its_own(backend):
    def reward(prompt, response, row):
        waiting = asyncio.sleep(0, len(response))
        return asyncio.run(waiting) if response == "a" else waiting

    assert score(reward, backend=backend).batch["scores"].tolist() == [1, 2, 6]


@pytest.mark.parametrize("module", [workers.models, workers.reward, workers.roles])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_filler_changes_no_roles_numbers():
    def numbers(data):
        actor, reward = Actor(*ARGS), Reward(lambda p, r, row: {"score": len(r), "x": len(r)})
        outs = actor.generate(data), actor.update(data), reward.score(data)
        reduced = reduce_metrics([out.metrics for out in outs])
        return {key: value for key, value in reduced.items() if not key.startswith("time/")}

    texts = {"prompt": ["p"] * 3, "response": ["a", "bb", "cccc"], "row": [{}] * 3, "seed": [0] * 3}
    data = rollout(3).union(DataProto(None, texts))
    assert numbers(pad_dataproto_to_divisor(data, 5)[0]) == pytest.approx(numbers(data), rel=1e-4)
