"""The role that scores responses with a user's function."""

import asyncio
import copy
import inspect
import itertools
import numbers
import random
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

import numpy as np
import torch

from controller import Dispatch, Worker, register
from dataproto import DataProto, DataProtoError, Metrics
from workers.reward_arguments import (
    VERL_NAMES,
    ground_truth,
    signature_of,
    verl_arguments,
    verl_keywords,
)

RewardFunction = Callable[..., Any]
_SUMMARIES: Final = ("mean", "std", "min", "max")
_LARGEST = torch.finfo(torch.float32).max


class _Case(NamedTuple):
    prompt: str
    response: str
    row: Mapping[str, Any]
    seed: int

    def error(self, problem: str) -> DataProtoError:
        case = f"for the prompt {self.prompt[:80]!r} and the response {self.response[:80]!r}"
        return DataProtoError(f"The reward function {problem}, {case}.")


class Reward(Worker):
    """Scores each response with `function`, which may be `async`.

    A function with verl's parameters (`solution_str`, and any of `data_source`, `ground_truth` and
    `extra_info`) gets them by name. Any other is called as `function(prompt, response, row)`. It
    returns a number, or a dict in which `score` is that number and the other items are extras.
    `by` names a column of the rows, such as `data_source`, to report the mean score by.

    >>> reward = Reward(lambda solution_str, ground_truth: solution_str == ground_truth)
    >>> rows = {"prompt": ["1+1="], "response": ["2"], "row": [{"answer": "2"}], "seed": [0]}
    >>> reward.score(DataProto(None, rows)).batch["scores"]
    tensor([1.])
    """

    def __init__(self, function: RewardFunction, by: str | None = None) -> None:
        self.function, self._keywords, self._by = function, verl_keywords(function), by
        # One loop for all calls, since a function's clients and locks are bound to their first.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def review(self, row: Mapping[str, Any]) -> list[str]:
        """What a user should know of how `row` reaches the function. Raises if it cannot."""
        remarks = []
        if "ground_truth" in self._keywords:
            column, truth = ground_truth(row)
            if column != "reward_model":
                remarks.append(f"The reward's ground_truth is the column {column!r}")
            elif truth is None:
                remarks.append("The reward's ground_truth is None")
        if "data_source" in self._keywords and row.get("data_source") is None:
            remarks.append("The reward's data_source is None, for lack of that column")
        first_three = list(signature_of(self.function).parameters)[:3]
        if not self._keywords and set(first_three) & set(VERL_NAMES):
            remarks.append(
                f"The reward's ({', '.join(first_three)}) get the prompt, the response and the "
                f"row. To get verl's arguments, name them ({', '.join(VERL_NAMES)})"
            )
        return remarks

    @register(Dispatch.DP_COMPUTE_PROTO, columns=_Case._fields, copy=False)
    def score(self, data: DataProto) -> DataProto:
        """Score rows of `prompt`, `response`, `row` and `seed`.

        The global random generators are seeded with `seed` for each row. An `async` function
        runs on all of a rank's rows at once.

        Returns the float32 column `scores`, and `reward_texts`: for each row, a dict of the extras
        that are not numbers. The others are the metrics `reward/KEY`, each a mean, beside the
        score's own `reward/mean`, `std`, `min` and `max`, and `reward/mean/by/LABEL`.
        """
        cases, metrics = _cases(data), Metrics()
        with metrics.timer("time/reward"):
            results = [self._call(case) for case in cases]
            if any(map(inspect.isawaitable, results)):
                results = self._runner.run(_await_all(self.function, cases, results))
        return self._scored(cases, results, metrics)

    def fall_back(self, data: DataProto, score: float, reason: str) -> DataProto:
        """What `score` would return if the function gave every row this score.

        It is for the `fallback` of a queue. `reason` becomes the text extra `reward/failure`.
        """
        return self._scored(
            _cases(data), [{"score": score, "failure": reason}] * len(data), Metrics()
        )

    def _scored(self, cases: list[_Case], results: list[Any], metrics: Metrics) -> DataProto:
        scores = np.array([_score(case, result) for case, result in zip(cases, results)])
        texts = np.array([_record_extras(result, metrics) for result in results], dtype=object)
        labels = [case.row.get(self._by) if self._by else None for case in cases]
        has_label = np.array([label not in (None, "") for label in labels], dtype=bool)
        if has_label.any():
            names = [str(label) for label in itertools.compress(labels, has_label)]
            metrics.add("reward/mean", scores[has_label], reduce="mean", by=names)
        for kind in _SUMMARIES:
            metrics.add(
                f"reward/{kind}", scores[~has_label] if kind == "mean" else scores, reduce=kind
            )
        tensors = {"scores": torch.tensor(scores, dtype=torch.float32)}
        return DataProto(tensors, {"reward_texts": texts}, metrics=metrics)

    def _call(self, case: _Case) -> Any:
        row = copy.deepcopy(case.row)  # The rows of one prompt share it, and it may be changed.
        keywords = verl_arguments(self._keywords, case.response, row)
        with _running(self.function, case):
            if keywords:
                return self.function(**keywords)
            return self.function(case.prompt, case.response, row)


class AsyncReward(Reward):
    """A `Reward` for an `async` function, in which each row is a piece of a queue.

    So a row can time out or be retried alone, while a worker still awaits many rows at once.

    ```python
    scores = judge.score.options(timeout=30, retries=2)(responses)
    ```
    """

    @register(Dispatch.queue(rows=1, slots=256), columns=_Case._fields, copy=False)
    async def score(self, data: DataProto) -> DataProto:  # type: ignore[override]
        """As `Reward.score`, but with no `time/reward`, since the rows' times overlap."""
        cases = _cases(data)
        results = await _await_all(self.function, cases, [self._call(case) for case in cases])
        return self._scored(cases, results, Metrics())


# This is no method of `Reward`, since any async method, even a private one, makes Ray run all of a
# worker's calls in an event loop. Neither `score` nor the user's function could then run a loop.
async def _await_all(function: RewardFunction, cases: list[_Case], results: list[Any]) -> list[Any]:
    async def finish(case: _Case, result: Any) -> Any:
        with _running(function, case):
            return await result if inspect.isawaitable(result) else result

    # All finish before one raises, so that none is left on the loop for the next call.
    finished = await asyncio.gather(*map(finish, cases, results), return_exceptions=True)
    for each in finished:
        if isinstance(each, DataProtoError):
            raise each
    return finished


@contextmanager
def _running(function: RewardFunction, case: _Case) -> Iterator[None]:
    # So that a function which draws random numbers gives the same on any rank, and on resume.
    for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_with(int(case.seed))
    try:
        yield
    except (Exception, SystemExit) as error:
        where = _line_in(function, error)
        raise case.error(f"raised {type(error).__name__}: {error} ({where})") from error


def _cases(data: DataProto) -> list[_Case]:
    return list(map(_Case, *(data.non_tensor_batch[key] for key in _Case._fields)))


def _score(case: _Case, result: Any) -> float:
    score: Any = result.get("score") if isinstance(result, Mapping) else result
    score = score.item() if getattr(score, "ndim", None) == 0 else score
    is_number = isinstance(score, numbers.Real)
    if not (is_number and abs(score) <= _LARGEST):
        wanted = "a finite number or a dict with 'score'"
        raise case.error(f"returned {reprlib.repr(result)}, not {wanted}")
    if isinstance(result, Mapping) and (taken := result.keys() & _SUMMARIES):
        raise case.error(f"returned the keys {taken}, which the score's own metrics use")
    return float(score)


def _record_extras(result: Any, metrics: Metrics, prefix: str = "reward/") -> dict[str, str]:
    """Add the numbers to `metrics`, and return the rest as text."""
    texts: dict[str, str] = {}
    for name, value in result.items() if isinstance(result, Mapping) else ():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            texts |= _record_extras(value, metrics, f"{key}/")
        elif key != "reward/score":
            try:  # The kind is declared, or a name such as hit_max_length would choose it.
                metrics.add(key, list(Metrics({key: value}).get(key, ())), reduce="mean")
            except DataProtoError:
                texts[key] = str(value)
    return texts


def _line_in(function: RewardFunction, error: BaseException) -> str:
    """Where the error arose in the function's own file, and not in a library that it called."""
    frames = traceback.extract_tb(error.__traceback__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    frame = ([each for each in frames if code and each.filename == code.co_filename] or frames)[-1]
    return f"{frame.filename}:{frame.lineno}"
