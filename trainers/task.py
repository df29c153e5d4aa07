"""What is learned: the prompts in each step's batch, the held-out ones, and the reward."""

import functools
import hashlib
import importlib.util
import inspect
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dataproto import DataProto, DataProtoError
from trainers.config import Config
from trainers.prompts import Row, read_prompts
from workers import ModelSpec

_HELD_OUT_ONE_IN, _MIN_TO_HOLD_OUT, _MAX_HELD_OUT = 10, 20, 128
_SHUFFLE, _SAMPLE, _HOLD_OUT = range(3)  # independent streams of one seed


class Example(NamedTuple):
    text: str
    tokens: list[int]
    row: Row


class Task:
    """A step's batch depends on the seed and the step alone, so resuming needs no other state."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        rows = read_prompts(config.prompts) if config.prompts else reversal_prompts()
        held_out = read_prompts(config.validation_prompts) if config.validation_prompts else {}
        self.reward = RewardFile(config.reward) if config.reward else reversal_reward
        self.reward_fingerprint = getattr(self.reward, "fingerprint", "built in")
        self._tokenizer = ModelSpec(config.model).tokenizer()
        self.training, self.held_out = self._encoded(rows), self._encoded(held_out)
        distinct = list(dict.fromkeys(example.text for example in self.training))
        if not held_out and config.validate_every and len(distinct) >= _MIN_TO_HOLD_OUT:
            count = min(len(distinct) // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)
            chosen = {
                distinct[i] for i in self._random(_HOLD_OUT).permutation(len(distinct))[:count]
            }
            self.held_out = [example for example in self.training if example.text in chosen]
            self.training = [example for example in self.training if example.text not in chosen]

    @functools.cached_property
    def fingerprint(self) -> str:
        rows = [[example.row for example in part] for part in (self.training, self.held_out)]
        return hashlib.sha256(json.dumps(rows, default=repr).encode()).hexdigest()

    def batch(self, step: int) -> DataProto:
        """The next prompts of an endless run of shuffled passes, each repeated for GRPO."""
        repeats = self._config.group_size if self._config.algorithm == "grpo" else 1
        count = self._config.batch_size // repeats
        places = [divmod(i, len(self.training)) for i in range((step - 1) * count, step * count)]
        passes = {number for number, _ in places}
        order = {n: self._random(_SHUFFLE, n).permutation(len(self.training)) for n in passes}
        examples = [self.training[order[n][place]] for n, place in places for _ in range(repeats)]
        batch = self._batch_of(examples, self._random(_SAMPLE, step))
        batch.batch["group"] = torch.arange(len(examples)) // repeats
        return batch

    def validation_batch(self) -> DataProto:
        """Always with the same noise, so that two steps differ only by their weights."""
        return self._batch_of(self.held_out, self._random(_SAMPLE, 0))

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._config.seed, *stream])

    def _batch_of(self, examples: Sequence[Example], random: np.random.Generator) -> DataProto:
        lengths = torch.tensor([len(example.tokens) for example in examples])
        width, shape = int(lengths.max()), (len(examples), self._config.response_tokens)
        return DataProto.from_single_dict(
            {
                "prompt_ids": torch.tensor(
                    [[0] * (width - len(e.tokens)) + e.tokens for e in examples]
                ),
                "prompt_mask": torch.arange(width) >= width - lengths[:, None],
                "noise": torch.from_numpy(random.random(shape, dtype=np.float32)),
                "seed": random.integers(2**32, size=len(examples)),
                "prompt": [example.text for example in examples],
                "row": [example.row for example in examples],
            }
        )

    def _encoded(self, rows: dict[str, Row]) -> list[Example]:
        config, tokenizer = self._config, self._tokenizer
        if config.response_tokens >= tokenizer.context:
            raise DataProtoError(
                f"response_tokens = {config.response_tokens} leaves no room for a prompt: the "
                f"model takes {tokenizer.context} tokens."
            )
        limit = min(tokenizer.context - config.response_tokens, config.max_prompt_tokens or 2**62)
        if not tokenizer.has_chat_template and any(
            type(r["prompt"]) is list for r in rows.values()
        ):
            self._say("The model has no chat template, so messages are joined as plain text.")
        examples = {}
        for place, row in rows.items():
            try:
                examples[place] = Example(*tokenizer.encode(row["prompt"]), row)
            except Exception as error:  # A chat template may raise anything.
                raise DataProtoError(f"{place}: cannot tokenize the prompt: {error}") from error
            if not examples[place].tokens:
                raise DataProtoError(
                    f"{place}: the prompt has no tokens. Is it empty, or does the model's folder "
                    "lack its tokenizer?"
                )
        overlong = [place for place, example in examples.items() if len(example.tokens) > limit]
        if overlong:
            found = (
                f"{len(overlong)} of {len(rows)} prompts are too long, over {limit} tokens; the "
                f"first has {len(examples[overlong[0]].tokens)} ({overlong[0]})."
            )
            if not config.skip_overlong or len(overlong) == len(rows):
                raise DataProtoError(f"{found} Shorten them, or set skip_overlong = true.")
            self._say(f"{found} They are left out.")
        return [example for example in examples.values() if len(example.tokens) <= limit]


class RewardFile:
    """`file.py:function`. It is pickled as the file's text, which each worker then runs."""

    def __init__(self, target: str, source: bytes | None = None) -> None:
        file, _, name = target.rpartition(":")
        if not file or not name.isidentifier():
            raise DataProtoError(f"The reward must be given as file.py:function, not {target!r}.")
        self._target, self._source = target, Path(file).read_bytes() if source is None else source
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("_reward", None))
        module.__file__, sys.modules["_reward"] = file, module
        sys.path.append(str(Path(file).parent))  # for the modules beside it
        try:
            exec(compile(self._source, file, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise DataProtoError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
        if not callable(function := getattr(module, name, None)):
            names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            raise DataProtoError(f"{file} has no function {name!r}. It has {names}.")
        try:
            inspect.signature(function).bind("prompt", "response", {})
        except TypeError:
            raise DataProtoError(f"{target} must take (prompt, response, row).") from None
        self.__wrapped__ = function
        self.fingerprint = hashlib.sha256(name.encode() + self._source).hexdigest()

    def __call__(self, prompt: str, response: str, row: dict[str, Any]) -> Any:
        return self.__wrapped__(prompt, response, row)

    def __reduce__(self) -> tuple[Any, ...]:
        return RewardFile, (self._target, self._source)


def reversal_prompts() -> dict[str, Row]:
    """The built-in task: write three digits backwards."""
    numbers = map("".join, itertools.product("0123456789", repeat=3))
    return {f"{n}=": Row(prompt=f"{n}=", answer=n[::-1]) for n in numbers}


def reversal_reward(prompt: str, response: str, row: dict[str, Any]) -> dict[str, float]:
    """The share of the answer's digits that are in their place."""
    right = sum(given == wanted for given, wanted in zip(response, row["answer"]))
    return {"score": right / len(row["answer"]), "exact": response == row["answer"]}
