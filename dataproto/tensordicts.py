"""A batch as one `TensorDict` with non-tensor entries, the form that verl's engines take."""

from collections.abc import Mapping
from typing import Any

from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from torch import Tensor

from dataproto import columns
from dataproto.errors import DataProtoError
from dataproto.metrics.record import Metrics

_METRICS, _ROW_MASK = "_dataproto_metrics", "_dataproto_row_mask"


def put_together(
    length: int,
    batch: TensorDictBase | None,
    arrays: dict[str, Any],
    meta_info: dict[str, Any],
    metrics: Metrics,
    row_mask: Tensor | None,
) -> TensorDictBase:
    result: Any = batch if columns.children(batch) else columns.assemble({}, (length,))
    names = [*columns.children(batch), *arrays, *meta_info]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise DataProtoError(f"Cannot make one TensorDict: {twice} are in two fields. Rename them.")
    for name, array in arrays.items():
        # tensordict cannot stack nothing.
        rows = [NonTensorData(value, batch_size=[]) for value in array]
        result.set(
            name, NonTensorStack(*rows) if rows else NonTensorData(_NoRows(), batch_size=[0])
        )
    for name, value in {**meta_info, **({_METRICS: _Boxed(metrics)} if metrics else {})}.items():
        boxed = _Opened(value) if isinstance(value, Metrics) else value
        result.set(name, NonTensorData(boxed, batch_size=[length]))
    return result if row_mask is None or row_mask.all() else result.set(_ROW_MASK, row_mask)


def take_apart(source: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], Metrics, Any]:
    """The tensors, non-tensor columns, settings, metrics and row mask."""
    if not isinstance(source, TensorDictBase):
        raise DataProtoError(f"Expected a TensorDict, not a {type(source).__name__}.")
    tensors, arrays, meta_info = {}, {}, {}
    for name, value in columns.children(source).items():
        if isinstance(value, NonTensorStack) and any(map(_is_box, value.tolist()[:1])):
            # TensorDicts with different metrics were concatenated.
            meta_info[name] = Metrics([boxed.metrics for boxed in value.tolist()])
        elif isinstance(value, NonTensorStack):
            arrays[name] = columns.object_column(value.tolist())
        elif not isinstance(value, NonTensorData):
            tensors[name] = value
        elif isinstance(value.data, _NoRows):
            arrays[name] = columns.object_column([])
        else:
            meta_info[name] = value.data.metrics if _is_box(value.data) else value.data
    row_mask = tensors.pop(_ROW_MASK).bool().cpu() if _ROW_MASK in tensors else None
    return tensors, arrays, meta_info, meta_info.pop(_METRICS, Metrics()), row_mask


def verl_metrics(source: TensorDictBase) -> Mapping[str, Any] | None:
    """The dict under `metrics`, where verl's engines record."""
    entry = columns.children(source).get("metrics")
    is_dict = isinstance(entry, NonTensorData) and isinstance(entry.data, Mapping)
    return entry.data if is_dict else None  # type: ignore[union-attr]


class _NoRows:
    """Stands for a non-tensor column of a batch that has no rows."""


class _Boxed:
    """Keeps tensordict from taking a `Metrics`, which is a mapping, for nested columns."""

    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics


class _Opened(dict[str, Any]):
    """verl's `metrics` entry, which its programs read and write as a dict of lists."""

    @property
    def metrics(self) -> Metrics:
        metrics = Metrics(self)
        self.clear()
        self.update(metrics)  # What was written here now has an identity, for every reader.
        return metrics

    def __eq__(self, other: object) -> bool:
        # When it concatenates, tensordict keeps one of two equal values. Two measurements stay two.
        return self is other if isinstance(other, _Opened) else super().__eq__(other)


def _is_box(value: Any) -> bool:
    return isinstance(value, _Boxed | _Opened)
