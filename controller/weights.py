"""`Weights`: one model in the object store, of which each reader takes just what it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from controller.transport.packet import ByReference
from controller.transport.weights.geometry import (
    Box,
    Layout,
    Layouts,
    is_same_view,
    shape_of,
    slabs,
    whole,
)
from controller.transport.weights.index import Family
from controller.transport.weights.reader import Reader, Wanted, in_batches
from controller.transport.weights.targets import (
    check_conversion,
    check_writable,
    copies_in,
    have_same_bytes,
    is_extra_state,
    lossy_conversion,
    may_lose_values,
)
from controller.transport.weights.writer import CHUNK_BYTES
from dataproto import DataProtoError


class LoadResult(NamedTuple):
    """What `Weights.load_into` returns."""

    missing_keys: list[str]  # which only the target has
    unexpected_keys: list[str]  # which only the weights have


class Weights(Mapping[str, Tensor], ByReference):
    """What a method with `Dispatch.WEIGHTS` returns: a read-only mapping of names to tensors.

    It is a snapshot that outlives its workers, and it holds no tensor until one is read. Pass it,
    or its future, to any group.

    ```python
    generators.load(learner.weights.submit())
    ```

    A rank returns a dict, an iterator of `(name, tensor)`, or None. Every rank of a `DTensor`'s
    mesh must return it. Plain tensors of one name must be equal on all ranks, which a checksum
    tests, so wrap shards such as Megatron's with `DTensor.from_local`. Copies, and tied tensors in
    a dict, are stored once. A `Partial` placement, a missing shard or a quantized tensor raises.

    Shards are stored in chunks of a sixteenth of the smallest node's store, from 24 to 128 MiB. A
    worker copies at most 24 MiB for a chunk, as from a GPU, so its memory hardly grows. But a
    learner whose class has an `async def` first copies its whole part, since its other methods
    could change it. A reader on another node receives only the elements that it needs, which are
    freed at the next sync or a minute after their last use. A node's readers share one transfer,
    and a store of only about five chunks fetches some twice.

    A read blocks its thread, so an async worker's other tasks never see half of the weights. If a
    node that holds a part is lost, reading raises `WorkerDiedError`.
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

    def load_into(self, target: nn.Module | Mapping[str, Any], strict: bool = True) -> LoadResult:
        """Copy each tensor in place into that of the same name, on any device.

        A `DTensor` reads only its own shard, with no collective. Floats are rounded to the target's
        dtype. These raise before anything changes: other names or shapes, a conversion that would
        lose the values, and different weights for targets that are tied.

        Args:
            target: A module, or a dict of the tensors to fill. Prefer the module: only then can
                this set extra state, and reach a model that FSDP2 has unsharded.
            strict: With False, a name that only one side has is passed over. Some name must be in
                both.

        Returns:
            The `missing_keys` and the `unexpected_keys`, as `load_state_dict` does.
        """
        if not isinstance(target, nn.Module | Mapping):
            raise DataProtoError(
                f"load_into takes a module or a dict of tensors, not a {type(target).__name__}."
            )
        # FSDP2 puts a module's shards back in place when it is asked for its `state_dict`.
        state = target.state_dict() if isinstance(target, nn.Module) else target
        result = self._compare_names(state, strict)
        tensors = {name: value for name, value in state.items() if name in self._family_of}
        if isinstance(target, nn.Module):
            self._load_module(target, tensors)
        elif extra := [name for name in tensors if is_extra_state(name)]:
            raise DataProtoError(
                f"Cannot load {extra[0]!r} into a dict, since only its module can set extra state. "
                "Pass the module to load_into."
            )
        else:
            self._reader.fill(self._checked(tensors))
        return result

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

    def _compare_names(self, state: Mapping[str, Any], strict: bool) -> LoadResult:
        if self._family_of.keys() == state.keys():
            return LoadResult([], [])
        missing = [name for name in state if name not in self._family_of]
        unexpected = [name for name in self._names if name not in state]
        if strict or len(unexpected) == len(self):
            raise _other_names(
                missing, unexpected, have_none_in_common=len(unexpected) == len(self)
            )
        return LoadResult(missing, unexpected)

    def _load_module(self, module: nn.Module, state: dict[str, Any]) -> None:
        copies = {name: state[name] for name in copies_in(state, module)}
        wanted = self._checked({n: v for n, v in state.items() if not is_extra_state(n)})
        # Extra state may have any shape, so it is read whole and not into what is there.
        copies |= {name: self[name] for name in copies if is_extra_state(name)}
        self._reader.fill(wanted)
        if copies and (refused := module.load_state_dict(copies, strict=False).unexpected_keys):
            raise DataProtoError(
                f"Cannot load {refused[0]!r}: the module's state_dict has a copy under that name, "
                "and its load_state_dict does not take it. Pass a dict of the tensors themselves."
            )

    def _checked(self, targets: Mapping[str, Any]) -> list[Wanted]:
        """What to read for these tensors, once all are known to fit."""
        families, members, layouts = self._family_of, self._member_of, Layouts()
        wanted: dict[tuple[Family, int], Wanted] = {}
        by_address: dict[int, str] = {}
        for name, target in targets.items():
            family, (local, layout) = families[name], layouts.of(name, target)
            if layout.shape != family.shape:
                raise DataProtoError(
                    f"Cannot load {name!r}: the weights have shape {family.shape}, and the "
                    f"target has {layout.shape}. For a shard, use a DTensor or get_slice."
                )
            if local.dtype != family.dtype:
                self._check_dtype(name, local.dtype)
            if not local.is_contiguous():
                check_writable(name, local)
            if not local.numel():
                continue
            if (first := by_address.setdefault(local.data_ptr(), name)) is not name:
                self._check_tie(first, name, layouts.of(first, targets[first]), (local, layout))
            if (alike := wanted.get((family, id(layout)))) is None:
                alike = wanted[family, id(layout)] = Wanted(family, layout.box, [], [])
            alike.members.append(members[name])
            alike.targets.append(local)
        return list(wanted.values())

    def _check_dtype(self, name: str, dtype: torch.dtype) -> None:
        source = self._family_of[name].dtype
        check_conversion(name, source, dtype)
        if may_lose_values(source, dtype) and not (given := self[name]).to(dtype).to(source).equal(
            given
        ):
            raise lossy_conversion(name, source, dtype)

    def _check_tie(
        self, first: str, second: str, ours: tuple[Tensor, Layout], theirs: tuple[Tensor, Layout]
    ) -> None:
        """If two targets at one address are the same tensor, their weights must be equal."""
        (local, layout), (other, its_layout) = ours, theirs
        is_tied = layout == its_layout and is_same_view(local, other)
        if not is_tied or self._stored_at(first) == self._stored_at(second):
            return
        for _, box in slabs(local.detach(), layout.box, CHUNK_BYTES):
            a, b = (each.to(local.dtype) for each in self._read([(first, box), (second, box)]))
            if not have_same_bytes(a, b):
                raise DataProtoError(
                    f"Cannot load {first!r} and {second!r}: they are one tensor in the target, but "
                    "their weights differ. Tie them in both models, or in neither."
                )

    def _stored_at(self, name: str) -> list[tuple[Any, ...]]:
        member, boxes = self._member_of[name], self._family_of[name].boxes
        return [(each.chunk, each.stack, each.positions[member]) for each in boxes]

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


def _other_names(
    missing: list[str], unexpected: list[str], have_none_in_common: bool
) -> DataProtoError:
    problems = []
    for side, names in (("target", missing), ("weights", unexpected)):
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            problems.append(f"Only in the {side}: {', '.join(map(repr, names[:5]))}{more}.")
    if have_none_in_common:
        cause, fix = "no name is in the target too", "Rename them."
    else:
        cause = "the names differ"
        fix = "Rename them, or pass strict=False to load just the names that both have."
    return DataProtoError(f"Cannot load the weights, since {cause}. {' '.join(problems)} {fix}")
