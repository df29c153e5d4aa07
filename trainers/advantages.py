"""Advantages. They are worked out on the driver, which sees every row of the batch."""

import torch
from torch import Tensor

from dataproto import DataProto
from trainers.config import Config
from trainers.scoring import scored_rows

_ROUNDING = 1e-6  # A smaller spread is an artefact, as between 0.1 + 0.2 - 0.3 and 0.


def advantages_of(data: DataProto, config: Config) -> DataProto:
    """The column `advantages`, and for PPO the critic's `returns`.

    A row whose reward failed says nothing of its response. It has no advantage, moves no other
    row's, and leaves the critic's values as they are.
    """
    scores, mask, scored = data.batch["scores"], data.batch["response_mask"], scored_rows(data)
    if config.algorithm == "ppo":
        values = data.batch["values"]
        advantages, returns = gae(scores, values, mask, config.gamma, config.lam)
        advantages = whiten(advantages, mask & scored[:, None])
        returns = torch.where(scored[:, None], returns, values)
        targets = DataProto({"advantages": advantages, "returns": returns})
    else:
        advantages = group_relative(scores, data.batch["group"], mask & scored[:, None])
        targets = DataProto({"advantages": advantages})
    targets.metrics.add("advantages/nonzero", targets.batch["advantages"] != 0, mask=mask)
    return targets


def are_equal(values: Tensor) -> bool:
    return not len(values) or bool(values.double().max() - values.double().min() < _ROUNDING)


def gae(
    scores: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, when each row's score is the reward of its last unmasked token."""
    values = torch.where(mask, values, 0)
    rewards = scores[:, None] * (mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True)))
    advantages = torch.zeros_like(values)
    advantage = next_value = torch.zeros_like(scores)
    for place in reversed(range(values.shape[1])):
        surprise = rewards[:, place] + gamma * next_value - values[:, place]
        advantages[:, place] = advantage = surprise + gamma * lam * advantage
        next_value = values[:, place]
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit variance over the unmasked values; zeros if they are all equal."""
    kept = values[mask].double()
    if are_equal(kept):
        return torch.zeros_like(values)
    return torch.where(mask, (values.double() - kept.mean()) / kept.std(correction=0), 0).to(values)


def group_relative(scores: Tensor, groups: Tensor, mask: Tensor) -> Tensor:
    """GRPO: each token gets its row's score, whitened among its group's unmasked rows."""
    advantages = sum(whiten(scores, (groups == group) & mask.any(-1)) for group in groups.unique())
    return torch.as_tensor(advantages)[:, None] * mask
