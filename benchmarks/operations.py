"""What a job asks of a device, which can be counted on `meta` tensors with no device at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def count_operations(job: Callable[[], Any]) -> tuple[int, int]:
    """The torch operations that `job` makes, views too, and the bytes that they allocate in all."""
    with _Counter() as counter:
        job()
    return counter.operations, counter.bytes


class _Counter(TorchDispatchMode):
    operations = bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.operations += 1
        if not any(each.alias_info for each in function._schema.returns):
            self.bytes += sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        if function.overloadpacket is torch.ops.aten.sum and result.dtype != args[0].dtype:
            self.bytes += args[0].numel() * result.itemsize  # It first converts its input.
        return result
