"""The role that scores responses with a user's function."""

import asyncio
import copy
import inspect
import itertools
import numbers
import random
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final

import numpy as np
import torch

from controller import Dispatch, Worker, register
from dataproto import DataProto, DataProtoError, Metrics
from workers.reward_arguments import (
    VERL_NAMES,
    Case,
    check_trl_columns,
    ground_truth,
    is_trls,
    signature_of,
    trl_arguments,
    verl_arguments,
    verl_keywords,
)

RewardFunction = Callable[..., Any]
_SUMMARIES: Final = ("mean", "std", "min", "max")
_LARGEST = torch.finfo(torch.float32).max
_COLUMNS = ("prompt", "response", "row", "seed")


class Reward(Worker):
    """Scores each response with `function`, which may be `async`.

    A function with verl's parameters (`solution_str`, and any of `data_source`, `ground_truth` and
    `extra_info`) gets them by name. One in TRL's form, `function(completions, **kwargs)`, gets
    lists and returns a list of results. Any other is called as `function(prompt, response, row)`.
    A result is a number, or a dict in which `score` is that number and the other items are extras.

    `by` names a column of the rows, such as `data_source`, to report the mean score by. `extra`
    names a numeric extra that every result has, to be returned as the column `reward/EXTRA`.

    >>> reward = Reward(lambda solution_str, ground_truth: solution_str == ground_truth)
    >>> rows = {"prompt": ["1+1="], "response": ["2"], "row": [{"answer": "2"}], "seed": [0]}
    >>> reward.score(DataProto(None, rows)).batch["scores"]
    tensor([1.])

    `prompt` is the text that the model saw, and `row` a copy of the prompt's row. The response is
    the text as the model wrote it, without the token that ended it.

    In verl's form, `ground_truth` is the row's `reward_model.ground_truth`, or else its
    `ground_truth`, `answer` or `solution`, as it is. A row with none is refused. `data_source` and
    `extra_info` are those columns, or else None and an empty dict.

    In TRL's form, one call gets whole groups of a batch. It may ask for `prompts`, `completions`,
    `completion_ids`, any column, `log_extra` and `log_metric`, but not `trainer_state`. Where a
    prompt is messages, its completion is a list of one message. A result of None is a failure.

    An extra cannot be named `mean`, `std`, `min` or `max`. The function may use a process pool with
    any start method. Seeding holds up to an `async` function's first `await`, and in TRL's form for
    one number of workers.
    """

    def __init__(
        self, function: RewardFunction, by: str | None = None, extra: str | None = None
    ) -> None:
        self.function, self._by, self._extra = function, by, extra
        self._takes_lists = is_trls(function)
        self._keywords = [] if self._takes_lists else verl_keywords(function)
        # One loop for all calls, since a function's clients and locks are bound to their first.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def review(self, row: Mapping[str, Any]) -> list[str]:
        """What a user should know of how `row` reaches the function. Raises if it cannot."""
        if self._takes_lists:
            check_trl_columns(self.function, row)
            return []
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

    @register(Dispatch.DP_COMPUTE_PROTO, columns=_COLUMNS, copy=False)
    def score(self, data: DataProto) -> DataProto:
        """Score rows of `prompt`, `response`, `row` and `seed`.

        The global random generators are seeded for each call, from `seed` and the number of failed
        tries. An `async` function runs on all of a rank's rows at once. TRL's `completion_ids` are
        None, unless the option `columns` adds `responses` and `response_mask`.

        Returns the float32 column `scores`, and `reward_texts`: for each row, a dict of the extras
        that are not numbers. The others are the metrics `reward/KEY`, each a mean, beside the
        score's own `reward/mean`, `std`, `min` and `max`, and `reward/mean/by/LABEL`.
        """
        cases, metrics = _cases(data), Metrics()
        with metrics.timer("time/reward"):
            calls = self._calls(cases)
            returned = [self._call(call) for call in calls]
            if any(map(inspect.isawaitable, returned)):
                returned = self._runner.run(_await_all(self.function, calls, returned))
        return self._scored(data, cases, self._results(cases, returned), metrics)

    def fall_back(self, data: DataProto, score: float, reason: str) -> DataProto:
        """What `score` would return if the function gave every row this score.

        It is for the `fallback` of a queue. `reason` becomes the text extra `reward/failure`, and
        the column of `extra` is NaN.
        """
        result = _checked(cases := _cases(data), {"score": score, "failure": reason})
        return self._scored(data, cases, [result] * len(data), Metrics())

    def _calls(self, cases: list[Case]) -> list[list[Case]]:
        """The cases of each call of the function."""
        return [cases] if self._takes_lists and cases else [[case] for case in cases]

    def _call(self, cases: list[Case]) -> Any:
        args: tuple[Any, ...] = ()
        if self._takes_lists:
            keywords = trl_arguments(self.function, cases)
        else:
            [case] = cases
            row = copy.deepcopy(case.row)  # The rows of a prompt share it, and it may be changed.
            if not (keywords := verl_arguments(self._keywords, case.response, row)):
                args = case.prompt, case.response, row
        with _running(self.function, cases):
            return self.function(*args, **keywords)

    def _results(self, cases: list[Case], returned: list[Any]) -> list[dict[str, Any]]:
        """A checked result for each case, from what the calls returned."""
        if self._takes_lists and cases:
            [listed] = returned
            returned = listed.tolist() if hasattr(listed, "tolist") else listed
            if not isinstance(returned, list | tuple) or len(returned) != len(cases):
                raise _error(cases, f"returned {reprlib.repr(listed)}, not a list of {len(cases)}")
        results = [_checked([case], result, case.logged) for case, result in zip(cases, returned)]
        for case, result in zip(cases, results):
            if self._extra and not _is_finite(result.get(self._extra)):
                found = reprlib.repr(result)
                raise _error([case], f"returned {found}, with no finite number {self._extra!r}")
        return results

    def _scored(
        self, data: DataProto, cases: list[Case], results: list[dict[str, Any]], metrics: Metrics
    ) -> DataProto:
        real = data.row_mask.cpu().numpy()
        scores = np.array([float(result["score"]) for result in results])
        extras = [
            _record_extras(r, metrics if kept else Metrics()) for r, kept in zip(results, real)
        ]
        texts = np.array(extras, dtype=object)
        labels = [case.row.get(self._by) if self._by else None for case in cases]
        has_label = np.array([label not in (None, "") for label in labels], dtype=bool) & real
        if has_label.any():
            names = [str(label) for label in itertools.compress(labels, has_label)]
            metrics.add("reward/mean", scores[has_label], reduce="mean", by=names)
        for kind in _SUMMARIES:
            metrics.add(
                f"reward/{kind}", scores[real & ~has_label if kind == "mean" else real], reduce=kind
            )
        tensors = {"scores": torch.tensor(scores, dtype=torch.float32)}
        if self._extra:
            column = [float(result.get(self._extra, "nan")) for result in results]
            tensors[f"reward/{self._extra}"] = torch.tensor(column, dtype=torch.float32)
        return DataProto(tensors, {"reward_texts": texts}, metrics=metrics)


class AsyncReward(Reward):
    """A `Reward` for an `async` function, in which each row is a piece of a queue.

    So a row can time out or be retried alone, while a worker still awaits many rows at once.

    ```python
    scores = judge.score.options(timeout=30, retries=2)(responses)
    ```
    """

    @register(Dispatch.queue(rows=1, slots=256), columns=_COLUMNS, copy=False)
    async def score(self, data: DataProto) -> DataProto:  # type: ignore[override]
        """As `Reward.score`, but with no `time/reward`, since the rows' times overlap."""
        calls = self._calls(cases := _cases(data))
        returned = await _await_all(self.function, calls, [self._call(call) for call in calls])
        return self._scored(data, cases, self._results(cases, returned), Metrics())


# This is no method of `Reward`, since any async method, even a private one, makes Ray run all of a
# worker's calls in an event loop. Neither `score` nor the user's function could then run a loop.
async def _await_all(
    function: RewardFunction, calls: list[list[Case]], returned: list[Any]
) -> list[Any]:
    async def finish(cases: list[Case], result: Any) -> Any:
        with _running(function, cases):
            return await result if inspect.isawaitable(result) else result

    # All finish before one raises, so that none is left on the loop for the next call.
    finished = await asyncio.gather(*map(finish, calls, returned), return_exceptions=True)
    for each in finished:
        if isinstance(each, DataProtoError):
            raise each
    return finished


@contextmanager
def _running(function: RewardFunction, cases: list[Case]) -> Iterator[None]:
    # So that a function which draws random numbers gives the same on any rank, and on resume.
    for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_with(int(cases[0].seed))
    try:
        yield
    except (Exception, SystemExit) as error:
        where = _line_in(function, error)
        raise _error(cases, f"raised {type(error).__name__}: {error} ({where})") from error


def _error(cases: Sequence[Case], problem: str) -> DataProtoError:
    first = f"the prompt {cases[0].prompt[:80]!r} and the response {cases[0].response[:80]!r}"
    others = f", or one of the {len(cases) - 1} after it" if len(cases) > 1 else ""
    return DataProtoError(f"The reward function {problem}, for {first}{others}.")


def _cases(data: DataProto) -> list[Case]:
    tokens: list[list[int] | None] = [None] * len(data)
    if data.batch is not None and "responses" in data.batch:
        responses, mask = data.batch["responses"], data.batch["response_mask"].bool()
        tokens = [response[kept].tolist() for response, kept in zip(responses, mask)]
    prompts, responses, rows, seeds = (data.non_tensor_batch[key] for key in _COLUMNS)
    if tries := data.failed_tries:  # The same numbers could make the function fail again.
        seeds = [np.random.SeedSequence([int(seed), tries]).generate_state(1)[0] for seed in seeds]
    return list(map(Case, prompts, responses, rows, seeds, tokens, ({} for _ in tokens)))


def _checked(cases: list[Case], result: Any, logged: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The result as a dict of its score and its extras."""
    items = {**logged, **(result if isinstance(result, Mapping) else {"score": result})}
    if not _is_finite(items.get("score")):
        wanted = "a finite number or a dict with 'score'"
        raise _error(cases, f"returned {reprlib.repr(result)}, not {wanted}")
    if taken := items.keys() & _SUMMARIES:
        raise _error(cases, f"returned the keys {taken}, which the score's own metrics use")
    return items


def _is_finite(value: Any) -> bool:
    number: Any = value.item() if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(number, numbers.Real)
    return is_number and abs(number) <= _LARGEST


def _record_extras(
    result: Mapping[str, Any], metrics: Metrics, prefix: str = "reward/"
) -> dict[str, str]:
    """Add the numbers to `metrics`, and return the rest as text."""
    texts: dict[str, str] = {}
    for name, value in result.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            texts |= _record_extras(value, metrics, f"{key}/")
        elif key != "reward/score":
            try:  # An extra is a mean, whatever its name.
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
