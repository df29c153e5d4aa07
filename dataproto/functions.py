"""The free functions that verl's programs import beside the container."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from dataproto import joining, shard
from dataproto.container import DataProto
from dataproto.errors import DataProtoError
from dataproto.item import DataProtoItem
from dataproto.metrics.record import Metrics
from dataproto.metrics.series import Series
from dataproto.validation import whole_number


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """A new batch whose length is a multiple of `size_divisor`, and the number of rows added.

    The added rows are *filler*: copies of the rows from 0 on, whose `row_mask` is False.
    """
    pad_size = -len(_batch(data)) % whole_number("size_divisor", size_divisor, 1)
    padded = data._with_filler(np.arange(pad_size)) if pad_size else data.select()
    padded._shard = shard.for_part(padded._shard)  # also on a rank that needed no filler
    return padded, pad_size


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    """The batch without the `pad_size` rows that `pad_dataproto_to_divisor` added."""
    if whole_number("pad_size", pad_size, 0) > len(_batch(data)):
        raise DataProtoError(f"Cannot take {pad_size} rows of padding off {len(data)} rows.")
    real = data._real_rows()
    if data._row_mask is None or not real[len(data) - pad_size :].any():
        return data[: len(data) - pad_size]
    if (filler := int((~real).sum())) != pad_size:
        raise DataProtoError(f"Cannot take {pad_size} rows of padding off: {filler} are filler.")
    return data[real]  # The rows were reordered.


def collate_fn(items: Iterable[DataProtoItem]) -> DataProto:
    """Put rows, as `data[i]` gives them, into a batch with the kinds of column they had."""
    rows = []
    for item in items:
        if not isinstance(item, DataProtoItem):
            raise DataProtoError(f"collate_fn takes rows, batch[i], not a {type(item).__name__}.")
        row = DataProto(*item._as_columns(), item.meta_info, item.metrics)
        row._set_mask(None if item._is_real else torch.zeros(1, dtype=torch.bool, device="cpu"))
        row._shard = item._shard
        if item._origin is not None:
            row._descend(*item._origin)
        rows.append(row)
    return DataProto.concat(rows)


def list_of_dict_to_dict_of_list(list_of_dict: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each key's values, over the dicts that have it."""
    lists: dict[str, list[Any]] = {}
    for each in list_of_dict:
        for key, value in each.items():
            lists.setdefault(key, []).append(value)
    return lists


def append_to_dict(
    data: MutableMapping[str, Any], new_data: Mapping[str, Any], prefix: str = ""
) -> None:
    """Append each value, or each item of a list, to its key's list. Metrics keep their weights."""
    named = [(key if key.startswith(prefix) else prefix + key, v) for key, v in new_data.items()]
    if isinstance(data, Metrics):
        data.merge([{key: value} for key, value in named])
        return
    for key, value in named:
        held = data.get(key)
        if not isinstance(value, Series):
            data.setdefault(key, []).extend(value if isinstance(value, list) else [value])
        elif isinstance(held, Series) and held._owner is None and held._key == key:
            held.extend(value)
        else:
            data[key] = Series(key, Metrics({key: [held, value]}))


def union_tensor_dict(tensor_dict1: TensorDictBase, tensor_dict2: TensorDictBase) -> TensorDictBase:
    """Add the second's columns to the first, or to a copy of it if it is locked."""
    joined = DataProto(tensor_dict1).union(DataProto(tensor_dict2)).batch
    return joined if tensor_dict1.is_locked else tensor_dict1.update(joined)


def union_numpy_dict(
    tensor_dict1: dict[str, np.ndarray], tensor_dict2: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Add the second's columns to the first. A shared one must be equal."""
    tensor_dict1.update(joining.union_tables(tensor_dict1, tensor_dict2))
    return tensor_dict1


def _batch(data: Any) -> DataProto:
    if not isinstance(data, DataProto):
        raise DataProtoError(f"Padding is for a DataProto, not a {type(data).__name__}.")
    return data
