"""How a reward function is called: with verl's keywords, or as `f(prompt, response, row)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from dataproto import DataProtoError

VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRUTH_COLUMNS = ("ground_truth", "answer", "solution")  # for a row that is not in verl's layout


def verl_keywords(function: Callable[..., Any]) -> list[str]:
    """Those of verl's keywords that the function takes; none if it is called in our way."""
    signature = signature_of(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    keywords = [name for name in VERL_NAMES if takes_any or name in signature.parameters]
    is_ours = _binds(signature, "prompt", "response", "row")
    is_verls = "solution_str" in keywords and _binds(signature, **dict.fromkeys(keywords))
    if is_verls and ("solution_str" in signature.parameters or not is_ours):
        return keywords
    if not is_ours:
        raise DataProtoError(
            f"The reward function takes {signature}. It must take (prompt, response, row), or "
            f"verl's ({', '.join(VERL_NAMES)}) by those names."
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


def _binds(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
