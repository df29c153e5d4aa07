"""`DataProto`: rows of tensors and objects, with their settings and measurements."""

from __future__ import annotations

import contextlib
import copy
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, overload

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils.data import DataLoader

from dataproto import columns, display, joining, scope, shard, sharing, storage, tensordicts, wire
from dataproto.columns import Key, Rows, children
from dataproto.equality import equal
from dataproto.errors import DataProtoError, RowIndexError
from dataproto.filler import FillerCheck
from dataproto.item import DataProtoItem
from dataproto.meta import (
    AUTO_PADDING_KEY,
    METRICS_KEY,
    MetaInfo,
    adopt_metrics,
    copy_meta,
    join_meta,
    update_meta,
)
from dataproto.metrics.device import moved
from dataproto.metrics.record import Metrics, MetricsLike
from dataproto.micro_batches import MicroBatches
from dataproto.scope import Scope, Watch
from dataproto.shard import ShardInfo
from dataproto.validation import as_batch, checked_length, key_list, missing, whole_number

Slice = slice  # Inside the class, `slice` is a method.
_PLAINLY = joining.How()


class DataProtoConfig:
    """Settings for every batch of this process."""

    auto_padding: bool = False
    """If True, every batch is dispatched as if its method had `pad=True`."""


class DataProto:
    """A batch: rows of tensors and objects, with their settings and measurements.

    - `batch`: a `TensorDict` of per-row tensors, dense or jagged, or None.
    - `non_tensor_batch`: per-row NumPy arrays. A list becomes one object a row.
    - `meta_info`: settings for the whole batch.
    - `metrics`: measurements, each counted once however the batch is cut and rejoined.

    An operation that is refused raises `DataProtoError`, and leaves the batch as it was.

    >>> data = DataProto({"ids": torch.arange(5)}, {"text": list("abcde")})
    >>> [len(part) for part in data.chunk(2)]
    [3, 2]
    >>> data[data.batch["ids"] > 2].non_tensor_batch["text"].tolist()
    ['d', 'e']

    Row operations work on jagged and nested columns, on no rows, and under `no_grad`,
    `inference_mode` and autocast. Jagged columns whose rows have the same lengths go on sharing
    their offsets, which torch needs for `a * b`. A method that works in place gives the batch a new
    `TensorDict`.

    A pickle is for transport. With protocol 5 each column is an out-of-band buffer, and a slice
    sends only its own bytes. Tensors arrive on the CPU, writable and without their autograd graph.
    """

    if TYPE_CHECKING:  # pyright takes a plain attribute of this class for an unknown descriptor.

        @property
        def batch(self) -> TensorDict: ...
        @batch.setter
        def batch(self, columns: TensorDictBase | Mapping[Any, Any] | None) -> None: ...

    non_tensor_batch: dict[str, Any]
    _meta_info: dict[str, Any]
    _metrics: Metrics
    _row_mask: Tensor | None  # None while no row is filler; `_set_mask` changes it
    _shard: ShardInfo | None = None  # set if these rows are a worker's share of a call
    # For a batch that a worker's method was given, or made from one (see `scope.py`):
    _scope: Scope | None = None
    _watch: Watch | None = None  # its own, or until it has one, that of the batch it was made from
    _needs_watch: bool  # With no default here, which would make `metrics` slower to read.

    def __init__(
        self,
        batch: TensorDictBase | Mapping[Any, Any] | None = None,
        non_tensor_batch: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        metrics: MetricsLike | None = None,
    ) -> None:
        self.batch = as_batch(batch)
        self.non_tensor_batch = _as_dict("non_tensor_batch", non_tensor_batch)
        if type(meta_info) is MetaInfo:  # Its metrics are these too, so they need their identity.
            adopt_metrics(meta_info)
        self._meta_info = _as_dict("meta_info", meta_info)
        self._row_mask, self._needs_watch = None, False
        real = _shard_mask_for(self._length())
        self._meta_info = copy_meta(self._meta_info, real)
        self._metrics = Metrics._of_rows(metrics, real)

    @property
    def meta_info(self) -> dict[str, Any]:
        """The settings for the whole batch."""
        if self._needs_watch:
            self._start_watch()
        if self._meta_info and METRICS_KEY in self._meta_info:
            # These need their identity before anyone can copy them. If they are no numbers, the
            # next operation says so, and until then they can be mended.
            with contextlib.suppress(DataProtoError):
                adopt_metrics(self._meta_info, self._metrics._real)
        return self._meta_info

    @meta_info.setter
    def meta_info(self, settings: dict[str, Any]) -> None:
        self._set_fields(self._metrics, settings)

    @property
    def metrics(self) -> Metrics:
        """The measurements that ride with this batch. A dict that is assigned is converted."""
        if self._needs_watch:
            self._start_watch()
        return self._metrics

    @metrics.setter
    def metrics(self, values: MetricsLike | None) -> None:
        self._set_fields(Metrics._of_rows(values, self._metrics._real), self._meta_info)

    @property
    def row_mask(self) -> Tensor:
        """One boolean a row, on the device of the tensors: False for filler that padding added."""
        device = next((column.device for _, column in columns.leaves(self.batch)), None)
        if self._row_mask is None:
            return torch.ones(len(self), dtype=torch.bool, device=device)
        if (check := self._filler_check()) is not None:
            check.note_read(self._row_mask)
        return moved(self._row_mask.clone(), device)

    @property
    def failed_tries(self) -> int:
        """In a queue's method, how often this piece has failed so far. Elsewhere it is 0.

        Put it in a seed, so that a retry draws other random numbers and the run still repeats.
        """
        return 0 if self._scope is None else self._scope.failed_tries

    # Constructing

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[Any, Any] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        num_batch_dims: int = 1,
        auto_padding: bool = False,
        *,
        metrics: MetricsLike | None = None,
    ) -> Self:
        """A batch of tensor columns and non-tensor columns, all with the same number of rows.

        `num_batch_dims` must be 1. With `auto_padding`, every call pads this batch as if its
        method had `pad=True`.

        >>> data = DataProto.from_dict({"ids": torch.ones(2, 8)}, {"source": ["math", "code"]})
        >>> len(data)
        2
        """
        if num_batch_dims != 1:
            raise DataProtoError(
                f"A batch has one batch dimension, not {num_batch_dims}. Flatten the others."
            )
        if isinstance(tensors, TensorDictBase):
            tensors = children(tensors)
        data = cls(tensors, non_tensors, meta_info, metrics)
        if auto_padding:
            data.meta_info[AUTO_PADDING_KEY] = True
        return data

    @classmethod
    def from_single_dict(
        cls,
        data: Mapping[str, Any],
        meta_info: Mapping[str, Any] | None = None,
        auto_padding: bool = False,
        *,
        metrics: MetricsLike | None = None,
    ) -> Self:
        """`from_dict` for one dict: tensors go to `batch`, and the rest to `non_tensor_batch`."""
        data = _as_dict("data", data)
        tensors = {name: v for name, v in data.items() if isinstance(v, Tensor | TensorDictBase)}
        others = {name: value for name, value in data.items() if name not in tensors}
        return cls.from_dict(tensors, others, meta_info, auto_padding=auto_padding, metrics=metrics)

    @classmethod
    def from_tensordict(
        cls,
        tensor_dict: TensorDictBase,
        meta_info: Mapping[str, Any] | None = None,
        num_batch_dims: int = 1,
        *,
        metrics: MetricsLike | None = None,
    ) -> Self:
        """The inverse of `to_tensordict`. Non-tensor columns come back as arrays of objects."""
        batch, non_tensors, settings, carried, row_mask = tensordicts.take_apart(tensor_dict)
        settings |= meta_info or {}
        data = cls.from_dict(batch, non_tensors, settings, num_batch_dims, metrics=carried)
        if data.batch is not None and (names := columns.names_of(tensor_dict)):
            data.batch.names = names[:1]
        if (running := scope.running()) is not None:  # A `TensorDict` cannot tell whose it is.
            data._descend(running, None)
            data._shard = running.tensordict_info
        if row_mask is not None:
            data._set_mask(row_mask)
        if metrics:
            data.metrics.merge(metrics)
        return data

    @classmethod
    def concat(cls, data: Iterable[DataProto], pad_values: Mapping[Key, Any] | None = None) -> Self:
        """Join batches by row, and merge their settings and metrics.

        Parts that have rows must have the same columns. Tensors must agree in dtype and width,
        but a column named in `pad_values` is right-padded with that value to the widest.

        >>> parts = [DataProto({"ids": torch.tensor([row])}) for row in ([1], [2, 3])]
        >>> DataProto.concat(parts, pad_values={"ids": 0}).batch["ids"].tolist()
        [[1, 0], [2, 3]]

        Differences that come only from how the rows fell among the parts are removed:

        - A part with no rows or no columns gives only its settings and metrics.
        - NumPy arrays take their common dtype, and raise if that would change a value.
        - Where NumPy made a dimension of equally long lists, each row is a list again.
        - Jagged tensors become ragged on the axis in which their rows differ.
        """
        if isinstance(data, DataProto) or not isinstance(data, Iterable):
            raise DataProtoError("concat takes a list of batches: DataProto.concat([a, b]).")
        how = _PLAINLY if pad_values is None else joining.How(_as_dict("pad_values", pad_values))
        return cls._concat(dict(enumerate(data)), how)

    @classmethod
    def load_from_disk(cls, filepath: str | os.PathLike[str], allow_pickle: bool = False) -> Self:
        """Read a saved batch. `allow_pickle` lets the file run code: use it for your own only.

        Plain data needs no pickle: None, numbers, text, bytes, lists, tuples, sets, dicts, arrays
        and tensors, nested up to 100 deep. A damaged, foreign or newer file raises
        `DataProtoError`. NumPy 1.26 loads a `StringDType` column as objects.
        """
        data = cls._of(*storage.load(filepath, allow_pickle))
        data._length()
        return data

    # Rows: a slice shares memory with its batch, and any other choice is a copy

    @overload
    def __getitem__(self, item: int) -> DataProtoItem: ...
    @overload
    def __getitem__(self, item: Slice | Sequence[int] | np.ndarray | Tensor) -> Self: ...
    def __getitem__(self, item: Any) -> DataProtoItem | Self:
        """One row for an integer; a batch for a slice, a list of positions or a boolean mask.

        A `torch.uint8` index raises, since torch would take it for a mask and NumPy for positions.
        """
        if type(item) is int:
            return self._item(item)
        if isinstance(item, Tensor | np.ndarray) and not item.ndim:
            item = item.item()
        if isinstance(item, numbers.Integral) and not isinstance(item, bool):
            return self._item(int(item))
        return self._choose(columns.resolve(item, self._length()))

    def __iter__(self) -> Iterator[DataProtoItem]:
        return map(self._item, range(len(self)))

    def slice(
        self, start: int | None = None, end: int | None = None, step: int | None = None
    ) -> Self:
        """The same as `data[start:end:step]`."""
        return self[start:end:step]

    def select_idxs(self, idxs: Sequence[int] | np.ndarray | Tensor) -> Self:
        """A copy of the rows at these positions, or of those where a boolean mask is True."""
        return self._choose(columns.resolve(idxs, self._length()))

    def chunk(self, chunks: int) -> list[Self]:
        """Exactly `chunks` parts whose sizes differ by at most one, the larger first."""
        slices = columns.even_slices(self._length(), whole_number("chunks", chunks, 1))
        return self._cut(slices)

    def split(self, split_size: int) -> list[Self]:
        """Parts of `split_size` rows, but for the last. A batch of no rows is one part."""
        length, size = self._length(), whole_number("split_size", split_size, 1)
        starts = range(0, max(length, 1), size)
        return self._cut([slice(start, min(start + size, length), 1) for start in starts])

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> Self:
        """Repeat each row: a, b become a, a, b, b, or a, b, a, b without `interleave`.

        Each repeat has its own lists, dicts and sets. Other objects, such as images, are shared.
        """
        rows, times = np.arange(self._length()), whole_number("repeat_times", repeat_times, 0)
        return self._choose(rows.repeat(times) if interleave else np.tile(rows, times))

    def sample_level_repeat(self, repeat_times: Sequence[int] | np.ndarray | Tensor) -> Self:
        """Each row as many times as its own count says."""
        length, times = self._length(), columns.as_array(repeat_times)
        if times.shape != (length,) or (
            length and (times.dtype.kind not in "iu" or min(times) < 0)
        ):
            raise DataProtoError(
                f"repeat_times must be {length} whole numbers, one a row and none negative."
            )
        return self._choose(np.arange(length).repeat(times.astype(np.int64)))

    def group_by(self, key: Key) -> dict[Any, Self]:
        """The rows of each value of a column, in first-seen order."""
        groups: dict[Any, list[int]] = {}
        column = self._column(key)
        if column.ndim != 1 or isinstance(column, TensorDictBase):
            raise DataProtoError(f"Cannot group by {key!r}, which has more than one value a row.")
        for row, value in enumerate(column.tolist()):
            try:
                value = value.tolist() if isinstance(value, Tensor) else value
                groups.setdefault(np.nan if equal(value, np.nan) else value, []).append(row)
            except TypeError as error:
                raise DataProtoError(
                    f"Cannot group by {key!r}: row {row} holds a {type(value).__name__}. "
                    "Use a column of numbers, text or tuples."
                ) from error
        return {value: self[rows] for value, rows in groups.items()}

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Self]:
        """Mini-batches, the last maybe smaller. To shuffle, pass `{"shuffle": True}`."""
        size = whole_number("mini_batch_size", mini_batch_size, 1)
        epochs = whole_number("epochs", epochs, 0)
        generator = None if seed is None else torch.Generator().manual_seed(int(seed))
        options = {"generator": generator, **(dataloader_kwargs or {})}
        data = self._shallow_copy()  # A later reorder must not reach an epoch under way.
        rows: Any = range(len(data))
        try:
            loader = DataLoader(rows, batch_size=size, **options) if rows else ()
        except (TypeError, ValueError) as error:
            raise DataProtoError(f"Cannot use these dataloader_kwargs: {error}") from error
        return (data[indices] for _ in range(epochs) for indices in loader)

    def micro_batches(
        self, max_tokens: float, by: Key = "attention_mask", padded: bool = False
    ) -> MicroBatches[Self]:
        """Cut the batch into few parts of near-equal cost, none of which is over `max_tokens`.

        A row's cost is the sum of its values in the column `by`, and a row over the budget raises.
        A part costs the sum of its rows, as for a model that packs them. With `padded` it costs
        its number of rows times its costliest row, as for a model that pads.

        In a call with `balance=by`, every rank gets the same number of parts. A rank with too few
        rows gets parts of filler. Its method must read their `row_mask`, or it raises on returning,
        unless it reads no `total` and passes the parts' results to `join`.

        >>> data = DataProto({"length": torch.tensor([6, 1, 4, 3])})
        >>> parts = data.micro_batches(8, by="length")
        >>> [part.batch["length"].tolist() for part in parts]
        [[6, 1], [4, 3]]
        >>> parts.join(part.batch["length"] * 10 for part in parts).tolist()
        [60, 10, 40, 30]

        The parts are as few as first-fit-decreasing packing can make. With `balance=by`, call this
        on the whole shard: after a row operation it raises on every rank, as a row over the budget
        does. Columns may change, as long as `by` does not grow. A rank with no rows has none to
        copy, so it needs `pad=True`. With another `by`, each rank plans alone.

        A rank finds the common number from all shards' costs, which come with its rows. That took
        at most 20 ms for 300 shards of 256 rows.
        """
        return MicroBatches(self, max_tokens, by, padded)

    def reorder(self, indices: Sequence[int] | np.ndarray | Tensor) -> None:
        """Keep the rows at these positions, in this order, in place."""
        self._set_rows(self.select_idxs(indices))

    def padding(
        self, padding_size: int, padding_candidate: Literal["", "first", "last"] = ""
    ) -> None:
        """Append filler in place: copies of the last row, or of the "first"."""
        if padding_candidate not in ("", "first", "last"):
            raise DataProtoError(
                f"padding_candidate must be 'first' or 'last', not {padding_candidate!r}."
            )
        size = whole_number("padding_size", padding_size, 0)
        if size:
            self._set_rows(self._with_filler([0 if padding_candidate == "first" else -1] * size))
        self._shard = shard.for_part(self._shard)  # also on a rank that needed no filler

    # Columns

    def select(
        self,
        batch_keys: Iterable[Key] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
        deepcopy: bool = False,
    ) -> Self:
        """A batch of the named keys that shares their tensors. None keeps all of a field.

        As in verl, a missing tensor raises, and another missing key is passed over.
        """
        self._length()
        keys = None if batch_keys is None else self._tensor_keys(batch_keys)
        batch = None if self.batch is None else columns.shallow_copy(self.batch, keys)
        arrays = _only(dict(self.non_tensor_batch), non_tensor_batch_keys)
        data = self._with_rows(batch, arrays, self._row_mask, same_rows=True)
        if meta_info_keys is not None:
            data._meta_info = MetaInfo(_only(data._meta_info, meta_info_keys))
        if deepcopy:
            data.non_tensor_batch = copy.deepcopy(data.non_tensor_batch)
            data._meta_info = MetaInfo(copy.deepcopy(data._meta_info))
            data._set_mask(data._row_mask)
        return data

    def pop(
        self,
        batch_keys: Iterable[Key] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
    ) -> Self:
        """Move the named keys to a new batch. The metrics stay here."""
        tensors = self._tensor_keys(batch_keys)
        arrays = _present("non_tensor_batch", self.non_tensor_batch, non_tensor_batch_keys)
        settings = _present("meta_info", self.meta_info, meta_info_keys)
        taken = self.select(tensors, arrays, settings)
        taken._metrics = Metrics._of_rows(None, self._row_mask)
        if tensors:
            self.batch = columns.without(self.batch, tensors)
        else:
            taken.batch = None
        for name in arrays:
            del self.non_tensor_batch[name]
        for name in settings:
            del self.meta_info[name]
        return taken

    def pop_metrics(self) -> Metrics:
        """Take the metrics off this batch."""
        taken = self._metrics
        self._set_fields(Metrics._of_rows(None, taken._real), self._meta_info)
        taken._real = None
        return taken

    def rename(
        self,
        old_keys: str | Iterable[Key] | None = None,
        new_keys: str | Iterable[Key] | None = None,
    ) -> Self:
        """Rename columns in place, all at once, so that two can swap."""
        old, new = key_list(old_keys), key_list(new_keys)
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            raise DataProtoError(f"Cannot rename {old} to {new}: give each column one new name.")
        tensors = [key for key in old if self._has_tensor(key)]
        renamed = self._shallow_copy()
        taken = renamed.pop(tensors, [key for key in old if key not in tensors])
        for old_key, new_key in zip(old, new):
            if renamed._has_tensor(new_key) or new_key in renamed.non_tensor_batch:
                raise DataProtoError(
                    f"Cannot rename {old_key!r} to {new_key!r}, which exists. Pop that one first."
                )
            if old_key in tensors:
                try:
                    renamed.batch.set(new_key, taken.batch.get(old_key))
                except (KeyError, RuntimeError) as error:
                    raise DataProtoError(f"A column cannot be named {new_key!r} here.") from error
            else:
                renamed.non_tensor_batch[new_key] = taken.non_tensor_batch[old_key]
        self._set_rows(renamed)
        return self

    def union(self, other: DataProto) -> Self:
        """Add the columns, settings and metrics of `other`, in place. What both have must agree."""
        if not isinstance(other, DataProto):
            raise DataProtoError(
                f"Cannot union a batch with a {type(other).__name__}. "
                "With a future, write future.union(batch), or batch.union(future.get())."
            )
        ours, theirs = self._length(), other._length()
        tensors, added, batch = children(self.batch), children(other.batch), self.batch
        if ours != theirs and self._has_columns() and other._has_columns():
            raise DataProtoError(f"Cannot union batches of {ours} and {theirs} rows.")
        if added:
            device = other.batch.device
            device = None if tensors and batch.device != device else device
            tensors = joining.union_tables(tensors, added)
            names = (batch is not None and columns.names_of(batch)) or columns.names_of(other.batch)
            batch = columns.assemble(tensors, other.batch.batch_size, device, names)
        elif other.non_tensor_batch and not tensors:
            batch = None
        # A batch whose columns were all popped still knows which of its rows are filler.
        length = theirs if other._has_columns() else ours
        row_mask = self._row_mask if ours == length else None
        if other._row_mask is not None and theirs == length:
            row_mask = other._row_mask if row_mask is None else row_mask & other._row_mask
        arrays = joining.union_tables(self.non_tensor_batch, other.non_tensor_batch)
        meta_info = join_meta({0: self._settings(), 1: other._settings()}, "union")
        self.metrics.merge(other._metrics)  # The last step that can fail, and it fails whole.
        self.batch = batch
        self.non_tensor_batch.update(arrays)
        update_meta(self._meta_info, meta_info)
        if other._scope is not None and not (self._scope and self._scope.is_open):
            self._descend(other._scope, other._watch)
        if row_mask is not None or self._row_mask is not None:
            self._set_mask(row_mask)
        if self._shard is None and other._shard is not None and theirs == length:
            self._shard = other._shard
        return self

    def to(self, device: torch.device | str | int) -> Self:
        """Move the tensor columns, in place."""
        try:
            target = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise DataProtoError(f"{device!r} is not a device: {error}") from error
        self._length()
        if self.batch is not None:
            self.batch = columns.moved(self.batch, target)
        return self

    # Reading

    def __len__(self) -> int:
        self.batch = as_batch(self.batch)
        if self.non_tensor_batch and not children(self.batch):
            return len(next(iter(self.non_tensor_batch.values())))
        return 0 if self.batch is None else self.batch.batch_size[0]

    def total(self, column: Key) -> int | float:
        """The sum of a column over all the real rows of the call that this batch is a part of.

        The method must name the column in `totals=`. Dividing each part's summed loss by it gives
        the mean over the whole call, with no collective. Outside a call it is the sum over this
        batch's own real rows.

        A method that got filler must also read `row_mask`, or it raises on returning.

        >>> DataProto({"mask": torch.tensor([[1, 1, 0], [1, 0, 0]])}).total("mask")
        3

        A total is never sent with a result or saved. On a batch that the method builds anew, it
        raises.
        """
        if (check := self._filler_check()) is not None:
            check.note_total(self._row_mask)
        if self._shard is not None:
            return self._shard.total(column)
        if (running := scope.running()) is not None and running.has_totals:
            raise DataProtoError(
                f"This batch was built inside a method that has totals, so its total of {column!r} "
                "would be this rank's alone. For the call's, use total() of the method's input or "
                "of a part of it. For this batch's own, sum the column."
            )
        return shard.total_of(self._row_sums(column)[self._real_rows().numpy()])

    def equals(self, other: object) -> bool:
        """Whether all four fields have equal values. NaN equals NaN.

        Two objects are equal if `==` says so or if they would pickle the same state, so a tokenizer
        equals its copy. `union` and `concat` compare in the same way.
        """
        return (
            isinstance(other, DataProto)
            and (self._length() == other._length() or not self._has_columns())
            and equal(children(self.batch), children(other.batch))
            and equal(self.non_tensor_batch, other.non_tensor_batch)
            and equal(copy_meta(self._settings()), copy_meta(other._settings()))
            and self._metrics == other._metrics
        )

    def __eq__(self, other: object) -> bool:
        return self.equals(other)

    def check_consistency(self) -> None:
        """Raise unless every column has as many rows."""
        self._length()

    def is_padding_enabled(self) -> bool:
        """Whether calls pad this batch, by its own `auto_padding` or by `DataProtoConfig`'s."""
        return bool(self._meta_info.get(AUTO_PADDING_KEY) or DataProtoConfig.auto_padding)

    def to_tensordict(self) -> TensorDictBase:
        """One `TensorDict`, with the other fields as non-tensor entries.

        Join batches with `concat`: under tensordict 0.10, `torch.cat` of these keeps only the first
        one's settings and metrics.
        """
        return tensordicts.put_together(self._length(), *self._shallow_copy()._fields())

    def get_data_info(self) -> str:
        """A table of the columns, with their dtypes, shapes and sizes. It is also the `repr`."""
        return repr(self)

    def print_size(self, prefix: str = "") -> None:
        """Print the bytes that the tensor and the non-tensor columns take, after `prefix`."""
        self._length()
        print(display.sizes(self.batch, self.non_tensor_batch, prefix))

    def __repr__(self) -> str:
        title, arrays = f"{type(self).__name__}: {len(self)} rows", self.non_tensor_batch or {}
        return display.table(title, self.batch, arrays, self._meta_info or (), self._metrics)

    def save_to_disk(self, filepath: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which appears whole or not at all.

        It keeps all four fields and the row mask. Every later release opens it. Version 2 has:

        - the metadata `format` ("dataproto"), `version`, and a `sha256` of every tensor's name,
          dtype, shape and bytes.
        - `batch/NAME` for each dense column of a common dtype, which any safetensors tool reads.
        - `layout`, the fields as JSON in the encoding of `dataproto/plain.py`.
        - `heap`, all other bytes, which `layout` refers to by range.

        Version 1 is the same, without labels and distributions in the metrics.
        """
        storage.save(filepath, self._shallow_copy()._fields())

    def __copy__(self) -> Self:
        return self._shallow_copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        data = self._take(np.arange(self._length()))
        data.non_tensor_batch = copy.deepcopy(self.non_tensor_batch, memo)
        data._meta_info = MetaInfo(copy.deepcopy(self._meta_info, memo))
        data._set_mask(data._row_mask)
        data._shard = self._shard
        return data

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        batch, arrays, meta_info, metrics, row_mask = self._shallow_copy()._fields()
        encoded = {name: wire.encode(array, int(protocol)) for name, array in arrays.items()}
        batch = None if batch is None else wire.encode(batch, int(protocol))
        return self._decode, (batch, encoded, *wire.compact((meta_info, metrics, row_mask)))

    # Private

    @classmethod
    def _of(
        cls,
        batch: TensorDictBase | None,
        non_tensor_batch: dict[str, Any],
        meta_info: dict[str, Any],
        metrics: Metrics,
        row_mask: Tensor | None,
    ) -> Self:
        """A batch of fields that are known to be sound, and are nobody else's."""
        data = cls.__new__(cls)
        meta_info = meta_info if type(meta_info) is MetaInfo else MetaInfo(meta_info)
        data.batch, data.non_tensor_batch, data._meta_info = batch, non_tensor_batch, meta_info
        data._metrics, data._row_mask, data._needs_watch = metrics, None, False
        if row_mask is not None:
            data._set_mask(row_mask)
        return data

    @classmethod
    def _decode(cls, batch: wire.Encoded | None, arrays: dict[str, Any], *rest: Any) -> Self:
        decoded = {name: wire.decode(array) for name, array in arrays.items()}
        data = cls._of(None if batch is None else wire.decode(batch), decoded, *rest)
        if (running := scope.running()) is not None and running.is_reading_arguments:
            data._arrive_in(running)  # It was sent inside another value, such as a list.
        return data

    @classmethod
    def _concat(cls, parts: Mapping[int, DataProto], how: joining.How) -> Self:
        """`concat` of parts by their numbers, which errors name."""
        data = cls._joined(parts, how)
        for part in parts.values():
            if part._scope is not None and part._scope.is_open:
                data._descend(part._scope, part._watch)
                data._set_mask(data._row_mask)
                break
        return data

    @classmethod
    def _joined(cls, parts: Mapping[int, DataProto], how: joining.How) -> Self:
        metrics, length, full, shards = Metrics(), {}, {}, []
        for number, part in parts.items():
            if not isinstance(part, DataProto):
                raise DataProtoError(f"Cannot concat: part {number} is a {type(part).__name__}.")
            length[number] = part._length()
            if part._has_columns():
                full[number] = part
                if part._shard is not None:
                    shards.append(part._shard)
            metrics.merge(part._metrics)
        meta_info = join_meta({n: part._settings() for n, part in parts.items()}, "concat")
        if not full:
            batch = columns.assemble({}, (sum(length.values()),)) if any(length.values()) else None
            return cls._of(batch, {}, meta_info, metrics, None)
        # A part with no rows says nothing of a column: `torch.tensor([])` is a float, and flat.
        rows = sum(length[number] for number in full)
        if not rows:
            number = max(full, key=lambda number: full[number]._dimensions())
            full, how = {number: full[number]}, _PLAINLY
        elif 0 in length.values():
            full = {number: part for number, part in full.items() if length[number]}
        first = next(iter(full.values()))
        for key in how.pad_values:
            first._column(key)
        tables = {number: children(part.batch) for number, part in full.items()}
        tensors = joining.concat_tables(tables, "batch", how)
        tables = {number: part.non_tensor_batch for number, part in full.items()}
        arrays = joining.concat_tables(tables, "non_tensor_batch", how)
        for array in arrays.values():
            sharing.separate_repeats(array)
        batch = None if first.batch is None else columns.rebuild(tensors, rows, first.batch)
        row_mask = None
        if any(part._row_mask is not None for part in full.values()):
            row_mask = torch.cat([part._real_rows() for part in full.values()])
            row_mask = row_mask if how.order is None else columns.take(row_mask, how.order)
        data = cls._of(batch, arrays, meta_info, metrics, row_mask)
        if shards:
            data._shard = shard.for_join(shards)
        return data

    def _fields(self) -> storage.Saved:
        meta_info = dict(self._meta_info)
        return self.batch, self.non_tensor_batch, meta_info, self._metrics, self._row_mask

    def _length(self) -> int:
        """`len`, after checking the fields, which users may have assigned to."""
        if type(self.batch) is not TensorDict:
            self.batch = as_batch(self.batch)
        if self.non_tensor_batch is None or self._meta_info is None:
            self.non_tensor_batch, self.meta_info = (
                self.non_tensor_batch or {},
                self._meta_info or {},
            )
        length = checked_length(self.batch, self.non_tensor_batch)
        if self._row_mask is not None and len(self._row_mask) != length:
            if self._has_columns():
                raise DataProtoError(
                    f"This batch was padded to {len(self._row_mask)} rows, but its columns were "
                    f"replaced by ones of {length}. Unpad it first, or build a new batch."
                )
            self._set_mask(None)
        return length

    def _settings(self) -> dict[str, Any]:
        """`meta_info`, for the library's own reading."""
        if METRICS_KEY in self._meta_info:
            adopt_metrics(self._meta_info, self._metrics._real)
        return self._meta_info

    def _has_column(self, key: Key) -> bool:
        return self._has_tensor(key) or key in self.non_tensor_batch

    def _row_sums(self, key: Key) -> np.ndarray:
        return shard.row_sums(self._column(key), key)

    def _has_columns(self) -> bool:
        return bool(self.non_tensor_batch or children(self.batch))

    def _dimensions(self) -> int:
        """Of all columns together. Of several empty batches, that with the most says the most."""
        tensors = (column for _, column in columns.leaves(self.batch))
        return sum(column.ndim for column in (*tensors, *self.non_tensor_batch.values()))

    def _has_tensor(self, key: Key) -> bool:
        if isinstance(key, str):
            return key in children(self.batch)
        if not isinstance(key, tuple):
            raise DataProtoError(f"A column's name is a string or a tuple of them, not {key!r}.")
        column = self.batch
        for name in key:
            column = children(column).get(name) if isinstance(column, TensorDictBase) else None
        return column is not None

    def _column(self, key: Key) -> Any:
        self._length()
        if self._has_tensor(key):
            return self.batch.get(key)
        if key not in self.non_tensor_batch:
            raise missing("this batch", key, [*children(self.batch), *self.non_tensor_batch])
        return self.non_tensor_batch[key]

    def _tensor_keys(self, keys: Iterable[Key] | None) -> list[Key]:
        keys, present = key_list(keys), children(self.batch)
        for key in keys:
            if not (type(key) is str and key in present) and not self._has_tensor(key):
                raise missing("batch", key, present)
        return keys

    def _real_rows(self) -> Tensor:
        if self._row_mask is None:
            return torch.ones(len(self), dtype=torch.bool, device="cpu")
        return self._row_mask

    def _with_rows(
        self, batch: Any, arrays: dict[str, Any], row_mask: Tensor | None, same_rows: bool = False
    ) -> Self:
        data = object.__new__(type(self))  # Not by `_of`, whose call is a cost in every operation.
        data.batch, data.non_tensor_batch, data._row_mask = batch, arrays, row_mask
        data._meta_info = copy_meta(self._meta_info, self._metrics._real)
        data._metrics, data._needs_watch = self._metrics.copy(), False
        if self._shard is not None:
            data._shard = self._shard if same_rows else shard.for_part(self._shard)
        if self._scope is not None:
            data._descend(self._scope, self._watch)
        if row_mask is not None:
            data._set_mask(row_mask)
        return data

    def _shallow_copy(self) -> Self:
        self._length()
        batch = None if self.batch is None else columns.shallow_copy(self.batch)
        return self._with_rows(batch, dict(self.non_tensor_batch), self._row_mask, same_rows=True)

    def _take(self, rows: Rows) -> Self:
        return self._with_rows(
            None if self.batch is None else columns.take(self.batch, rows),
            {name: array[rows] for name, array in self.non_tensor_batch.items()},
            None if self._row_mask is None else columns.take(self._row_mask, rows),
        )

    def _choose(self, rows: Rows) -> Self:
        """`_take`, where a row may be chosen more than once."""
        data = self._take(rows)
        if not isinstance(rows, slice):
            for array in filter(sharing.holds_containers, data.non_tensor_batch.values()):
                sharing.separate_rows(array, np.flatnonzero(np.bincount(rows)[rows] > 1))
        return data

    def _separate(self, rows: np.ndarray) -> None:
        """Give these rows lists, dicts and sets of their own. The arrays must be this batch's."""
        for array in filter(sharing.holds_containers, self.non_tensor_batch.values()):
            sharing.separate_rows(array, rows)

    def _cut(self, slices: list[Slice]) -> list[Self]:
        batches = [None] * len(slices) if self.batch is None else columns.cut(self.batch, slices)
        return [
            self._with_rows(
                batch,
                {name: array[rows] for name, array in self.non_tensor_batch.items()},
                None if self._row_mask is None else self._row_mask[rows],
            )
            for batch, rows in zip(batches, slices)
        ]

    def _item(self, row: int) -> DataProtoItem:
        length = self._length()
        if not -length <= row < length:
            raise RowIndexError(f"There is no row {row} in a batch of {length} rows.")
        item = DataProtoItem(None, {}, copy_meta(self._settings()), self._metrics.copy())
        item._read_row(self.batch, self.non_tensor_batch, row % length)
        item._is_real = self._row_mask is None or bool(self._row_mask[row])
        item._shard = self._shard
        if self._scope is not None and self._scope.is_open:
            item._descend(self._scope, self._watch)
        return item

    def _with_filler(self, copies_of: Sequence[int] | np.ndarray) -> Self:
        length = self._length()
        if not length:
            raise DataProtoError("Cannot pad a batch that has no rows to copy.")
        padded = self._take(np.concatenate([np.arange(length), np.mod(copies_of, length)]))
        padded._set_mask(padded._real_rows() & (torch.arange(len(padded), device="cpu") < length))
        padded._separate(np.arange(length, len(padded)))
        padded._group_filler()
        return padded

    def _filler_from(self, row: int) -> Self:
        """A batch of one filler row."""
        filler = self._take(np.array([row]))
        filler._set_mask(torch.zeros(1, dtype=torch.bool, device="cpu"))
        filler._separate(np.arange(1))
        filler._group_filler()
        return filler

    def _group_filler(self) -> None:
        """In a call with `together`, put the filler in a group that has no real row."""
        if self._row_mask is None or self._shard is None or self._shard.filler_group is None:
            return
        key, value = self._shard.filler_group
        if self._has_column(key):
            column = shard.with_value(self._column(key), ~self._row_mask, value)
            if self._has_tensor(key):
                self.batch.set(key, column)
            else:
                self.non_tensor_batch[str(key)] = column

    def _set_rows(self, source: DataProto) -> None:
        self.batch, self.non_tensor_batch = source.batch, source.non_tensor_batch
        self._shard = source._shard
        self._set_mask(source._row_mask)

    def _set_mask(self, row_mask: Tensor | None) -> None:
        """The metrics are told too, so that they can leave the filler out."""
        self._row_mask = self._metrics._real = row_mask
        if isinstance(verls := self._meta_info.get(METRICS_KEY), Metrics):
            verls._real = row_mask
        if row_mask is not None and self._scope is not None and self._scope.is_open:
            self._scope.filler.note_derived(row_mask)

    # Inside a worker's method

    def _filler_check(self) -> FillerCheck | None:
        """That of the method which uses these rows, even if it kept them from an earlier call."""
        if self._scope is not None and self._scope.is_open:
            return self._scope.filler
        running = None if self._shard is None else scope.running()
        return None if running is None else running.filler

    def _arrive_in(self, running: Scope) -> None:
        self._descend(running, None)
        if self._row_mask is not None:
            running.filler.note_given(self._row_mask)

    def _descend(self, origin: Scope, watch: Watch | None) -> None:
        """Note that this batch was made from one with this scope and watch."""
        if origin.is_open:
            self._scope, self._watch, self._needs_watch = origin, watch, True

    def _start_watch(self) -> None:
        if self._scope is not None and self._scope.is_open:
            self._watch = Watch(self._metrics, self._meta_info, self._watch)
            self._scope.watches.append(self._watch)
        else:
            self._scope = self._watch = None
        self._needs_watch = False

    def _set_fields(self, metrics: Metrics, meta_info: dict[str, Any]) -> None:
        if self._needs_watch:
            self._start_watch()
        self._metrics, self._meta_info = metrics, meta_info
        if self._watch is not None:
            self._watch.metrics, self._watch.meta_info = metrics, meta_info


def _shard_mask_for(length: int) -> Tensor | None:
    """A method's results line up with its rows, so a new batch of as many has the same filler."""
    mask = None if (running := scope.running()) is None else running.filler.shard_mask
    return mask if mask is not None and len(mask) == length else None


def _as_dict(field: str, given: Mapping[Any, Any] | None) -> dict[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise DataProtoError(f"{field} must be a dict, not a {type(given).__name__}.")
    return {} if given is None else dict(given)


def _only(values: dict[str, Any], keys: Iterable[str] | None) -> dict[str, Any]:
    return values if keys is None else {key: values[key] for key in key_list(keys) if key in values}


def _present(field: str, values: dict[str, Any], keys: Iterable[str] | None) -> list[str]:
    keys = list(dict.fromkeys(key_list(keys)))
    for key in keys:
        if key not in values:
            raise missing(field, key, values)
    return keys
