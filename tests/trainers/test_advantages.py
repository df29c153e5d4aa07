import pytest
import torch

from dataproto import DataProto
from trainers.advantages import advantages_of, gae, group_relative, whiten
from trainers.config import Config


def test_gae_matches_values_worked_by_hand():
    values = torch.tensor([[0.5, 0.25, 1.0], [1.0, 2.0, float("nan")]])
    mask = torch.tensor([[True, True, True], [True, True, False]])
    advantages, returns = gae(torch.tensor([2.0, 1.0]), values, mask, gamma=0.5, lam=0.5)
    # Surprises are [-0.375, 0.25, 1] and [0, -1]; each adds a quarter of the advantage after it.
    assert advantages.tolist() == [[-0.25, 0.5, 1.0], [-0.25, -1.0, 0.0]]
    assert returns.tolist() == [[0.25, 0.75, 2.0], [0.75, 1.0, 0.0]]


def test_whitening_ignores_what_is_masked():
    assert whiten(torch.tensor([1.0, 5, 99]), torch.tensor([True, True, False])).tolist() == [
        -1,
        1,
        0,
    ]


def test_a_group_is_found_wherever_its_rows_are_and_equal_rewards_give_zero():
    scores, groups = torch.tensor([0.1, 3, 0.1, 7, 0.1]), torch.tensor([4, 9, 4, 9, 4])
    advantages = group_relative(scores, groups, torch.tensor([[True, False]] * 5))
    assert advantages[:, 0].tolist() == pytest.approx([0, -1, 0, 1, 0], abs=0)
    assert not advantages[:, 1].any()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0.1 + 0.2 - 0.3, 0.0], [0, 0]), ([1e-5, 0.0], [1, -1]), ([1.0, 1.00001], [-1, 1])],
)
def test_rounding_gives_no_advantage_and_a_small_real_gap_counts_in_full(scores, expected):
    found = group_relative(torch.tensor(scores), torch.zeros(2), torch.ones(2, 1, dtype=torch.bool))
    assert found[:, 0].tolist() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_failed_response_has_no_advantage_and_moves_no_other(algorithm):
    tensors = {
        "scores": torch.tensor([1.0, -9, 3, -9]),
        "group": torch.tensor([0, 0, 0, 1]),
        "values": torch.full((4, 1), 0.5),
        "response_mask": torch.ones(4, 1, dtype=torch.bool),
    }
    texts = [{"reward/failure": "an extra of the user's"}, {"fallback": "-9"}] * 2
    found = advantages_of(DataProto(tensors, {"reward_texts": texts}), Config(algorithm=algorithm))
    assert found.batch["advantages"].flatten().tolist() == [-1, 0, 1, 0]
    if algorithm == "ppo":
        assert found.batch["returns"].flatten().tolist() == [1, 0.5, 3, 0.5]
