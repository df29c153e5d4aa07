import math

import pytest
import torch

from workers.losses import kl_estimate, policy_loss, value_loss


def test_policy_loss_clips_only_what_would_gain():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]), torch.tensor([2.0, -2, 2, -2, 1])
    loss = policy_loss(ratios.log() - 1, torch.full((5,), -1.0), advantages, clip=0.2)
    assert loss.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6, -1.1])


def test_value_loss_takes_the_worse_of_clipped_and_plain():
    values, returns = torch.tensor([1.0, 1.0, 0.1]), torch.tensor([1.0, -1.0, 1.1])
    loss = value_loss(values, torch.zeros(3), returns, clip=0.2)
    assert loss.tolist() == pytest.approx([0.5 * 0.8**2, 0.5 * 2**2, 0.5])


def test_kl_estimate_averages_to_the_true_kl():
    policy, reference = torch.tensor([0.25, 0.75]), torch.tensor([0.5, 0.5])
    expectation = (policy * kl_estimate(policy.log(), reference.log())).sum()
    assert float(expectation) == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))
