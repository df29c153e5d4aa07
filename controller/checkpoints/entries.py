"""A rank's live objects as *entries*: values whose names are the same in any sharding.

A module has an entry for each key of its `state_dict` and for each gradient, and an optimizer has
one for each parameter. So pipeline stages can be cut anew. Any other object is one entry.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from controller.checkpoints.gradients import unused_gradient, watch_optimizers
from controller.transport.weights.geometry import PLAIN, local_of
from controller.transport.weights.targets import is_extra_state, memory_of
from dataproto import DataProtoError

Key = tuple[str, ...]  # the object's name, and then the way into its state

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Rank(NamedTuple):
    """A worker with its `STATE` method, or the driver with its own objects."""

    number: int
    world_size: int
    objects: Callable[[], Any]


class Kind(Enum):
    """Tensors of the first three kinds are loaded in place, and so keep their shapes."""

    PARAMETER = auto()  # Ranks that hold the same elements must agree on them.
    BUFFER = auto()  # Ranks may differ. On another number of them, all take the first one's.
    TENSOR = auto()  # Ranks may differ, and then their number cannot change.
    OTHER = auto()  # The same holds for any other value.


class Entry(NamedTuple):
    value: Any
    kind: Kind
    tensors: dict[Key, Tensor]  # those in the value that are stored as shards
    parameter: Tensor | None = None  # if the value is its gradient, or an optimizer's state for it


class Entries(dict[Key, Entry]):
    """Making them changes no object. `load` gives the objects new values."""

    def __init__(self, rank: Rank) -> None:
        self._objects = objects = _checked(rank.objects())
        self._loaders: list[Callable[[Mapping[Key, Any]], None]] = []
        self._parameter_names: dict[int, str] = {}
        # An optimizer's parameters take their names from the other objects, so it comes last.
        for name in sorted(objects, key=lambda name: (isinstance(objects[name], Optimizer), name)):
            if isinstance(each := objects[name], Tensor):
                self._add_tensor(name, each)
            elif isinstance(each, nn.Module):
                self._add_module(name, each)
            elif _is_by_parameter(each, state := each.state_dict()):
                self._add_optimizer(name, each, state)
            else:
                self._add_other(name, each, state)

    def check_liveness(self, rank: Rank) -> None:
        """Loading into a tensor that the method has only just made would have no effect."""
        tensors = {name: each for name, each in self._objects.items() if isinstance(each, Tensor)}
        again = rank.objects() if tensors else {}
        for name, tensor in tensors.items():
            if memory_of(tensor) != memory_of(again[name]):
                raise DataProtoError(
                    f"{name!r} is a new tensor each time, so loading into it would change nothing. "
                    "Return a tensor that the worker keeps, or an object with state_dict and "
                    "load_state_dict."
                )

    def load(self, values: Mapping[Key, Any]) -> None:
        """`values` has one for each entry. Those that are loaded in place are already filled."""
        for load in self._loaders:
            load(values)

    def _add(self, key: Key, value: Any, kind: Kind, parameter: Tensor | None = None) -> None:
        tensors: dict[Key, Tensor] = {}
        for path, tensor in _tensors_in(value, key):
            if tensors.setdefault(path, tensor) is not tensor:
                raise DataProtoError(f"Two tensors have the name {name_of(path)!r}. Rename one.")
        self[key] = Entry(value, kind if key in tensors else Kind.OTHER, tensors, parameter)

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        if not _is_dense(tensor):
            raise DataProtoError(
                f"{name!r} is not a plain, dense tensor, so it cannot be loaded in place. Keep it "
                "in an object with state_dict and load_state_dict."
            )
        is_parameter = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        self._add((name,), tensor, Kind.PARAMETER if is_parameter else Kind.TENSOR)
        self._add_parameter(name, tensor)

    def _add_module(self, name: str, module: nn.Module) -> None:
        state = module.state_dict()  # FSDP2 puts the shards back in place when it is asked for it.
        plain = _without_wrappers(module)
        buffers = {plain(each) for each, _ in module.named_buffers(remove_duplicate=False)}
        keys = {each: (name, plain(each)) for each in state}
        for each, key in keys.items():
            kind = Kind.BUFFER if key[1] in buffers else Kind.PARAMETER
            self._add(key, state[each], Kind.OTHER if is_extra_state(each) else kind)

        def load(values: Mapping[Key, Any]) -> None:
            state.update({each: values[key] for each, key in keys.items()})
            module.load_state_dict(state)  # for extra state, and for what a hook has copied

        self._loaders.append(load)
        for each, parameter in module.named_parameters(remove_duplicate=False):
            self._add_parameter(f"{name}.{plain(each)}", parameter)

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        self._parameter_names.setdefault(id(parameter), name)
        self._add(key := ("gradient-of", name), unused_gradient(parameter), Kind.OTHER, parameter)
        self._loaders.append(lambda values: setattr(parameter, "grad", values[key]))

    def _add_optimizer(self, name: str, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """torch's own `get_state_dict` would step an optimizer that has not stepped yet."""
        watch_optimizers()
        by_number, groups = dict(state["state"]), state["param_groups"]
        members: dict[int, tuple[Key, Tensor]] = {}
        for index, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
            settings = {key: group[key] for key in group if key not in ("params", "param_names")}
            self._add((name, f"group{index}", "settings"), settings, Kind.OTHER)
            for number, parameter in zip(group["params"], live["params"], strict=True):
                own = by_number.pop(number, None)
                if (its_name := self._parameter_names.get(id(parameter))) is not None:
                    key = name, f"group{index}", "state", its_name
                    self._add(key, own, Kind.OTHER, parameter)
                    members[number] = key, parameter
                elif own or parameter.requires_grad:
                    raise DataProtoError(
                        f"{name!r} trains a tensor of shape {tuple(parameter.shape)} that would "
                        "not be saved. Put its module, or the tensor itself, beside the optimizer."
                    )
        self._add((name, "rest"), state | {"state": by_number, "param_groups": []}, Kind.OTHER)

        def load(values: Mapping[Key, Any]) -> None:
            loaded = values[name, "rest"]
            for index, group in enumerate(groups):
                settings = values[name, f"group{index}", "settings"]
                loaded["param_groups"].append(settings | {"params": group["params"]})
            saved = {n: values[key] for n, (key, _) in members.items() if values[key] is not None}
            loaded["state"] |= saved
            optimizer.load_state_dict(loaded)
            for number, own in saved.items():
                _undo_casts(optimizer.state[members[number][1]], own)

        self._loaders.append(load)

    def _add_other(self, name: str, stateful: Any, state: Any) -> None:
        self._add((name,), state, Kind.OTHER)
        self._loaders.append(lambda values: stateful.load_state_dict(values[name,]))


def name_of(key: Key) -> str:
    return ".".join(key)


def can_be_saved(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(value, Tensor) or all(map(callable, methods))


def is_distributed(tensor: Tensor) -> bool:
    return local_of(tensor) is not tensor


def _checked(objects: Any) -> Mapping[str, Any]:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise DataProtoError(
            f"A Dispatch.STATE method returns a dict of objects by name, not {objects!r:.60}. "
            'Write: return {"model": self.model, "optimizer": self.optimizer}.'
        )
    for name, value in objects.items():
        if not can_be_saved(value):
            raise DataProtoError(
                f"{name!r} is a {type(value).__name__}, which cannot be loaded in place. Return "
                "live objects: a module and not its state_dict(), an optimizer, a tensor, or "
                "anything with state_dict and load_state_dict."
            )
    return objects


def _is_by_parameter(each: Any, state: Any) -> bool:
    """An optimizer that wraps several others may have a `state_dict` of its own form."""
    return isinstance(each, Optimizer) and {"state", "param_groups"} <= state.keys()


def _is_dense(tensor: Tensor) -> bool:
    """Other tensors, such as sparse or quantized ones, are pickled with their entry."""
    is_plain = type(tensor) in PLAIN and not (tensor.is_quantized or tensor.is_nested)
    return is_distributed(tensor) or (is_plain and tensor.layout is torch.strided)


def _tensors_in(value: Any, path: Key) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Tensor) and _is_dense(value):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Tensor | dict | list | tuple):
                yield from _tensors_in(item, (*path, str(key)))


def _without_wrappers(module: nn.Module) -> Callable[[str], str]:
    """Gives a name as it would be with no DDP, `torch.compile` or activation checkpointing."""
    parallel = nn.parallel.DistributedDataParallel | nn.DataParallel
    wrapped = [name for name, each in module.named_modules() if isinstance(each, parallel)]
    prefixes = [_WRAPPERS.sub("", f"{name}.").lstrip(".") for name in reversed(wrapped)]

    def plain(name: str) -> str:
        name = _WRAPPERS.sub("", name)
        for prefix in prefixes:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return name

    return plain


def _undo_casts(loaded: dict[Any, Any], saved: Any) -> None:
    """`load_state_dict` casts to the parameter's dtype, also the fp32 moments of a bf16 model."""
    for key, tensor in saved.items() if isinstance(saved, dict) else ():
        if (
            isinstance(tensor, Tensor)
            and getattr(loaded.get(key), "dtype", tensor.dtype) != tensor.dtype
        ):
            loaded[key] = tensor
