"""The role that scores responses with a user's function."""

import copy
import inspect
import math
import numbers
import random
import reprlib
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from controller import Dispatch, Worker, register
from dataproto import DataProto, DataProtoError, Metrics

RewardFunction = Callable[[str, str, dict[str, Any]], float | Mapping[str, float]]


class Reward(Worker):
    """`function(prompt, response, row)` gives a number, or a dict of `score` and other metrics."""

    def __init__(self, function: RewardFunction) -> None:
        self.function = function

    @register(Dispatch.DP_COMPUTE_PROTO, columns=("prompt", "response", "row", "seed"), copy=False)
    def score(self, data: DataProto) -> DataProto:
        out, scores = DataProto(), []
        columns = (data.non_tensor_batch[key] for key in ("prompt", "response", "row", "seed"))
        with out.metrics.timer("time/reward"):
            for prompt, response, row, seed in zip(*columns):
                score, others = self._judge(prompt, response, row, int(seed))
                scores.append(score)
                out.metrics.merge(others, prefix="reward/")
        for kind in ("mean", "std", "min", "max"):
            out.metrics.add(f"reward/{kind}", scores, reduce=kind)
        return out.union(DataProto({"scores": torch.tensor(scores, dtype=torch.float32)}))

    def _judge(self, prompt: str, response: str, row: Any, seed: int) -> tuple[float, Metrics]:
        # So that a function which draws random numbers gives the same on any rank, and on resume.
        for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed_with(seed)
        try:
            # Rows of one prompt share their `row`, which the function may change.
            result = self.function(prompt, response, copy.deepcopy(row))
        except (Exception, SystemExit) as error:
            problem = f"raised {type(error).__name__}: {error} ({_line_in(self.function, error)})"
            raise _error(problem, prompt, response) from error
        others = dict(result) if isinstance(result, Mapping) else {"score": result}
        score: Any = others.pop("score", None)
        score = score.item() if getattr(score, "ndim", None) == 0 else score
        if not isinstance(score, numbers.Real) or not math.isfinite(score):
            problem = f"returned {reprlib.repr(result)}, not a finite number or a dict with 'score'"
            raise _error(problem, prompt, response)
        if taken := others.keys() & {"mean", "std", "min", "max"}:
            raise _error(f"returned the keys {taken}, which the score's own use", prompt, response)
        try:
            return float(score), Metrics(others)
        except DataProtoError as error:
            problem = f"returned {reprlib.repr(others)} beside 'score', where only numbers can go"
            raise _error(problem, prompt, response) from error


def _line_in(function: RewardFunction, error: BaseException) -> str:
    """Where the error arose in the function's own file, and not in a library that it called."""
    frames = traceback.extract_tb(error.__traceback__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    frame = ([each for each in frames if code and each.filename == code.co_filename] or frames)[-1]
    return f"{frame.filename}:{frame.lineno}"


def _error(problem: str, prompt: str, response: str) -> DataProtoError:
    case = f"for the prompt {prompt[:80]!r} and the response {response[:80]!r}"
    return DataProtoError(f"The reward function {problem}, {case}.")
