"""Tensors that claim to be on a device but hold real values, and count the times they are read."""

import torch
from torch.utils._pytree import tree_map

reads = []


def on_device(tensor):
    return Remote(torch.as_tensor(tensor))


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        remote = cls._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device="meta"
        )
        remote.values_ = values
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_read = kwargs.get("device") == torch.device("cpu") or "_local_scalar" in str(function)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = function(*tree_map(_values, args), **tree_map(_values, kwargs))
        if is_read:
            reads.append(function)
            return result
        return tree_map(lambda x: Remote(x) if isinstance(x, torch.Tensor) else x, result)


def _values(value):
    return value.values_ if isinstance(value, Remote) else value


class Device(torch.overrides.TorchFunctionMode):
    """While this is active, whatever is made on or moved to the device is a `Remote` too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == torch.device("meta"):
            return Remote(function(*args, **{**kwargs, "device": "cpu"}))
        moves = function is torch.Tensor.to and args[1:2] == (torch.device("meta"),)
        if moves and type(args[0]) is torch.Tensor:
            return Remote(args[0].clone())
        return function(*args, **kwargs)
