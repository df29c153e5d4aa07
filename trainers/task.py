"""What is learned: the prompts in each unit of the stream, the held-out ones, and the reward."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dataproto import DataProto
from trainers.config import Config
from trainers.examples import Encoder, Example
from trainers.prompts import Row, read_prompts
from trainers.reward_file import RewardFile
from workers import Reward

_HELD_OUT_ONE_IN, _MIN_TO_HOLD_OUT, _MAX_HELD_OUT = 10, 20, 128
_MAX_SOURCES = 1000  # the labels that a metric may have
_SHUFFLE, _SAMPLE, _HOLD_OUT = range(3)  # independent streams of one seed


class Task:
    """A unit depends on the seed and its number alone, so resuming needs no other state."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config = config
        keys, file, other = config.prompt_key, config.prompts, config.validation_prompts
        rows = read_prompts(file, keys) if file else reversal_prompts()
        held_out = read_prompts(other, keys) if other else {}
        self.reward = RewardFile(config.reward) if config.reward else reversal_reward
        encoder = Encoder(config, Reward(self.reward), say)
        self.training, self.held_out = encoder.encode(rows), encoder.encode(held_out)
        distinct = list(dict.fromkeys(example.text for example in self.training))
        if shared := len({example.text for example in self.held_out}.intersection(distinct)):
            say(f"{shared} of the validation prompts are also training prompts.")
        if not held_out and config.validate_every and len(distinct) >= _MIN_TO_HOLD_OUT:
            count = min(len(distinct) // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)
            chosen = {
                distinct[i] for i in self._random(_HOLD_OUT).permutation(len(distinct))[:count]
            }
            self.held_out = [example for example in self.training if example.text in chosen]
            self.training = [example for example in self.training if example.text not in chosen]
        sources = {str(each.row.get("data_source")) for each in (*self.training, *self.held_out)}
        self.reward_by = "data_source" if len(sources) <= _MAX_SOURCES else None
        if not self.reward_by:
            say(f"There are over {_MAX_SOURCES} data sources, so the reward is not logged by them.")
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests of what a resumed run must share with the run so far."""
        parts = self.training, self.held_out
        return {
            "prompts": _digest([[example.row for example in part] for part in parts]),
            "tokens": _digest([_digest(example.tokens) for part in parts for example in part]),
            "reward": getattr(self.reward, "fingerprint", "built in"),
        }

    def unit(self, number: int) -> DataProto:
        """The next prompts of an endless run of shuffled passes, each repeated for GRPO."""
        count, repeats = self._config.prompts_per_unit, self._config.responses_per_prompt
        groups = torch.arange(number * count, (number + 1) * count).repeat_interleave(repeats)
        places = (divmod(group, len(self.training)) for group in groups.tolist())
        examples = [self.training[self._order(epoch)[place]] for epoch, place in places]
        batch = self._batch_of(examples, self._random(_SAMPLE, number + 1))
        batch.batch["group"] = groups
        return batch

    def validation_batch(self) -> DataProto:
        """Always with the same noise, so that two steps differ only by their weights."""
        return self._batch_of(self.held_out, self._random(_SAMPLE, 0))

    def _shuffled(self, epoch: int) -> np.ndarray:
        return self._random(_SHUFFLE, epoch).permutation(len(self.training))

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


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()


def reversal_prompts() -> dict[str, Row]:
    """The built-in task: write three digits backwards."""
    numbers = map("".join, itertools.product("0123456789", repeat=3))
    return {f"{n}=": Row(prompt=f"{n}=", answer=n[::-1]) for n in numbers}


def reversal_reward(prompt: str, response: str, row: dict[str, Any]) -> dict[str, float]:
    """The share of the answer's digits that are in their place."""
    right = sum(given == wanted for given, wanted in zip(response, row["answer"]))
    return {"score": right / len(row["answer"]), "exact": response == row["answer"]}
