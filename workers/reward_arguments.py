"""How a reward function is called: as verl does, as TRL does, or as `f(prompt, response, row)`."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dataproto import DataProtoError

VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRUTH_COLUMNS = ("ground_truth", "answer", "solution")  # for a row that is not in verl's layout
_TRL_NAMES = ("prompts", "completions", "completion_ids", "log_extra", "log_metric")


class Case(NamedTuple):
    """One response to score."""

    prompt: str
    response: str
    row: Mapping[str, Any]
    seed: int
    tokens: list[int] | None  # the response's, if the batch has them
    logged: dict[str, Any]  # the extras that a function in TRL's form reports through callbacks


def is_trls(function: Callable[..., Any]) -> bool:
    """Whether the function has TRL's form, in which one call scores a list of responses."""
    signature = signature_of(function)
    is_named_so = "completions" in signature.parameters
    is_ours = _binds(signature, "prompt", "response", "row") and not _takes_any(signature)
    return is_named_so and not is_ours and "solution_str" not in signature.parameters


def trl_arguments(function: Callable[..., Any], cases: Sequence[Case]) -> dict[str, Any]:
    """A list for each column, in which a row that lacks the column has None."""

    def log_extra(name: str, values: Sequence[Any]) -> None:
        for case, value in zip(cases, values, strict=True):
            case.logged[name] = value

    signature, rows = signature_of(function), [copy.deepcopy(case.row) for case in cases]
    names = [*signature.parameters, *(name for row in rows for name in row)]
    columns = [name for name in names if name != "prompt" and any(name in row for row in rows)]
    prompts = [row.get("prompt", case.prompt) for row, case in zip(rows, cases)]
    values = {name: [row.get(name) for row in rows] for name in columns} | {
        "prompts": prompts,
        "completions": [
            [{"role": "assistant", "content": case.response}]
            if isinstance(prompt, list)
            else case.response
            for prompt, case in zip(prompts, cases)
        ],
        "completion_ids": [case.tokens for case in cases],
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * len(cases)),
    }
    return {k: v for k, v in values.items() if k in signature.parameters or _takes_any(signature)}


def check_trl_columns(function: Callable[..., Any], row: Mapping[str, Any]) -> None:
    for name, each in signature_of(function).parameters.items():
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        is_given = name in _TRL_NAMES or (name in row and name != "prompt")
        if each.default is each.empty and not is_variadic and not is_given:
            raise DataProtoError(
                f"The reward function takes {name!r}, which is none of {_TRL_NAMES} or of the "
                "row's other columns. Add that column, or give the parameter a default."
            )


def verl_keywords(function: Callable[..., Any]) -> list[str]:
    """Those of verl's keywords that the function takes; none if it is called in our way."""
    signature = signature_of(function)
    keywords = [n for n in VERL_NAMES if _takes_any(signature) or n in signature.parameters]
    is_ours = _binds(signature, "prompt", "response", "row")
    is_verls = "solution_str" in keywords and _binds(signature, **dict.fromkeys(keywords))
    if is_verls and ("solution_str" in signature.parameters or not is_ours):
        return keywords
    if not is_ours:
        raise DataProtoError(
            f"The reward function takes {signature}. It must take (prompt, response, row), or "
            f"verl's ({', '.join(VERL_NAMES)}) or TRL's (completions, **kwargs) by those names."
        )
    return []


def verl_arguments(keywords: list[str], response: str, row: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        "data_source": row.get("data_source"),
        "solution_str": response,
        "ground_truth": ground_truth(row)[1] if "ground_truth" in keywords else None,
        "extra_info": row.get("extra_info") or {},
    }
    return {name: values[name] for name in keywords}


def ground_truth(row: Mapping[str, Any]) -> tuple[str, Any]:
    """The column that holds the row's ground truth, and its value."""
    if isinstance(row.get("reward_model"), Mapping):
        return "reward_model", row["reward_model"].get("ground_truth")
    for column in _TRUTH_COLUMNS:
        if row.get(column) is not None:
            return column, row[column]
    raise DataProtoError(
        "The reward function takes ground_truth, but the row has no reward_model.ground_truth, and "
        f"none of the columns {_TRUTH_COLUMNS}. Add one, or write it as f(prompt, response, row)."
    )


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A compiled function may have none.
        return inspect.signature(lambda prompt, response, row: None)


def _takes_any(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _binds(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
