"""A batch that can be dealt out to ranks: one in the driver's hands, or one in the object store."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tensordict import TensorDictBase

from controller import heads, plan
from controller.backend import Backend, Handle
from controller.packet import LARGE, Packed
from controller.pieces import Keys, Read, pack_rows, read_rows, row_mask_of, set_row_mask
from dataproto import DataProto, DataProtoError, columns
from dataproto.columns import Key, Rows
from dataproto.validation import key_list


@dataclass(eq=False)
class Pieces:
    """Rows in a store. Row `i` of their batch is row `order[i]` of the pieces, end to end."""

    backend: Backend
    handles: list[Handle]
    lengths: list[int]  # filler included
    bounds: np.ndarray  # where each piece starts, filler not counted, and where the last ends
    order: np.ndarray | None = None
    spoiled_by: str | None = None

    def check(self) -> None:
        if self.spoiled_by is not None:
            raise DataProtoError(
                f"This future's rows are lost: {self.spoiled_by} has copy=False, but wrote to them."
            )


@dataclass(frozen=True)
class Source:
    """Columns from any number of places, side by side.

    `outline` has every column with no rows, and the head, so that `select` and `union` can follow
    the container's own rules without a row. `held` is the batch, if the driver has it.
    """

    outline: DataProto
    length: int
    held: tuple[DataProto, ...] = ()
    stored: dict[Pieces, Keys] = field(default_factory=dict)
    packed_meta: dict[str, Packed] = field(default_factory=dict)
    is_bare: bool = False  # a TensorDict, not a DataProto
    row_mask: np.ndarray | None = None

    @classmethod
    def of(cls, batch: DataProto | TensorDictBase) -> Source:
        """The batch as it is now: its outline is the batch itself, until `outlined`."""
        is_bare = not isinstance(batch, DataProto)
        data = DataProto.from_tensordict(batch) if is_bare else batch
        length, held = data._length(), (data,) if data._has_columns() else ()
        return cls(data, length, held, is_bare=is_bare, row_mask=row_mask_of(data))

    @property
    def has_columns(self) -> bool:
        return self.outline._has_columns()

    def has(self, key: Key) -> bool:
        return self.outline._has_tensor(key) or key in self.outline.non_tensor_batch

    def outlined(self) -> Source:
        """The same, apart from the caller's object, but for the memory of its columns."""
        held = tuple(_rows_only(batch) for batch in self.held)
        return replace(self, outline=self.outline[:0], held=held)

    def in_store(self, backend: Backend, parts: int, wanted: Sequence[Key] | None) -> Source:
        """A snapshot for calls that are yet to be sent, and read the `wanted` columns or all."""
        source, stored = self.outlined(), dict(self.stored)
        for batch in (source.only(wanted) if wanted else source).held:
            stored[_put(batch, backend, parts)] = Keys.of(batch)
        packed = heads.pack_values(self.outline.meta_info, self.packed_meta)
        return replace(source, held=(), stored=stored, packed_meta=packed)

    def mapped(self, backend: Backend) -> Source:
        """The same, with large batches stored whole if every worker can map its rows from there."""
        whole = [batch for batch in self.held if _is_large(batch) and _can_map(batch, backend)]
        if not whole:
            return self
        stored = self.stored | {_put(batch, backend, 1): Keys.of(batch) for batch in whole}
        held = tuple(batch for batch in self.held if not any(batch is each for each in whole))
        return replace(self, held=held, stored=stored)

    def select(self, *keys: Iterable[Key] | None) -> Source:
        outline = self.outline.select(*keys)  # type: ignore[arg-type]
        kept = Keys.of(outline)
        held = [batch.select(*_common(Keys.of(batch), kept)) for batch in self.held]
        stored = {pieces: _common(own, kept) for pieces, own in self.stored.items()}
        return replace(
            self,
            outline=outline,
            held=tuple(batch for batch in held if batch._has_columns()),
            stored={pieces: own for pieces, own in stored.items() if any(own)},
            packed_meta={k: v for k, v in self.packed_meta.items() if k in outline.meta_info},
        )

    def only(self, keys: Iterable[Key]) -> Source:
        """Those of the columns that it has."""
        keys = key_list(keys)
        return self.select([key for key in keys if self.outline._has_tensor(key)], keys)

    def union(self, other: Source) -> Source:
        if self.has_columns and other.has_columns and self.length != other.length:
            raise DataProtoError(f"Cannot union batches of {self.length} and {other.length} rows.")
        stored = dict(self.stored)
        for pieces, keys in other.stored.items():
            ours = stored.get(pieces, keys)
            stored[pieces] = Keys(
                {*ours.tensors, *keys.tensors}, list(dict.fromkeys([*ours.arrays, *keys.arrays]))
            )
        length = other.length if other.has_columns else self.length
        masks = [s.row_mask for s in (self, other) if s.row_mask is not None and s.length == length]
        return Source(
            self.outline.select().union(other.outline),
            length,
            self.held + other.held,
            stored,
            other.packed_meta | self.packed_meta,
            self.is_bare,
            masks[0] & masks[-1] if masks else None,
        )

    def mask_of(self, shard: plan.Shard) -> np.ndarray | None:
        size = columns.count(shard.rows)
        if not self.has_columns or (self.row_mask is None and shard.real == size):
            return None
        real = np.arange(size) < shard.real
        return real if self.row_mask is None else real & self.row_mask[shard.rows]

    def deal(self, rows: Rows, backend: Backend, handles: list[Handle]) -> list[Read]:
        """How to read `rows`. The pieces that hold them are appended to `handles`."""
        reads = []
        for batch in self.held:
            reads.append(Read({0: (len(handles), None)}))
            handles.append(backend.put(pack_rows(batch._take(rows))))
        for pieces, keys in self.stored.items() if columns.count(rows) else ():
            reads.append(_located(pieces, keys, rows, handles))
            if type(pieces.backend) is not type(backend):
                for index, _ in reads[-1].parts.values():
                    handles[index] = backend.put(pieces.backend.get([handles[index]])[0])
        if not reads or (self.stored and not columns.count(rows)):
            reads = [Read({0: (len(handles), None)})]
            handles.append(backend.put(pack_rows(self.outline[:0])))
        return reads

    def fetch(self) -> DataProto | TensorDictBase:
        """The batch on the driver."""
        batch = self.outline.select()
        if self.length and (self.held or self.stored):
            batch = DataProto(meta_info=batch.meta_info, metrics=batch.metrics)
            for pieces, keys in self.stored.items():
                handles: list[Handle] = []
                read = _located(pieces, keys, slice(0, self.length, 1), handles)
                batch.union(read_rows([read], pieces.backend.get(handles)))
                pieces.check()
            for held in self.held:
                batch.union(held)
            set_row_mask(batch, self.row_mask)
        elif batch.batch is not None:
            batch.batch = batch.batch if self.has_columns else columns.assemble({}, (self.length,))
        heads.restore_changed(batch.meta_info, self.packed_meta)
        return batch.to_tensordict() if self.is_bare else batch


def _put(batch: DataProto, backend: Backend, parts: int) -> Pieces:
    slices = columns.even_slices(len(batch), 1 if _can_map(batch, backend) else parts)
    handles = [backend.put(pack_rows(part)) for part in batch._cut(slices)]
    lengths = [columns.count(rows) for rows in slices]
    return Pieces(backend, handles, lengths, np.cumsum([0, *lengths]))


def _can_map(batch: DataProto, backend: Backend) -> bool:
    """Whether a worker can read some rows of one stored object without paying for the rest."""
    return (
        backend.shares_memory
        and not batch.non_tensor_batch
        and columns.are_dense(columns.children(batch.batch))
    )


def _is_large(batch: DataProto) -> bool:
    return sum(column.numel() for _, column in columns.leaves(batch.batch)) > 16 * LARGE


def _rows_only(batch: DataProto) -> DataProto:
    rows = batch.select(meta_info_keys=[])
    rows.pop_metrics()
    return rows


def _common(ours: Keys, theirs: Keys) -> Keys:
    return Keys(
        [key for key in ours.tensors if key in theirs.tensors],
        [key for key in ours.arrays if key in theirs.arrays],
    )


def _located(pieces: Pieces, keys: Keys, rows: Rows, handles: list[Handle]) -> Read:
    pieces.check()
    found, order = plan.locate(rows, pieces.bounds, pieces.order)
    parts: dict[int, tuple[int, Rows | None]] = {}
    for piece, own in found.items():
        is_whole = isinstance(own, slice) and columns.count(own) == pieces.lengths[piece]
        parts[piece] = len(handles), None if is_whole else own
        handles.append(pieces.handles[piece])
    return Read(parts, order, keys)


def is_batch(value: object) -> bool:
    return isinstance(value, DataProto) or (
        isinstance(value, TensorDictBase) and value.batch_dims == 1
    )


def check_splittable(method: str, arguments: Collection[object]) -> None:
    """Refuse a `TensorDict` that is meant as a batch, but would go whole to every rank."""
    for value in arguments:
        if not isinstance(value, TensorDictBase):
            continue
        if value.batch_dims or not any(isinstance(other, Source) for other in arguments):
            raise DataProtoError(
                f"{method} splits its batches by row, but was given a TensorDict of batch_size "
                f"{list(value.batch_size)}. Build it with batch_size=[number_of_rows]."
            )


def common_length(method: str, sources: Sequence[Source]) -> int:
    lengths = {source.length for source in sources if source.has_columns}
    if len(lengths) > 1:
        raise DataProtoError(
            f"The batches given to {method} have {sorted(lengths)} rows, so their shards would not "
            "line up. Give them one length, or pass what is not split in meta_info."
        )
    return lengths.pop() if lengths else 0
