"""Ready-made roles for PPO and GRPO. The modules behind these names are private."""

from workers.models import ModelSpec
from workers.reward import Reward
from workers.roles import Actor, Critic, Reference, UpdateSettings

__all__ = ["Actor", "Critic", "ModelSpec", "Reference", "Reward", "UpdateSettings"]
