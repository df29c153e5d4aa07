"""Every setting of a run, from its defaults, a TOML file and the command line."""

import dataclasses
import difflib
import math
import tomllib
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dataproto import DataProtoError
from trainers.text import read_text


@dataclass(frozen=True)
class Config:
    """The defaults suit the built-in model. `docs/training.md` says what each setting does."""

    model: str | None = None
    prompts: str | None = None
    validation_prompts: str | None = None
    reward: str | None = None
    algorithm: str = "ppo"
    seed: int = 0
    steps: int = 60

    batch_size: int = 256
    group_size: int = 8
    response_tokens: int = 3
    max_prompt_tokens: int | None = None
    skip_overlong: bool = False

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

    backend: str = "ray"
    workers: int = 2
    gpus: float = 0.0
    micro_batch_size: int = 256
    timeout: float | None = None
    max_restarts: int = 3

    log_every: int = 1
    validate_every: int = 10
    patience: int | None = None
    checkpoint_every: int = 10
    tensorboard: bool = False
    wandb_project: str | None = None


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
    *("wandb_project", "prompts", "validation_prompts", "reward"),  # Files may have moved.
}
_CHOICES = {"algorithm": ("ppo", "grpo"), "backend": ("ray", "local")}
_MAY_BE_ZERO = {
    *("seed", "kl_coef", "entropy_coef", "gamma", "lam", "gpus", "max_restarts", "patience"),
    "validate_every",
}
_AT_MOST = {"gamma": 1, "lam": 1, "gpus": 1, "seed": 2**63 - 1}


def read_toml(path: str) -> dict[str, Any]:
    try:
        settings = tomllib.loads(read_text(Path(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataProtoError(f"{path} is not valid TOML: {error}.") from None
    spelled = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    if len(spelled) < len(settings):
        raise DataProtoError(f"{path} gives one setting twice, in two spellings. Keep one.")
    return spelled


def make_config(given: dict[str, Any], resumed: dict[str, Any] | None = None) -> Config:
    """Defaults, then the settings of the run that is resumed, then the given ones."""
    given = {name: _checked(name, value) for name, value in given.items()}
    for name in ("model", "prompts", "validation_prompts", "reward"):
        if given.get(name) and (name != "model" or Path(given[name]).expanduser().is_dir()):
            given[name] = str(Path(given[name]).expanduser().absolute())
    for name in sorted(given.keys() & (resumed or {}).keys() - RESUMABLE):
        # A model may have moved, and `Run` checks that it is the same.
        if resumed and given[name] != resumed[name] and not (name == "model" and resumed[name]):
            raise DataProtoError(
                f"Cannot resume with {name} = {given[name]!r}: the run has {resumed[name]!r}. "
                "Leave that setting out, or start a new run."
            )
    settings = {name: _checked(name, value) for name, value in (resumed or {}).items()} | given
    config = Config(**((PRETRAINED_DEFAULTS if settings.get("model") else {}) | settings))
    if config.prompts and not config.reward:
        raise DataProtoError("--prompts needs --reward file.py:function to score the responses.")
    if config.algorithm == "grpo" and (
        config.group_size < 2 or config.batch_size % config.group_size
    ):
        raise DataProtoError(
            f"GRPO needs a group_size of 2 or more that divides batch_size; they are "
            f"{config.group_size} and {config.batch_size}."
        )
    return config


def _checked(name: str, value: Any) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(Config)}
    if name in ("out", "resume"):
        raise DataProtoError(f"{name} is no setting of a run. Give --{name} on the command line.")
    if name not in types:
        close = difflib.get_close_matches(name, types, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(types)}."
        raise DataProtoError(f"There is no setting {name!r}. {hint}")
    allowed: Any = typing.get_args(types[name]) or (types[name],)
    value = float(value) if type(value) is int and float in allowed else value
    if type(value) not in allowed:
        raise DataProtoError(f"{name} must be of type {allowed[0].__name__}, not {value!r}.")
    if name in _CHOICES and (value := value.lower()) not in _CHOICES[name]:
        raise DataProtoError(f"{name} must be {' or '.join(_CHOICES[name])}, not {value!r}.")
    if type(value) in (int, float):
        if not 0 <= value < math.inf or (value == 0 and name not in _MAY_BE_ZERO):
            least = "0 or more" if name in _MAY_BE_ZERO else "more than 0"
            raise DataProtoError(f"{name} must be {least}, not {value!r}.")
        if value > _AT_MOST.get(name, math.inf):
            raise DataProtoError(f"{name} must be at most {_AT_MOST[name]}, not {value!r}.")
    return value
