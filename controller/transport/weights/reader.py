"""A reader's end: copy boxes of the stored tensors into its own, a few chunks at a time."""

from __future__ import annotations

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from controller.errors import WorkerDiedError
from controller.transport.packet import Packed, borrowed, pack
from controller.transport.store import Handle, Node, Store
from controller.transport.weights.geometry import Box, Slices, overlap, shape_of, volume
from controller.transport.weights.index import ChunkKey, Family
from controller.transport.weights.writer import CHUNK_BYTES, SMALL_BYTES, STACK_BYTES

T = TypeVar("T")

_NEARLY_ALL = 0.95  # of a chunk's bytes: cutting off the rest would save too little


class Chunk(NamedTuple):
    handle: Handle
    node: Node
    size: int  # in bytes


class Wanted(NamedTuple):
    """The same box of some of a family's tensors, and what to copy each into."""

    family: Family
    box: Box
    members: list[int]
    targets: list[Tensor]

    @property
    def size_of_each(self) -> int:
        return volume(self.box) * self.family.dtype.itemsize

    def is_scattered(self) -> bool:
        """Whether it is many small tensors, each of which lies in several shards."""
        if len(self.members) == 1 or not 0 < self.size_of_each < SMALL_BYTES:
            return False
        return sum(overlap(each.box, self.box) is not None for each in self.family.boxes) > 1

    def in_parts(self) -> Iterator[Wanted]:
        """Each is no larger than `STACK_BYTES`."""
        step = STACK_BYTES // self.size_of_each
        for start in range(0, len(self.members), step):
            part = slice(start, start + step)
            yield self._replace(members=self.members[part], targets=self.targets[part])


class _Selection(NamedTuple):
    """The same elements of some tensors of one stack."""

    stack: int
    positions: list[int]
    elements: Slices


class _Copy(NamedTuple):
    source: _Selection
    targets: list[Tensor] | Tensor  # A tensor is a stack of them.
    into: Slices | None  # None is all of each target.
    size: int  # in bytes


class _Read(NamedTuple):
    """All that is copied from one chunk."""

    chunk: Chunk
    copies: list[_Copy]
    is_cut: bool  # whether just the selections travel
    size: int  # of what the reader's store must hold


@dataclass(eq=False)
class Reader:
    """The chunks of one model, which live as long as it does in any process."""

    store: Store
    chunks: Mapping[ChunkKey, Chunk]
    method: str
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __reduce__(self) -> tuple[Any, ...]:
        store = self.store.for_workers({chunk.node for chunk in self.chunks.values()})
        return Reader, (store, self.chunks, self.method, self.identity)

    # In this mode a copy may go into a parameter, and into a tensor that was made in this mode.
    @torch.inference_mode()
    def fill(self, wanted: Iterable[Wanted]) -> None:
        direct: list[Wanted] = []
        scattered: list[Wanted] = []
        for each in wanted:
            if each.is_scattered():
                scattered += each.in_parts()
            else:
                direct.append(each)
        self._fill((each, each.targets) for each in direct)
        # A view costs more than a small tensor's bytes, so these are first put together as stacks.
        for batch in in_batches(scattered, lambda w: len(w.members) * w.size_of_each, STACK_BYTES):
            self._fill_through_stacks(batch)

    def _fill_through_stacks(self, batch: list[Wanted]) -> None:
        stacks = [
            torch.empty(len(members), *shape_of(box), dtype=family.dtype, device="cpu")
            for family, box, members, _ in batch
        ]
        self._fill(zip(batch, stacks))
        for each, stack in zip(batch, stacks):
            _copy_each(stack, each.targets, None)

    def _fill(self, wanted: Iterable[tuple[Wanted, list[Tensor] | Tensor]]) -> None:
        windows = list(in_batches(self._reads(wanted), lambda read: read.size))
        try:
            arrivals: Iterable[Any] = itertools.chain(map(self._request, windows), [None])
            # `pairwise` looks ahead, so the next window travels while this one is copied.
            for window, (arrived, _) in zip(windows, itertools.pairwise(arrivals)):
                for read, packed in zip(window, arrived()):
                    _copy(read, packed)
        except WorkerDiedError as error:
            message = f"The weights of {self.method} were lost with a node. Make the call again."
            raise WorkerDiedError(message, (), self.method, error.remote_traceback) from error

    def _reads(self, wanted: Iterable[tuple[Wanted, list[Tensor] | Tensor]]) -> Iterator[_Read]:
        copies: dict[ChunkKey, list[_Copy]] = {}
        for (family, box, members, _), targets in wanted:
            for stored in family.boxes:
                if (common := overlap(stored.box, box)) is not None:
                    elements, into = common
                    positions = [stored.positions[member] for member in members]
                    shape = tuple(each.stop - each.start for each in into)
                    size = len(members) * math.prod(shape) * family.dtype.itemsize
                    source = _Selection(stored.stack, positions, elements)
                    copy = _Copy(source, targets, None if shape == shape_of(box) else into, size)
                    copies.setdefault(stored.chunk, []).append(copy)
        # By number and then rank, so that all the nodes that hold chunks send at the same time.
        for key in sorted(copies, key=lambda key: key[::-1]):
            chunk, needed = self.chunks[key], sum(copy.size for copy in copies[key])
            # On its own node a chunk is mapped, so what is not read costs nothing.
            is_cut = chunk.node != self.store.node and needed < _NEARLY_ALL * chunk.size
            yield _Read(chunk, copies[key], is_cut, needed if is_cut else chunk.size)

    def _request(self, window: Sequence[_Read]) -> Callable[[], list[Packed]]:
        cuts = [
            (chunk.handle, chunk.node, functools.partial(_cut, [each.source for each in copies]))
            for chunk, copies, is_cut, _ in window
            if is_cut
        ]
        made = iter(self.store.derive_once(self.identity, cuts))
        return self.store.prefetch([next(made) if r.is_cut else r.chunk.handle for r in window])


def in_batches(
    items: Iterable[T], size_of: Callable[[T], int], most: int = CHUNK_BYTES
) -> Iterator[list[T]]:
    """Consecutive items that together have at `most` so many bytes, or else one alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        if (total := total + size_of(item)) > most and batch:
            yield batch
            batch, total = [], size_of(item)
        batch.append(item)
    if batch:
        yield batch


def _copy(read: _Read, packed: Packed) -> None:
    stacks, _ = borrowed(packed)
    for number, (source, targets, into, _) in enumerate(read.copies):
        _copy_each(stacks[number] if read.is_cut else _selected(stacks, source), targets, into)


def _copy_each(stack: Tensor, targets: list[Tensor] | Tensor, into: Slices | None) -> None:
    if isinstance(targets, Tensor):
        targets[:, *(into or ())].copy_(stack)
    else:
        for target, values in zip(targets, stack.unbind()):
            (target if into is None else target[into]).copy_(values)


def _selected(stacks: Sequence[Tensor], selection: _Selection) -> Tensor:
    """As a stack. It is a view if the positions are evenly spaced, as a model's layers are."""
    stack, positions = stacks[selection.stack][:, *selection.elements], selection.positions
    step = max(positions[1] - positions[0], 1) if len(positions) > 1 else 1
    if positions == list(range(positions[0], positions[-1] + 1, step)):
        return stack[positions[0] : positions[-1] + 1 : step]
    return torch.stack([stack[position] for position in positions])


def _cut(selections: Sequence[_Selection], packed: Packed) -> Packed:
    stacks, _ = borrowed(packed)
    return pack([_selected(stacks, each) for each in selections])
