"""Make a checked `Config` from a TOML file, the command line and the run that is resumed."""

import dataclasses
import difflib
import os
import tomllib
import typing
from pathlib import Path
from typing import Any

from dataproto import DataProtoError
from trainers.config import CHOICES, PRETRAINED_DEFAULTS, RESUMABLE, Config
from trainers.text import read_text

_MAY_BE_ZERO = {
    *("seed", "kl_coef", "entropy_coef", "gamma", "lam", "gpus", "max_restarts", "patience"),
    *("validate_every", "ahead", "max_staleness", "reward_retries"),
}
_LARGEST = {int: 2**63 - 1, float: 1e30}  # what a tensor holds
_AT_MOST = {
    **dict.fromkeys(["gamma", "lam", "gpus"], 1),
    **dict.fromkeys(["batch_size", "response_tokens"], 2**20),
    "workers": 2**12,
    "ahead": 64,
}


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(Path(path))
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataProtoError(f"{path} is not valid TOML: {error}.") from None
    spelled = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    if len(spelled) < len(settings):
        raise DataProtoError(f"{path} gives one setting twice, in two spellings. Keep one.")
    return spelled


def make_config(given: dict[str, Any], resumed: dict[str, Any] | None = None) -> Config:
    """Defaults, then the settings of the run that is resumed, then the given ones."""
    given = {name: _checked(name, value) for name, value in given.items()}
    for name in ("model", "prompts", "validation_prompts", "reward"):
        if given.get(name) and (name != "model" or os.path.isdir(os.path.expanduser(given[name]))):
            given[name] = str(Path(os.path.expanduser(given[name])).absolute())
    if resumed:  # A setting that is newer than the run had its default there.
        resumed = dataclasses.asdict(Config()) | resumed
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
    if config.prompt_key and not (config.prompts or config.validation_prompts):
        raise DataProtoError("--prompt-key names a column of a file. Give that with --prompts.")
    if config.algorithm == "grpo" and (
        config.group_size < 2 or config.batch_size % config.group_size
    ):
        raise DataProtoError(
            f"GRPO needs a group_size of 2 or more that divides batch_size; they are "
            f"{config.group_size} and {config.batch_size}."
        )
    if config.filter_groups and config.algorithm != "grpo":
        raise DataProtoError("filter_groups compares a prompt's responses. Set algorithm = grpo.")
    if config.filter_key and not config.filter_groups:
        raise DataProtoError("filter_key says what filter_groups compares. Set that too.")
    if config.max_staleness is not None and config.max_staleness < config.ahead:
        raise DataProtoError(
            f"max_staleness must be at least ahead, {config.ahead}, not {config.max_staleness}."
        )
    if config.max_staleness and not config.ahead:
        raise DataProtoError("With ahead = 0 nothing is stale. Raise it, or drop max_staleness.")
    return config


def _checked(name: str, value: Any) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(Config)}
    if name in ("out", "resume"):
        raise DataProtoError(f"{name} is no setting of a run. Give --{name} on the command line.")
    if name not in types:
        close = difflib.get_close_matches(name, types, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(types)}."
        raise DataProtoError(f"There is no setting {name!r}. {hint}")
    if name == "prompt_key" and value is not None:
        return [_of_type(name, key, (str,)) for key in (value if type(value) is list else [value])]
    allowed = (str,) if name in CHOICES else typing.get_args(types[name]) or (types[name],)
    value = _of_type(name, value, allowed)
    if name in CHOICES and (value := value.lower()) not in CHOICES[name]:
        raise DataProtoError(f"{name} must be {' or '.join(CHOICES[name])}, not {value!r}.")
    if name == "reward_fallback":
        if not abs(value or 0) <= _LARGEST[float]:
            raise DataProtoError(f"{name} must be a score within 1e30 of 0, not {value!r}.")
    elif type(value) in _LARGEST:
        if not (value > 0 or (value == 0 and name in _MAY_BE_ZERO)):
            least = "0 or more" if name in _MAY_BE_ZERO else "more than 0"
            raise DataProtoError(f"{name} must be {least}, not {value!r}.")
        if value > (most := _AT_MOST.get(name, _LARGEST[type(value)])):
            raise DataProtoError(f"{name} must be at most {most}.")
    return value


def _of_type(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if type(value) is int and float in allowed:
        return float(value) if value.bit_length() < 1000 else value  # The range is checked next.
    if type(value) not in allowed:
        raise DataProtoError(f"{name} must be of type {allowed[0].__name__}, not {value!r}.")
    if type(value) is str and "\0" in value:
        raise DataProtoError(f"{name} holds a zero byte: {value!r}. In TOML, put a path in '...'.")
    return value
