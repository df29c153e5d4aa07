"""What a reader loads into, and the checks that a copy into it means what the weights do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from controller.transport.weights.geometry import local_of
from dataproto import DataProtoError

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def copies_in(state: Mapping[str, Any], module: nn.Module) -> list[str]:
    """The names in a module's `state_dict` whose tensors are not the module's own memory.

    Those are its extra state, and whatever a hook has made. Only `load_state_dict` can set them.
    """
    own = {memory_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return [
        name
        for name, value in state.items()
        if is_extra_state(name) or (isinstance(value, Tensor) and memory_of(value) not in own)
    ]


def check_writable(name: str, target: Tensor) -> None:
    sides = zip(target.shape, target.stride())
    if any(size > 1 and not stride for size, stride in sides):
        raise DataProtoError(
            f"Cannot load {name!r}: its elements share memory, as after expand(). Clone it."
        )


def may_lose_values(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the conversion is sound only for some values, as from int64 to int8 or to bf16."""
    widens = source in _INTEGERS and target == torch.int64
    return not (_is_inexact(source) or source in (target, torch.bool) or widens)


def check_conversion(name: str, source: torch.dtype, target: torch.dtype) -> None:
    """A float may be rounded to another float of 16 bits or more. Any less needs a scale."""
    keeps_floats = _is_inexact(target) and target.itemsize > 1
    if _is_inexact(source) and not (keeps_floats and target.is_complex >= source.is_complex):
        raise lossy_conversion(name, source, target)


def lossy_conversion(name: str, source: torch.dtype, target: torch.dtype) -> DataProtoError:
    return DataProtoError(
        f"Cannot load {name!r}: converting {source} to {target} would lose its values. Give both "
        "sides one dtype, or read weights[name] and quantize it yourself."
    )


def have_same_bytes(a: Tensor, b: Tensor) -> bool:
    """For contiguous tensors of one shape and dtype. Unlike `equal`, it takes NaN for itself."""
    return a.reshape(-1).view(torch.uint8).equal(b.reshape(-1).view(torch.uint8))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def memory_of(tensor: Tensor) -> int:
    """What a tensor and its views have in common."""
    local = local_of(tensor)
    return local.untyped_storage()._cdata if local.layout is torch.strided else id(local)
