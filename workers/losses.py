"""PPO's losses, one number a token."""

import torch
from torch import Tensor


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped surrogate objective, negated."""
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no credit for moving further than `clip` from `old`."""
    clipped = old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) from sampled tokens that is never negative."""
    log_ratio = (reference - log_probs).clamp(max=10)  # exp() of one rare token would swamp all.
    return log_ratio.exp() - 1 - log_ratio
