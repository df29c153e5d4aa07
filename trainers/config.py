"""Every setting of a run, and its default."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Config:
    """The defaults suit the built-in model. `help.py` says what each setting does."""

    model: str | None = None
    prompts: str | None = None
    validation_prompts: str | None = None
    prompt_key: list[str] | None = None
    chat: bool = False
    reward: str | None = None
    algorithm: Literal["ppo", "grpo"] = "ppo"
    seed: int = 0
    steps: int = 60

    batch_size: int = 256
    group_size: int = 8
    response_tokens: int = 3
    temperature: float = 1.0
    max_prompt_tokens: int | None = None
    skip_overlong: bool = False

    ahead: int = 0
    max_staleness: int | None = None
    filter_groups: bool = False
    filter_key: str | None = None

    lr: float = 2e-3
    critic_lr: float = 2e-3
    epochs: int = 2
    clip: float = 0.2
    value_clip: float = 0.5
    kl_coef: float = 0.002
    entropy_coef: float = 0.05
    gamma: float = 1.0
    lam: float = 1.0
    max_grad_norm: float = 1.0

    backend: Literal["ray", "local"] = "ray"
    workers: int = 2
    gpus: float = 0.0
    micro_batch_size: int = 256
    timeout: float | None = None
    max_restarts: int = 3
    reward_timeout: float | None = None
    reward_retries: int = 0
    reward_fallback: float | None = None

    log_every: int = 1
    validate_every: int = 10
    patience: int | None = None
    checkpoint_every: int = 10
    tensorboard: bool = False
    wandb_project: str | None = None

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size if self.algorithm == "grpo" else 1

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size // self.responses_per_prompt

    @property
    def prompts_per_unit(self) -> int:
        """Each unit costs a few calls, so prompts go singly only if the stream picks among them."""
        may_overtake = (self.max_staleness or 0) > self.ahead
        return 1 if self.filter_groups or may_overtake else self.prompts_per_step


PRETRAINED_DEFAULTS: dict[str, Any] = {
    "steps": 30,
    "batch_size": 16,
    "group_size": 4,
    "response_tokens": 16,
    "lr": 5e-5,
    "critic_lr": 2e-5,
    "epochs": 1,
    "kl_coef": 0.01,
    "entropy_coef": 0.0,
    "micro_batch_size": 8,
}
# These may change on --resume, as they say where and how long to run, and not what is learned.
RESUMABLE = {
    *("steps", "backend", "workers", "gpus", "micro_batch_size", "timeout", "max_restarts"),
    *("log_every", "validate_every", "patience", "checkpoint_every", "tensorboard"),
    *("reward_timeout", "reward_retries", "reward_fallback"),
    *("wandb_project", "prompts", "validation_prompts", "reward"),  # Files may have moved.
}
CHOICES = {"algorithm": ("ppo", "grpo"), "backend": ("ray", "local")}
