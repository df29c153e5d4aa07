"""`stats.py` for tensors on an accelerator. Only `fetch` ever waits for the device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dataproto.metrics.stats import Stats


class OnDevice:
    """A measurement that has not come to the host: one number, or a *row*.

    A row is the fields of `Stats`, then a count of invalid weights.
    """

    __slots__ = ("fetched", "invalid", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.fetched: float | Stats | None = None
        self.invalid = False

    @property
    def is_number(self) -> bool:
        return self.tensor.numel() == 1


def fetch(measurements: Iterable[OnDevice]) -> None:
    """Bring measurements to the host, in one transfer per device."""
    by_device: dict[torch.device, list[OnDevice]] = defaultdict(list)
    for measurement in measurements:
        if measurement.fetched is None:
            by_device[measurement.tensor.device].append(measurement)
    for waiting in by_device.values():
        numbers = iter(torch.cat([each.tensor for each in waiting]).cpu().tolist())
        for each in waiting:
            if each.is_number:
                each.fetched = next(numbers)
            else:
                each.fetched = Stats(*(next(numbers) for _ in Stats._fields))
                each.invalid = next(numbers) > 0


def widen(value: Tensor | float, device: torch.device) -> Tensor:
    """A snapshot of `value` on `device`, in the widest float that the device has."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=device)
    return value.detach().to(dtype, copy=True).to(device, non_blocking=True)


def measure(values: Tensor, weights: Tensor, keep: Tensor | None, skip_nan: bool) -> OnDevice:
    """Measure flat tensors of one length."""
    return _pool(*_element_fields(values, weights, keep, skip_nan))


def pool(parts: Sequence[Stats | tuple[OnDevice, float]], device: torch.device) -> OnDevice:
    """Pool, in order, host stats and device measurements (each with its weight as a number)."""
    rows: dict[int, Tensor] = {}
    numbers: dict[int, tuple[Tensor, float]] = {}
    for index, part in enumerate(parts):
        if isinstance(part, Stats):
            rows[index] = widen(torch.tensor([*part, 0.0], dtype=torch.float64), device)
        elif part[0].is_number:
            numbers[index] = part[0].tensor.to(device, non_blocking=True), part[1]
        else:
            rows[index] = part[0].tensor.to(device, non_blocking=True)
    if numbers:
        values, weights = zip(*numbers.values())
        on_device = widen(torch.tensor(weights, dtype=torch.float64), device)
        fields = _element_fields(torch.cat(values), on_device, None, skip_nan=False)
        rows.update(zip(numbers, torch.stack(fields, dim=1)))
    return _pool(*torch.stack([rows[index] for index in range(len(parts))]).unbind(dim=1))


def reweigh(row: OnDevice, weight: Tensor | float) -> OnDevice:
    """Let a row's mean count with another weight."""
    total, old, spread, low, high, last, nans, ends_in_nan, skipped, invalid = row.tensor.unbind()
    new = widen(weight, row.tensor.device).reshape(())
    unused = (old == 0) | (new == 0)
    total = (total / old * new).masked_fill(unused, 0)
    nans, invalid = nans * (new != 0), invalid + _invalid(new)
    new = new.masked_fill(unused, 0)
    return OnDevice(
        torch.stack([total, new, spread, low, high, last, nans, ends_in_nan, skipped, invalid])
    )


def _invalid(weights: Tensor) -> Tensor:
    return ~((weights >= 0) & (weights < math.inf))


def _element_fields(
    values: Tensor, weights: Tensor, keep: Tensor | None, skip_nan: bool
) -> tuple[Tensor, ...]:
    """Each element as a row of its own, so that one function pools elements and rows."""
    if keep is not None:
        weights = weights.masked_fill(~keep, 0)
    is_nan = values.isnan()
    nans = (is_nan & (weights != 0)).to(values.dtype)
    invalid = _invalid(weights).to(values.dtype)
    weights = weights.masked_fill(is_nan, 0)
    total = (values * weights).masked_fill(weights == 0, 0)
    zeros = values.new_zeros(()).expand_as(values)
    nans, skipped = (zeros, nans) if skip_nan else (nans, zeros)
    return total, weights, zeros, values, values, values, nans, nans, skipped, invalid


def _pool(*fields: Tensor) -> OnDevice:
    totals, weights, spreads, lows, highs, lasts, nans, ends_in_nan, skipped, invalid = fields
    empty = weights == 0
    total, weight = totals.sum(), weights.sum()
    gaps = totals / weights - total / weight
    row = [
        total,
        weight,
        (spreads + weights * gaps * gaps).masked_fill(empty, 0).sum(),
        lows.masked_fill(empty, math.inf).amin(),
        highs.masked_fill(empty, -math.inf).amax(),
        _last(lasts, ~empty),
        nans.sum(),
        _last(ends_in_nan, ~empty | (nans > 0)),
        skipped.sum(),
        invalid.sum(),
    ]
    return OnDevice(torch.stack(row))


def _last(values: Tensor, among: Tensor) -> Tensor:
    # Indexing by a mask, or by a 0-d tensor, would wait for the device; gather does not.
    place = (torch.arange(len(values), device=values.device) * among).amax(0, keepdim=True)
    return values.masked_fill(~among, 0).gather(0, place)[0]
