"""A batch in a few lines of text. Nothing here reads a tensor's values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from dataproto import columns
from dataproto.wire import dtype_name

_MAX_NAMES = 30


def table(
    title: str,
    batch: TensorDictBase | None,
    arrays: Mapping[str, Any],
    settings: Iterable[str],
    metrics: Iterable[str],
) -> str:
    named = [*columns.leaves(batch), *arrays.items()]
    rows = [(_name(key), *_describe(column)) for key, column in named[:_MAX_NAMES]]
    widths = [max(map(len, cells)) for cells in zip(*rows)]
    size = human_size(sum(_nbytes(column) for _, column in named))
    lines = [f"{title}, {size}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(named) > _MAX_NAMES:
        lines.append(f"  and {len(named) - _MAX_NAMES} more columns")
    for field, keys in (("meta_info", list(settings)), ("metrics", list(metrics))):
        if keys:
            more = f", and {len(keys) - _MAX_NAMES} more" if len(keys) > _MAX_NAMES else ""
            lines.append(f"  {field}: {', '.join(map(str, keys[:_MAX_NAMES]))}{more}")
    return "\n".join(lines)


def sizes(batch: TensorDictBase | None, arrays: Mapping[str, Any], prefix: str) -> str:
    of_tensors = human_size(sum(_nbytes(column) for _, column in columns.leaves(batch)))
    of_arrays = human_size(sum(map(_nbytes, arrays.values())))
    return f"{prefix}{': ' if prefix else ''}batch {of_tensors}, non_tensor_batch {of_arrays}"


def human_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} GB"


def _name(key: columns.Key) -> str:
    return ".".join(key) if isinstance(key, tuple) else str(key)


def _describe(column: Any) -> tuple[str, str, str]:
    if isinstance(column, Tensor):
        dtype = dtype_name(column.dtype) + ("" if column.is_cpu else f" on {column.device}")
        ragged = ["*"] * (column.dim() - 1)
        strided_nested = column.is_nested and column.layout == torch.strided
        shape = [column.size(0), *ragged] if strided_nested else list(column.shape)
    elif isinstance(column, np.ndarray):
        dtype, shape = f"numpy {column.dtype}", list(column.shape)
    else:
        return type(column).__name__, "", ""
    text = ", ".join(str(size) if isinstance(size, int) else "*" for size in shape)
    return dtype, f"[{text}]", human_size(_nbytes(column))


def _nbytes(column: Any) -> int:
    """For a column of objects, the size of its pointers only."""
    if isinstance(column, Tensor):
        return column.numel() * column.element_size()
    return getattr(column, "nbytes", 0)
