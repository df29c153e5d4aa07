"""A rank's end of `Dispatch.WEIGHTS`: its tensors into chunks, and a manifest of them.

A *chunk* is one object in the store: a list of *stacks*. A stack is one large tensor, or many small
ones of the same layout, along a new first dimension. So the experts of a model cost little more
than their bytes.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from controller.transport.packet import Packed, pack
from controller.transport.weights.geometry import (
    PLAIN,
    Box,
    Layout,
    Layouts,
    Shape,
    is_same_view,
    slabs,
)
from dataproto import DataProtoError

CHUNK_BYTES = 24 << 20  # the most that is copied for one chunk, and its size in a small store
_LARGEST_CHUNK, _CHUNKS_IN_A_STORE = 128 << 20, 16
STACK_BYTES = 12 << 20  # glibc reuses blocks of under 32 MiB, and maps larger ones afresh.
SMALL_BYTES = 256 << 10  # Below this, a tensor costs less to copy into a stack than to keep apart.
_SAMPLES = 1024


class ManifestItem(NamedTuple):
    """The same box of some tensors, and where it is stored."""

    names: tuple[str, ...]
    shape: Shape
    dtype: torch.dtype
    box: Box
    chunk: int | None = None  # None if the box is empty, or another rank stores it.
    stack: int = 0
    first: int = 0  # the position in the stack of the first name; the others follow it
    fingerprints: np.ndarray | None = None  # by position, if another rank may have the same box


class Manifest(NamedTuple):
    """All that the driver is told of a rank's weights."""

    names: list[str]  # in the order returned
    items: list[ManifestItem]
    sizes: list[int]  # of the chunks, in bytes


class _Stack(NamedTuple):
    """Tensors that wait for their chunk to fill."""

    layout: Layout
    dtype: torch.dtype
    names: list[str]
    tensors: list[Tensor]


def chunk_bytes_for(store_bytes: float) -> int:
    """Ray spends milliseconds on each object, but fetches one twice if a store holds only a few."""
    return int(min(max(store_bytes / _CHUNKS_IN_A_STORE, CHUNK_BYTES), _LARGEST_CHUNK))


class Writer:
    """`has_peers` says whether the call has other ranks, whose tensors these are compared with."""

    def __init__(self, has_peers: bool, chunk_bytes: int) -> None:
        self._has_peers, self._chunk_bytes = has_peers, chunk_bytes
        self._names: dict[str, None] = {}
        self._items: list[ManifestItem] = []
        self._unstored: dict[Any, _Stack] = {}
        self._waiting: dict[Any, _Stack] = {}
        self._waiting_bytes = self._copied_bytes = 0  # The second is a part of the first.
        self._sizes: list[int] = []
        self._layouts = Layouts()
        self._by_address: dict[int, str] = {}
        self._ties: dict[str, list[str]] = {}

    def chunks(self, result: Any) -> Iterator[Packed]:
        """Each may share memory with the tensors, so store it before asking for the next."""
        # An iterator may write its next tensor over its last, or give it the same address.
        is_stable = isinstance(result, dict)
        for name, value in _pairs(result):
            if name in self._names:
                raise DataProtoError(f"The weights have two tensors named {name!r}.")
            self._names[name] = None
            local, layout = self._layouts.of(name, value)
            size = local.nbytes
            if layout.is_replica or not size:
                _stack_in(self._unstored, (id(layout), local.dtype), layout, local).names.append(
                    name
                )
            elif is_stable and (first := self._tied_to(name, local, layout, result)):
                self._ties.setdefault(first, []).append(name)
            elif size < SMALL_BYTES:
                yield from self._make_room(size, is_copied=True)
                key = id(layout), local.dtype, local.device, self._copied_bytes // STACK_BYTES
                self._add(key, name, local, layout, is_stable)
            else:
                for slab, box in slabs(local.detach(), layout.box, CHUNK_BYTES // 2):
                    yield from self._make_room(slab.nbytes, not (is_stable and _is_storable(slab)))
                    self._add((name, box), name, slab, layout._replace(box=box), is_stable)
        if self._waiting:
            yield self._chunk()

    def manifest(self) -> Manifest:
        """Once every chunk has been made."""
        unstored = [
            ManifestItem(tuple(names), layout.shape, dtype, layout.box)
            for layout, dtype, names, _ in self._unstored.values()
        ]
        tied = [
            item._replace(names=(other,), first=item.names.index(name))
            for item in self._items
            for name in (self._ties.keys() & item.names if self._ties else ())
            for other in self._ties[name]
        ]
        return Manifest(list(self._names), [*self._items, *tied, *unstored], self._sizes)

    def _tied_to(self, name: str, local: Tensor, layout: Layout, result: Any) -> str | None:
        """The earlier name of the same tensor, if it has one."""
        if (first := self._by_address.setdefault(local.data_ptr(), name)) is name:
            return None
        other, its_layout = self._layouts.of(first, result[first])
        return first if its_layout == layout and is_same_view(local, other) else None

    def _make_room(self, size: int, is_copied: bool) -> Iterator[Packed]:
        copied = size * is_copied
        if (
            self._waiting_bytes + size > self._chunk_bytes
            or self._copied_bytes + copied > CHUNK_BYTES
        ):
            yield self._chunk()
        self._waiting_bytes += size
        self._copied_bytes += copied

    def _add(self, key: Any, name: str, local: Tensor, layout: Layout, is_stable: bool) -> None:
        if not is_stable or type(local) not in PLAIN:
            local = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local.detach())
        stack = _stack_in(self._waiting, key, layout, local)
        stack.names.append(name)
        stack.tensors.append(local)

    def _chunk(self) -> Packed:
        stacks: list[Tensor] = []
        for layout, dtype, names, tensors in self._waiting.values():
            stack = _stacked(tensors)
            fingerprints = _fingerprints(stack) if self._has_peers and layout.may_repeat else None
            stored_at = len(self._sizes), len(stacks), 0
            self._items.append(
                ManifestItem(
                    tuple(names), layout.shape, dtype, layout.box, *stored_at, fingerprints
                )
            )
            stacks.append(stack)
        self._sizes.append(self._waiting_bytes)
        self._waiting, self._waiting_bytes, self._copied_bytes = {}, 0, 0
        return pack(stacks)


def _pairs(result: Any) -> Iterator[tuple[str, Any]]:
    expected = "Return a dict of tensors, an iterator of (name, tensor), or None."
    if isinstance(result, dict) and set(map(type, result)) <= {str}:
        return iter(result.items())
    pairs = result.items() if isinstance(result, Mapping) else () if result is None else result
    if not isinstance(pairs, Iterable):
        raise DataProtoError(f"A {type(result).__name__} cannot be weights. {expected}")

    def checked(pair: Any) -> tuple[str, Any]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise DataProtoError(f"Each of the weights needs a string as its name. {expected}")
        return pair[0], pair[1]

    return map(checked, pairs)


def _stack_in(stacks: dict[Any, _Stack], key: Any, layout: Layout, local: Tensor) -> _Stack:
    if (stack := stacks.get(key)) is None:
        stack = stacks[key] = _Stack(layout, local.dtype, [], [])
    return stack


def _is_storable(tensor: Tensor) -> bool:
    """Whether the store can read it where it lies."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return type(tensor) in PLAIN and tensor.is_cpu and tensor.is_contiguous() and not is_lazy


@torch.no_grad()
def _stacked(tensors: list[Tensor]) -> Tensor:
    stack = tensors[0].detach()[None] if len(tensors) == 1 else torch.stack(tensors)
    return stack.cpu().resolve_conj().resolve_neg().contiguous()


def _fingerprints(stack: Tensor) -> np.ndarray:
    """A checksum of each tensor. A sum detects a changed element, and samples a reordering."""
    flat = stack.as_strided((stack.numel(),), (1,))
    rows = flat.view(torch.uint8).numpy().reshape(len(stack), -1)
    words = rows.view(f"u{math.gcd(rows.shape[1], 8)}")
    samples = words[:, :: words.shape[1] // _SAMPLES + 1]
    # Even factors, so that a sample's weight in the total is odd, and no change to it is lost.
    factors = np.arange(samples.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C16)
    return words.sum(1, dtype=np.uint64) + (samples * factors).sum(1, dtype=np.uint64)
