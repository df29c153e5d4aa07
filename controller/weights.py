"""`Weights`: one model in the object store, of which each reader takes just what it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor

from controller.transport.packet import ByReference
from controller.transport.weights.geometry import Box, Layouts, shape_of, whole
from controller.transport.weights.index import Family
from controller.transport.weights.reader import Reader, Wanted, in_batches
from dataproto import DataProtoError


class Weights(Mapping[str, Tensor], ByReference):
    """What a method with `Dispatch.WEIGHTS` returns: a read-only mapping of names to tensors.

    It is a snapshot that outlives its workers, and it holds no tensor until one is read. Pass it,
    or its future, to any group.

    ```python
    generators.load(learner.weights.submit())
    ```
    """

    def __init__(self, names: Sequence[str], families: Sequence[Family], reader: Reader) -> None:
        """A call makes its weights itself."""
        self._names, self._families, self._reader = names, families, reader

    def __getitem__(self, name: str) -> Tensor:
        """The whole tensor, on the CPU. It is the caller's own, and is put together anew."""
        return self._read([(name, whole(self._family_of[name].shape))])[0]

    def get_slice(self, name: str) -> TensorSlice:
        """A tensor that is read only where it is indexed, as in safetensors.

        An index has integers, slices and `...`. Its `get_shape()` is the whole tensor's shape.

        ```python
        columns = weights.get_slice("proj.weight")[:, 512:1024]
        ```
        """
        return TensorSlice(self, name)

    def load_into(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Copy each tensor in place into that of the same name, on any device and of any dtype.

        A `DTensor` reads only its own shard, with no collective. Names and shapes are checked
        before anything changes.

        Args:
            state_dict: The tensors to fill, such as `model.state_dict()`.
            strict: With False, a name that only one side has is passed over.
        """
        if not isinstance(state_dict, Mapping):
            raise DataProtoError(
                f"load_into takes a dict of tensors, not a {type(state_dict).__name__}. "
                "Pass model.state_dict()."
            )
        families, members, layouts = self._family_of, self._member_of, Layouts()
        if strict and families.keys() != state_dict.keys():
            raise _other_names(self, state_dict)
        wanted: dict[tuple[Family, int], Wanted] = {}
        for name, target in state_dict.items():
            if (family := families.get(name)) is None:
                continue
            local, layout = layouts.of(name, target)
            if layout.shape != family.shape:
                raise DataProtoError(
                    f"Cannot load {name!r}: the weights have shape {family.shape}, and the "
                    f"state_dict has {layout.shape}. For a shard, use a DTensor or get_slice."
                )
            if not local.is_contiguous() and _is_expanded(local):
                raise DataProtoError(
                    f"Cannot load {name!r}: its elements share memory, as after expand(). Clone it."
                )
            if (alike := wanted.get((family, id(layout)))) is None:
                alike = wanted[family, id(layout)] = Wanted(family, layout.box, [], [])
            alike.members.append(members[name])
            alike.targets.append(local)
        self._reader.fill(each for each in wanted.values() if each.targets[0].numel())

    def items(self) -> ItemsView[str, Tensor]:
        """Each name with its whole tensor. Tensors are read as the loop comes to them."""
        return _Items(self)

    def values(self) -> ValuesView[Tensor]:
        """Each whole tensor, read as the loop comes to it."""
        return _Values(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._family_of

    # A mapping would compare itself by reading every tensor.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self._names, self._families, self._reader)

    def __repr__(self) -> str:
        size = sum(map(self._size, self._names))
        return f"<Weights of {self._reader.method}: {len(self)} tensors, {size / 1e6:,.1f} MB>"

    @functools.cached_property
    def _family_of(self) -> dict[str, Family]:
        return {name: family for family in self._families for name in family.names}

    @functools.cached_property
    def _member_of(self) -> dict[str, int]:
        return {name: at for family in self._families for at, name in enumerate(family.names)}

    def _size(self, name: str) -> int:
        family = self._family_of[name]
        return math.prod(family.shape) * family.dtype.itemsize

    def _read(self, boxes: Sequence[tuple[str, Box]]) -> list[Tensor]:
        wanted: dict[tuple[Family, Box], Wanted] = {}
        tensors = []
        for name, box in boxes:
            family, member = self._family_of[name], self._member_of[name]
            tensors.append(torch.empty(shape_of(box), dtype=family.dtype, device="cpu"))
            alike = wanted.setdefault((family, box), Wanted(family, box, [], []))
            alike.members.append(member)
            alike.targets.append(tensors[-1])
        self._reader.fill(wanted.values())
        return tensors

    def _tensors(self) -> Iterator[Tensor]:
        """Small tensors are read together, since each read of another node is a round trip."""
        for names in in_batches(self._names, self._size):
            yield from self._read([(name, whole(self._family_of[name].shape)) for name in names])


class TensorSlice:
    """What `Weights.get_slice` returns."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weights, self._name, self._shape = weights, name, weights._family_of[name].shape

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def __getitem__(self, index: Any) -> Tensor:
        given = list(index) if isinstance(index, tuple) else [index]
        dots = next((at for at, each in enumerate(given) if each is ...), len(given))
        named = given[:dots] + given[dots + 1 :]
        if len(named) > len(self._shape):
            raise IndexError(f"{index!r} has too many indices for {self._described()}.")
        named[dots:dots] = [slice(None)] * (len(self._shape) - len(named))
        box = tuple(map(self._positions, named, self._shape))
        kept = [len(side) for side, each in zip(box, named) if isinstance(each, slice)]
        return self._weights._read([(self._name, box)])[0].view(kept)

    def _positions(self, index: Any, size: int) -> range:
        if isinstance(index, slice) and (index.step is None or index.step > 0):
            return range(size)[index]
        if isinstance(index, Tensor):
            index = index.tolist()
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise DataProtoError(
                f"get_slice takes integers, rising slices and one '...', not {index!r}. "
                f"For any other index, read all of it: weights[{self._name!r}][index]."
            )
        if not -size <= (position := int(index)) < size:
            raise IndexError(f"Index {position} is out of range for {self._described()}.")
        return range(position % size, position % size + 1)

    def _described(self) -> str:
        return f"{self._name!r}, of shape {self._shape}"


class _Items(ItemsView[str, Tensor]):
    _mapping: Weights

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self._mapping, self._mapping._tensors())


class _Values(ValuesView[Tensor]):
    _mapping: Weights

    def __iter__(self) -> Iterator[Tensor]:
        return self._mapping._tensors()


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _other_names(weights: Weights, state_dict: Mapping[str, Any]) -> DataProtoError:
    problems = []
    for side, ours, theirs in (
        ("state_dict", state_dict, weights),
        ("weights", weights, state_dict),
    ):
        if extra := [name for name in ours if name not in theirs]:
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            problems.append(f"Only in the {side}: {', '.join(map(repr, extra[:5]))}{more}.")
    return DataProtoError(
        f"Cannot load the weights, since the names differ. {' '.join(problems)} Rename them, or "
        "pass strict=False to load just the names that both have."
    )
