"""Checks of what users hand to the container."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from dataproto import columns
from dataproto.columns import children
from dataproto.errors import DataProtoError, MissingKeyError


def as_batch(tensors: Any) -> TensorDictBase | None:
    """A `TensorDict` as it is, or one made of a mapping of tensors."""
    if tensors is None or isinstance(tensors, TensorDictBase):
        return tensors
    if not isinstance(tensors, Mapping):
        raise DataProtoError(
            f"batch must be a TensorDict or a dict of tensors, not a {type(tensors).__name__}."
        )
    found, lengths = {}, {}
    for name, column in tensors.items():
        if not all(isinstance(part, str) for part in (name if type(name) is tuple else [name])):
            raise DataProtoError(f"A column's name must be a string, not {name!r}.")
        if isinstance(column, Mapping) and not isinstance(column, TensorDictBase):
            column = as_batch(column)
            if column is None:
                continue
        elif not isinstance(column, Tensor | TensorDictBase):
            raise _not_a_tensor(name, column)
        if isinstance(column, Tensor) and column.layout not in (torch.strided, torch.jagged):
            raise DataProtoError(f"Column {name!r} is sparse. Call to_dense() on it.")
        if not column.dim():
            raise _no_rows(name)
        found[name], lengths[name] = column, column.size(0)
    return TensorDict(found, batch_size=[_common(lengths)]) if found else None


def checked_length(batch: TensorDictBase | None, non_tensors: dict[str, Any]) -> int:
    """The number of rows, after checking the columns and turning lists into arrays."""
    length = None
    if batch is not None:
        size = batch.batch_size
        if len(size) != 1:
            raise DataProtoError(
                f"batch must have one batch dimension, but its batch_size is {list(size)}. "
                "Build it with batch_size=[number_of_rows]."
            )
        if _check_tensors(batch) or not non_tensors:
            length = size[0]
    for name, column in non_tensors.items():
        if not isinstance(column, np.ndarray):
            column = non_tensors[name] = _as_array(name, column)
        if not column.ndim:
            raise _no_rows(name)
        if length is None:
            length = len(column)
        elif len(column) != length:
            raise DataProtoError(
                f"Every column must have as many rows, but {name!r} has {len(column)} and the "
                f"columns before it have {length}."
            )
    return length or 0


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, Tensor) and not value.dim():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise DataProtoError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
    return int(value)


def key_list(keys: Any) -> list[Any]:
    """A name, or several, as a list."""
    try:
        return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)
    except TypeError:
        raise DataProtoError(f"Expected a name or a list of names, not {keys!r}.") from None


def missing(field: str, key: Any, present: Any) -> MissingKeyError:
    return MissingKeyError(f"There is no {key!r} in {field}, which has {list(present)}.")


def _check_tensors(batch: TensorDictBase) -> bool:
    below = children(batch)
    for name, column in below.items():
        if type(column) is not Tensor and not isinstance(column, Tensor):
            if not isinstance(column, TensorDictBase) or _holds_objects(column):
                raise _not_a_tensor(name, column)
            _check_tensors(column)
    return bool(below)


def _holds_objects(column: TensorDictBase) -> bool:
    return is_tensorclass(column) or getattr(column, "_is_non_tensor", False)


def _as_array(name: str, column: Any) -> np.ndarray:
    if not isinstance(column, list | tuple | range):
        raise DataProtoError(
            f"Non-tensor column {name!r} is a {type(column).__name__}, but must be a list or a "
            "NumPy array with one value a row. Tensors go in batch, and settings in meta_info."
        )
    return columns.object_column(column)


def _common(lengths: dict[Any, int]) -> int:
    distinct = set(lengths.values())
    if len(distinct) > 1:
        counts = (f"{n!r} has {rows}" for n, rows in lengths.items())
        raise DataProtoError(f"Every column must have as many rows, but {', '.join(counts)}.")
    return distinct.pop() if distinct else 0


def _no_rows(name: Any) -> DataProtoError:
    return DataProtoError(
        f"Column {name!r} is a single value, not one a row. Put it in metrics or meta_info."
    )


def _not_a_tensor(name: Any, column: Any) -> DataProtoError:
    return DataProtoError(
        f"Column {name!r} of batch is a {type(column).__name__}, not a tensor. Pass it among the "
        "non-tensors, or convert a mixed TensorDict with DataProto.from_tensordict()."
    )
