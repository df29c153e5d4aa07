"""From the value, weight and mask that a user gives to one measurement."""

import math
import numbers
import reprlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataproto import jagged
from dataproto.errors import DataProtoError
from dataproto.metrics import device, stats
from dataproto.metrics.device import OnDevice
from dataproto.metrics.stats import Stats

Measurement = float | Stats | OnDevice
Operand = float | np.ndarray | Tensor

_NUMPY_DTYPES = {torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool}


def measure(
    key: str, value: Any, weight: Any, mask: Any, skip_nan: bool
) -> tuple[Measurement, float]:
    """The measurement, and the weight that it has if it is a single number."""
    masks = _listed(mask)
    if isinstance(value, np.ma.MaskedArray):
        masks.append(~np.ma.getmaskarray(value))
    value = operand(key, "value", value)
    weight = 1.0 if weight is None else operand(key, "weight", weight)
    masks = [operand(key, "mask", each) for each in masks]
    for given in (value, weight, *masks):
        if isinstance(given, Tensor) and given.is_nested:
            value, weight, *masks = (_per_element(key, given, x) for x in (value, weight, *masks))
            break
    if isinstance(weight, float):
        check_weight(key, weight)
        if not masks and not skip_nan:
            if isinstance(value, float):
                return value, weight
            if isinstance(value, Tensor) and value.numel() == 1:
                return OnDevice(device.widen(value, value.device).reshape(1)), weight
    shape = _shape(value) or max((_shape(each) for each in (weight, *masks)), key=len)
    weight = _aligned(key, "weight", weight, shape)
    masks = [_aligned(key, "mask", each, shape) for each in masks]
    if not math.prod(shape):
        return Stats(), 1.0
    for each in (value, weight, *masks):
        if isinstance(each, Tensor):
            return _on_device(value, weight, masks, shape, skip_nan, each.device), 1.0
    measured = _on_host(key, value, weight, masks, shape)
    return measured.without_nans() if skip_nan else measured, 1.0


def operand(key: str, role: str, given: Any) -> Operand:
    """A float or an array if `given` is on the host; else the tensor as it is."""
    if isinstance(given, Tensor) and not given.is_complex():
        if not given.is_cpu or given.is_nested:
            return given.detach()
        array = (given if given.dtype in _NUMPY_DTYPES else given.double()).numpy(force=True)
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


def check_summable(key: str, value: Any, mask: Any) -> None:
    """One number under a mask counts once for each element kept, which would multiply a total."""
    is_number = isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0
    if not is_number or (type(value) in (int, float) and value == 1):
        return
    if any(_shape(operand(key, "mask", each)) for each in _listed(mask)):
        raise DataProtoError(
            f"Metric {key!r} sums one number, but its mask has many. Give the elements and "
            "not their total, or 1 to count what the mask keeps."
        )


def check_weight(key: str, weight: float) -> None:
    if not 0 <= weight < math.inf:
        raise DataProtoError(
            f"Metric {key!r} has the weight {weight}. A weight must be finite and not negative."
        )


def _listed(mask: Any) -> list[Any]:
    return [each for each in (mask if isinstance(mask, tuple) else [mask]) if each is not None]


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


def _on_host(key: str, value: Any, weight: Any, masks: list, shape: tuple[int, ...]) -> Stats:
    values, keep = _spread(value, shape), None
    for mask in masks:
        kept = _spread(np.asarray(mask, dtype=bool), shape)
        keep = kept if keep is None else keep & kept
    if isinstance(weight, float):
        if not weight:
            return Stats()
        return stats.of_array(values if keep is None else values.compress(keep), weight)
    weights = _spread(weight, shape)
    keep = weights != 0 if keep is None else keep & (weights != 0)
    weights = weights.compress(keep).astype(np.float64)
    check_weight(key, weights.min(initial=0))
    check_weight(key, weights.max(initial=0))
    return stats.of_array(values.compress(keep), weights)


def _moved(given: Operand, where: torch.device) -> Tensor:
    if isinstance(given, np.ndarray):
        given = torch.from_numpy(given.astype(np.float64))
    return device.widen(given, where)


def _on_device(
    value: Operand,
    weight: Operand,
    masks: list[Operand],
    shape: tuple[int, ...],
    skip_nan: bool,
    where: torch.device,
) -> OnDevice:
    def flat(given: Operand) -> Tensor:
        return _moved(given, where).expand(shape).reshape(-1)

    keep = None
    for mask in masks:
        keep = flat(mask) != 0 if keep is None else keep & (flat(mask) != 0)
    return device.measure(flat(value), flat(weight), keep, skip_nan)
