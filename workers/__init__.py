"""Ready-made roles for PPO and GRPO. The modules behind these names are private."""

from workers.models import ModelSpec
from workers.reward import AsyncReward, Reward
from workers.roles import Actor, Critic, Generator, Reference, UpdateSettings

__all__ = [
    "Actor",
    "AsyncReward",
    "Critic",
    "Generator",
    "ModelSpec",
    "Reference",
    "Reward",
    "UpdateSettings",
]
