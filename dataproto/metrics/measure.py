"""From the value, weight and mask that a user gives to one measurement."""

import functools
import math
import numbers
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataproto import jagged
from dataproto.errors import DataProtoError
from dataproto.metrics import buckets, device, distribution, stats
from dataproto.metrics.device import OnDevice
from dataproto.metrics.labels import Labels
from dataproto.metrics.stats import Stats

Measurement = float | Stats | OnDevice
Operand = float | np.ndarray | Tensor

_NUMPY_DTYPES = {torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool}
# Labels with more elements each are measured one by one, in the cache; with fewer, all at once.
_ELEMENTS_WORTH_A_PASS = 4000
_BLOCK = 1 << 20  # A longer array is measured in blocks, so that its wide copies stay small.


def measure(
    key: str,
    value: Any,
    weight: Any,
    mask: Any,
    skip_nan: bool,
    counted: bool = False,
    labels: Labels | None = None,
) -> tuple[Sequence[Measurement], float]:
    """The measurement and then one for each label, and their weight if they are single numbers.

    With `counted` they are distributions.
    """
    if labels is not None and labels.codes is None:
        (whole,), weight = measure(key, value, weight, mask, skip_nan, counted)
        return (whole, whole), weight
    masks = _listed(mask)
    if isinstance(value, np.ma.MaskedArray):
        masks.append(~np.ma.getmaskarray(value))
    try:
        value = operand(key, "value", value)
    except DataProtoError:  # Looking for None only now costs the usual list nothing.
        value, present = _without_nones(value)
        value = operand(key, "value", value)
        masks.append(present)
    if isinstance(value, float) and weight is None and not (masks or skip_nan or labels):
        return (value,), 1.0
    weight = 1.0 if weight is None else operand(key, "weight", weight)
    masks = [operand(key, "mask", each) for each in masks]
    codes: Any = None if labels is None else _fitted(key, labels, value, weight, *masks)
    for given in (value, weight, *masks):
        if isinstance(given, Tensor) and given.is_nested:
            value, weight, *masks = (_per_element(key, given, x) for x in (value, weight, *masks))
            codes = None if codes is None else _per_element(key, given, codes)
            break
    if isinstance(weight, float):
        check_weight(key, weight)
        if not masks and not skip_nan and labels is None:
            if isinstance(value, float):
                return (value,), weight
            if isinstance(value, Tensor) and value.numel() == 1:
                return (OnDevice(device.widen(value, value.device).reshape(1)),), weight
    shape = _shape(value) or max((_shape(each) for each in (weight, *masks)), key=len)
    if codes is not None and not shape:
        shape = _shape(codes)
    weight = _aligned(key, "weight", weight, shape)
    masks = [_aligned(key, "mask", each, shape) for each in masks]
    names = 0 if labels is None else len(labels.names)
    if not math.prod(shape):
        return [Stats()] * (1 + names), 1.0
    for each in (value, weight, *masks):
        if isinstance(each, Tensor):
            flat = _device_elements(value, weight, masks, shape, each.device)
            on_device = [device.measure(*flat, skip_nan, counted)]
            if names:
                codes = _moved(codes, each.device).long()
                on_device += device.measure_by_label(*flat, skip_nan, counted, codes, names)
            return on_device, 1.0
    elements = _host_elements(value, weight, masks, shape)
    measured = [_on_host(key, *elements, counted)]
    if names:
        measured += _on_host_by_label(key, *elements, counted, codes, names)
    return [each.without_nans() for each in measured] if skip_nan else measured, 1.0


def operand(key: str, role: str, given: Any) -> Operand:
    """A float or an array if `given` is on the host; else the tensor as it is."""
    if isinstance(given, Tensor) and not given.is_complex():
        if type(given) is not Tensor:
            given = _whole(given)
        if not given.is_cpu or given.is_nested:
            return jagged.detach(given)
        if not given.ndim:
            return float(given.item())
        if given.dtype not in _NUMPY_DTYPES:  # float32 holds every narrower number exactly.
            given = given.float() if given.itemsize < 4 else given.double()
        array = given.numpy(force=True)
    elif isinstance(given, numbers.Real):
        return float(given)
    elif isinstance(given, list | tuple) and any(isinstance(each, Tensor) for each in given):
        return _stacked(key, role, given)
    else:
        array = _array(given)
    if array.dtype.kind not in "biuf":
        raise DataProtoError(
            f"The {role} of metric {key!r} must be a real number, or an array or tensor of them, "
            f"not {reprlib.repr(given)}. Anything else belongs in meta_info or a column."
        )
    return array if array.ndim else float(array)


def is_repeated(key: str, value: Any, mask: Any, labels: Labels | None) -> bool:
    """Whether `value` is one number that stands for many elements, so that it cannot be summed.

    The number 1 can: it counts them.
    """
    if mask is None and labels is None:
        return False
    is_number = value.ndim == 0 if hasattr(value, "ndim") else isinstance(value, numbers.Real)
    if not is_number or (type(value) in (int, float) and value == 1):
        return False
    if labels is not None and labels.codes is not None:
        return True
    masks = _listed(mask)
    return any(m.ndim if isinstance(m, Tensor) else _shape(operand(key, "mask", m)) for m in masks)


def cannot_sum(key: str) -> DataProtoError:
    return DataProtoError(
        f"Metric {key!r} sums one number, but its mask or its labels have many. Give the elements "
        "and not their total, or 1 to count them."
    )


def is_dtensor(value: Any) -> bool:
    """Whether it is a `DTensor`, or a list of them."""
    module = sys.modules.get("torch.distributed.tensor")  # Whoever has one has imported this.
    first = value[0] if isinstance(value, list | tuple) and value else value
    return module is not None and isinstance(first, module.DTensor)


def cannot_sum_dtensor(key: str) -> DataProtoError:
    return DataProtoError(
        f"Metric {key!r} sums a DTensor, whose whole value would count once on each rank. Record "
        "to_local() of a sharded one on every rank, or full_tensor() on one rank."
    )


def has_no_last(key: str) -> DataProtoError:
    return DataProtoError(
        f'Metric {key!r} has reduce="last" and was given an array, whose last element depends on '
        "how the rows were split. Give one number, or choose another kind."
    )


def rows_of(given: Any) -> int | None:
    """The length of an array, tensor or list. None for anything else, such as one number."""
    if isinstance(given, Tensor | np.ndarray):
        return (given.size(0) if isinstance(given, Tensor) else len(given)) if given.ndim else None
    return len(given) if isinstance(given, list | tuple | range) else None


def check_weight(key: str, weight: float) -> None:
    if not 0 <= weight < math.inf:
        raise DataProtoError(
            f"Metric {key!r} has the weight {weight}. A weight must be finite and not negative."
        )


def _whole(tensor: Tensor) -> Tensor:
    """A distributed tensor as a plain one. A sharded or partial `DTensor` takes a collective."""
    if is_dtensor(tensor):
        tensor = tensor.detach().full_tensor()  # type: ignore[attr-defined]
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module is not None and isinstance(tensor, module.AsyncCollectiveTensor):
        return tensor.wait()  # With NCCL it is the stream that waits, and not the host.
    return tensor


def _without_nones(given: Any) -> tuple[Any, Any]:
    """Nested lists with 0 for each None, and the mask of the other places."""
    if isinstance(given, np.ndarray) and given.dtype == object:
        given = given.tolist()
    if not isinstance(given, list | tuple):
        return (0.0, False) if given is None else (given, True)
    pairs = [_without_nones(each) for each in given]
    return [value for value, _ in pairs], [present for _, present in pairs]


def _listed(mask: Any) -> list[Any]:
    if isinstance(mask, tuple):
        return [each for each in mask if each is not None]
    return [] if mask is None else [mask]


def _array(given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
        # A list given as a column is held as objects, numbers too.
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError):
        return np.empty(0, dtype=object)


def _stacked(key: str, role: str, given: list | tuple) -> Operand:
    items = [operand(key, role, each) for each in given]
    if len({_shape(each) for each in items}) > 1:
        raise DataProtoError(
            f"The {role} of metric {key!r} lists tensors of different shapes. Add each by itself."
        )
    where = next((each.device for each in items if isinstance(each, Tensor)), torch.device("cpu"))
    return operand(key, role, torch.stack([_moved(each, where) for each in items]))


def _shape(given: Operand) -> tuple[int, ...]:
    return () if isinstance(given, float) else tuple(given.shape)


def _fitted(key: str, labels: Labels, *operands: Any) -> np.ndarray:
    """The labels' codes, after checking that there is one a row."""
    codes = np.asarray(labels.codes)
    for given in operands:
        if isinstance(given, float) or not given.ndim:
            continue
        rows = given.size(0) if isinstance(given, Tensor) else len(given)
        if rows != len(codes):
            raise DataProtoError(
                f"Metric {key!r} has {rows} rows, but by= has {len(codes)} labels. "
                "Give one label a row, or one for all that is not in a list."
            )
        break
    return codes


def _aligned(key: str, role: str, given: Operand, shape: tuple[int, ...]) -> Operand:
    """Line `given` up with the value's leading dimensions."""
    own = _shape(given)
    if isinstance(given, float) or own == shape:
        return given
    if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own, shape)):
        raise DataProtoError(
            f"The {role} of metric {key!r} has shape {own}, which does not match the leading "
            f"dimensions of the value, {shape}. Give one {role} a row or one an element."
        )
    return given.reshape(own + (1,) * (len(shape) - len(own)))


def _per_element(key: str, value: Tensor, given: Operand) -> Operand:
    """Spread a value, weight or mask over the flattened elements of the jagged `value`."""
    if isinstance(given, float):
        return given
    flat = jagged.flatten(value)
    if isinstance(given, Tensor) and given.is_nested:
        other = jagged.flatten(given)
        # Offsets on a device cannot be compared without waiting for it.
        if (
            given is value
            or not other.offsets.is_cpu
            or torch.equal(other.offsets, flat.offsets.cpu())
        ):
            return operand(key, "value", other.values)
    elif tuple(given.shape) == (value.size(0),):
        rows, lengths = _moved(given, value.device), flat.offsets.diff()
        return operand(key, "mask", rows.repeat_interleave(lengths, output_size=len(flat.values)))
    raise DataProtoError(
        f"Metric {key!r} is jagged, so a mask or weight must have one number a row, "
        "or be jagged with the same lengths."
    )


def _spread(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    same = isinstance(given, np.ndarray) and given.shape == shape
    return (given if same else np.broadcast_to(given, shape)).reshape(-1)


def _host_elements(
    value: Any, weight: Any, masks: list, shape: tuple[int, ...]
) -> tuple[np.ndarray, Any, Any]:
    """The flat values, their weights (or one for all), and which of them count (None if all)."""
    keep = None
    for mask in masks:
        kept = _spread(np.asarray(mask, dtype=bool), shape)
        keep = kept if keep is None else keep & kept
    if not isinstance(weight, float) or not weight:
        weight = _spread(weight, shape)
        keep = weight != 0 if keep is None else keep & (weight != 0)
    return _spread(value, shape), weight, keep


def _kept(key: str, values: np.ndarray, weights: Any, keep: Any) -> tuple[np.ndarray, Any]:
    if not isinstance(weights, float):
        weights = weights.compress(keep).astype(np.float64)
        check_weight(key, weights.min(initial=0))
        check_weight(key, weights.max(initial=0))
    return values if keep is None else values.compress(keep), weights


def _on_host(key: str, values: np.ndarray, weights: Any, keep: Any, counted: bool) -> Stats:
    if len(values) > _BLOCK:
        blocks = (
            [
                x[at : at + _BLOCK] if isinstance(x, np.ndarray) else x
                for x in (values, weights, keep)
            ]
            for at in range(0, len(values), _BLOCK)
        )
        parts = [_on_host(key, v, w, k, counted) for v, w, k in blocks]
        return distribution.pool(key, parts) if counted else stats.pool(parts)
    values, weights = _kept(key, values, weights, keep)
    measured = stats.of_array(values, weights)
    return measured._replace(buckets=buckets.count(values)) if counted else measured


def _on_host_by_label(
    key: str,
    values: np.ndarray,
    weights: Any,
    keep: Any,
    counted: bool,
    codes: np.ndarray,
    labels: int,
) -> list[Stats]:
    codes, rows = codes.astype(np.int16, copy=False), len(codes)
    order, rows_of_label = codes.argsort(kind="stable"), np.bincount(codes, minlength=labels)

    def take(chosen: np.ndarray) -> list[Any]:
        return [
            x.reshape(rows, -1).take(chosen, axis=0).ravel() if isinstance(x, np.ndarray) else x
            for x in (values, weights, keep)
        ]

    if counted or len(values) > labels * _ELEMENTS_WORTH_A_PASS:
        each_label = map(take, np.split(order, rows_of_label.cumsum()[:-1]))
        return [_on_host(key, v, w, k, counted) for v, w, k in each_label]
    if keep is None:
        sizes = rows_of_label * (len(values) // rows)
    else:
        sizes = np.bincount(codes, keep.reshape(rows, -1).sum(1), labels).astype(np.int64)
    return stats.of_runs(*_kept(key, *take(order)), sizes)


def _moved(given: Operand, where: torch.device) -> Tensor:
    if isinstance(given, np.ndarray):
        given = torch.from_numpy(given.astype(np.float64))
    return device.widen(given, where)


def _device_elements(
    value: Operand,
    weight: Operand,
    masks: list[Operand],
    shape: tuple[int, ...],
    where: torch.device,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The flat values, their weights (None if all are 1), and which of them count."""

    def flat(given: Operand) -> Tensor:
        is_there = isinstance(given, Tensor) and given.device == where
        tensor: Any = given if is_there else _moved(given, where)
        return (tensor if tensor.shape == shape else tensor.expand(shape)).reshape(-1)

    values, kept = flat(value), [flat(mask).bool() for mask in masks]
    keep = functools.reduce(torch.logical_and, kept or [torch.ones_like(values, dtype=torch.bool)])
    return values, None if isinstance(weight, float) and weight == 1 else flat(weight), keep
