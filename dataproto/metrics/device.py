"""`stats.py` for tensors on an accelerator. Only `fetch` ever waits for the device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataproto.metrics import buckets, stats
from dataproto.metrics.buckets import Buckets
from dataproto.metrics.stats import Stats

# A *tally* is a distribution's buckets on a device. It has a count for every slot, or, where that
# is shorter, the slot of every element. There is a slot for each bucket, and one for no bucket.
_LEFT_OUT = 2 * buckets.INFINITE + 1
_SLOTS = _LEFT_OUT + 1
_BLOCK = 1 << 21  # A distribution is counted in blocks, as each element takes 40 bytes meanwhile.
_FLIPPABLE = {torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.bool}


class OnDevice:
    """A measurement that has not come to the host: one number, or a *row*.

    A row is the numbers of `Stats`, then a count of invalid weights.
    """

    tally: Tensor | None = None
    _stream: Any = None  # the CUDA stream that computes the tensors

    def __init__(self, tensor: Tensor, tally: Tensor | None = None) -> None:
        self.tensor, self.tally = tensor, tally
        self.fetched: float | Stats | None = None
        self.invalid = False
        if tensor.is_cuda:
            self._stream = torch.cuda.current_stream(tensor.device)

    @property
    def is_number(self) -> bool:
        return self.tensor.numel() == 1

    def ready(self) -> Tensor:
        """The tensor, once the current stream has been told to wait for it. The host goes on."""
        if self._stream is not None:
            current = torch.cuda.current_stream(self.tensor.device)
            if current != self._stream:
                current.wait_stream(self._stream)
                for tensor in (self.tensor, self.tally):
                    if tensor is not None:
                        tensor.record_stream(current)  # Or its memory could be reused too soon.
        return self.tensor

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tensor": self.ready(), "_stream": None}


def fetch(measurements: Iterable[OnDevice]) -> None:
    """Bring measurements to the host: one transfer a device, and a second for any tallies."""
    by_device: dict[torch.device, list[OnDevice]] = defaultdict(list)
    for measurement in measurements:
        if measurement.fetched is None:
            by_device[measurement.tensor.device].append(measurement)
    for waiting in by_device.values():
        numbers = iter(torch.cat([each.ready() for each in waiting]).cpu().tolist())
        counted = _fetch_buckets([each.tally for each in waiting if each.tally is not None])
        for each in waiting:
            if each.is_number:
                each.fetched = next(numbers)
                continue
            row = Stats(*itertools.islice(numbers, stats.NUMBERS))
            each.invalid = next(numbers) > 0
            each.fetched = row if each.tally is None else row._replace(buckets=next(counted))


def moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    """`tensor.to(device)`, without making the host wait where that is safe.

    It is safe from ordinary host memory to CUDA, which takes the bytes before it returns and
    orders the copy on the stream. A copy to the host or to MPS could be read before it is done.
    """
    to_cuda = device is not None and device.type == "cuda"
    return tensor.to(device, non_blocking=to_cuda and tensor.is_cpu and not tensor.is_pinned())


def widen(value: Tensor | float, device: torch.device) -> Tensor:
    """A snapshot of `value` on `device`, in the widest float that the device has."""
    dtype = _widest(device)
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=device)
    value = moved(value, device) if value.is_mps else value  # It cannot be widened there.
    return moved(value.detach().to(dtype, copy=True), device)


def measure(
    values: Tensor, weights: Tensor | None, keep: Tensor, skip_nan: bool, counted: bool
) -> OnDevice:
    """Measure flat tensors of one length; if `counted`, as a distribution, which has no weights."""
    if not counted:
        return OnDevice(_rows(values, weights, keep, skip_nan))
    if len(values) <= _BLOCK:
        return OnDevice(_rows(values, None, keep, skip_nan), _tally(_slots(values, keep)))
    blocks = list(zip(values.split(_BLOCK), keep.split(_BLOCK)))
    rows = torch.stack([_rows(block, None, kept, skip_nan) for block, kept in blocks])
    counts = torch.stack([_count(_slots(block, kept)) for block, kept in blocks])
    return OnDevice(torch.stack(_pool(*rows.unbind(1))), counts.sum(0))


def measure_by_label(
    values: Tensor,
    weights: Tensor | None,
    keep: Tensor,
    skip_nan: bool,
    counted: bool,
    codes: Tensor,
    labels: int,
) -> list[OnDevice]:
    """`measure` for each label. `codes` has the label of each of the equally long input rows."""
    shape = (len(codes), -1)
    weights = None if weights is None else weights.reshape(shape)
    by_row = _rows(values.reshape(shape), weights, keep.reshape(shape), skip_nan).unbind(1)
    rows = torch.stack(_pool_by_label(by_row, codes, labels), dim=1).unbind()
    if not counted:
        return [OnDevice(row) for row in rows]
    slots = _slots(values, keep).reshape(shape)
    return [
        OnDevice(row, _tally(slots.masked_fill((codes != label)[:, None], _LEFT_OUT).flatten()))
        for label, row in enumerate(rows)
    ]


def pool(parts: Sequence[Stats | tuple[OnDevice, float]], device: torch.device) -> OnDevice:
    """Pool, in order, host stats and device measurements (each with its weight as a number)."""
    rows: dict[int, Tensor] = {}
    numbers: dict[int, tuple[Tensor, float]] = {}
    for index, part in enumerate(parts):
        if isinstance(part, Stats):
            row = torch.tensor([*part[: stats.NUMBERS], 0.0], dtype=torch.float64)
            rows[index] = widen(row, device)
        elif part[0].is_number:
            numbers[index] = moved(part[0].ready(), device), part[1]
        else:
            rows[index] = moved(part[0].ready(), device)
    if numbers:
        values, weights = zip(*numbers.values())
        on_device = widen(torch.tensor(weights, dtype=torch.float64), device)
        rows.update(zip(numbers, _number_rows(torch.cat(values), on_device)))
    pooled = _pool(*torch.stack([rows[index] for index in range(len(parts))]).unbind(dim=1))
    return OnDevice(torch.stack(pooled))


def pool_distributions(parts: Sequence[tuple[OnDevice, float]], device: torch.device) -> OnDevice:
    """`pool` for single numbers and rows with tallies."""
    row = pool(parts, device).tensor
    tallies = (_slots(m.tensor, None) if m.tally is None else m.tally for m, _ in parts)
    counts = [moved(tally if len(tally) == _SLOTS else _count(tally), device) for tally in tallies]
    return OnDevice(row, torch.stack(counts).sum(0))


def reweigh(row: OnDevice, weight: Tensor | float) -> OnDevice:
    """Let a row's mean count with another weight."""
    total, old, spread, low, high, last, nans, ends_in_nan, skipped, invalid = row.ready().unbind()
    new = widen(weight, row.tensor.device).reshape(())
    unused = (old == 0) | (new == 0)
    total = (total / old * new).masked_fill(unused, 0)
    nans, invalid = nans * (new != 0), invalid + _invalid(new)
    new = new.masked_fill(unused, 0)
    return OnDevice(
        torch.stack([total, new, spread, low, high, last, nans, ends_in_nan, skipped, invalid])
    )


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _invalid(weights: Tensor) -> Tensor:
    return ~((weights >= 0) & (weights < math.inf))


def _rows(values: Tensor, weights: Tensor | None, keep: Tensor, skip_nan: bool) -> Tensor:
    """The row of the elements along the last dimension. With no `weights`, each has the weight 1.

    This runs for every `add`, on tensors that may fill the device. So it makes one wide copy of
    the values, and works on that in place.
    """
    # Reversed, because `min` and `max` find the first of equal elements, and we need the last.
    values = values if values.dtype in _FLIPPABLE else widen(values, values.device)
    wide, keep = values.flip(-1).to(_widest(values.device)), keep.flip(-1)
    if weights is not None:
        weights = widen(weights, wide.device).flip(-1).masked_fill_(~keep, 0)
        keep = weights != 0
    is_nan = wide.isnan()
    kept_nan, unused = keep & is_nan, keep <= is_nan  # The second is `~keep | is_nan`, in one step.
    ends_in_nan = kept_nan.gather(-1, keep.max(-1, keepdim=True).indices)
    last = wide.masked_fill_(unused, 0).gather(-1, unused.min(-1, keepdim=True).indices)

    def summed(terms: Tensor) -> Tensor:
        return terms.sum(-1, keepdim=True, dtype=wide.dtype)

    invalid = zero = torch.zeros_like(last)
    if weights is None:
        total, weight = summed(wide), wide.size(-1) - summed(unused)
    else:
        invalid, weights = summed(_invalid(weights)), weights.masked_fill_(unused, 0)
        total, weight = summed(wide * weights), summed(weights)
    # A copy of an element that counts moves neither extreme.
    low, high = torch.where(unused, last, wide, out=wide).aminmax(dim=-1, keepdim=True)
    squares = wide.sub_(total / weight).square_()
    spread = summed((squares if weights is None else squares.mul_(weights)).masked_fill_(unused, 0))
    nans = (zero, zero, summed(kept_nan)) if skip_nan else (summed(kept_nan), ends_in_nan, zero)
    return torch.cat([total, weight, spread, low, high, last, *nans, invalid], -1)


def _number_rows(values: Tensor, weights: Tensor) -> Tensor:
    """A row for each single number. The weights came from the host, which has checked them."""
    is_nan, zeros = values.isnan(), torch.zeros_like(values)
    nans, weights = (is_nan & (weights != 0)).to(values.dtype), weights.masked_fill(is_nan, 0)
    total = (values * weights).masked_fill(weights == 0, 0)
    return torch.stack([total, weights, zeros, values, values, values, nans, nans, zeros, zeros], 1)


def _pool(*fields: Tensor) -> list[Tensor]:
    """Pool along the last dimension."""
    totals, weights, spreads, lows, highs, lasts, nans, ends_in_nan, skipped, invalid = fields
    empty = weights == 0
    total, weight = totals.sum(-1), weights.sum(-1)
    gaps = totals / weights - (total / weight).unsqueeze(-1)
    return [
        total,
        weight,
        (spreads + weights * gaps * gaps).masked_fill(empty, 0).sum(-1),
        lows.masked_fill(empty, math.inf).amin(-1),
        highs.masked_fill(empty, -math.inf).amax(-1),
        _last(lasts, ~empty),
        nans.sum(-1),
        _last(ends_in_nan, ~empty | (nans > 0)),
        skipped.sum(-1),
        invalid.sum(-1),
    ]


def _last(values: Tensor, among: Tensor) -> Tensor:
    # Indexing by a mask, or by a 0-d tensor, would wait for the device; gather does not.
    place = (torch.arange(values.size(-1), device=values.device) * among).amax(-1, keepdim=True)
    return values.masked_fill(~among, 0).gather(-1, place).squeeze(-1)


def _pool_by_label(fields: Sequence[Tensor], codes: Tensor, labels: int) -> list[Tensor]:
    """`_pool` of the rows of each label."""
    totals, weights, spreads, lows, highs, lasts, nans, ends_in_nan, skipped, invalid = fields

    def each(how: str, values: Tensor, start: float = 0) -> Tensor:
        return values.new_full((labels,), start).scatter_reduce(0, codes, values, how)

    def last(values: Tensor, among: Tensor) -> Tensor:
        places = torch.arange(len(codes), device=codes.device, dtype=torch.int32)
        place = each("amax", places.masked_fill(~among, -1), -1).long()
        return values.gather(0, place.clamp(min=0)).masked_fill(place < 0, 0)

    empty = weights == 0
    total, weight = each("sum", totals), each("sum", weights)
    gaps = totals / weights - (total / weight).gather(0, codes)
    return [
        total,
        weight,
        each("sum", (spreads + weights * gaps * gaps).masked_fill(empty, 0)),
        each("amin", lows.masked_fill(empty, math.inf), math.inf),
        each("amax", highs.masked_fill(empty, -math.inf), -math.inf),
        last(lasts, ~empty),
        each("sum", nans),
        last(ends_in_nan, ~empty | (nans > 0)),
        each("sum", skipped),
        each("sum", invalid),
    ]


def _slots(values: Tensor, keep: Tensor | None) -> Tensor:
    values = values.to(_widest(values.device))
    sizes, left_out = values.abs(), values.isnan() if keep is None else values.isnan() | ~keep
    ids = buckets.from_bits(sizes.view(torch.int64 if sizes.itemsize == 8 else torch.int32))
    # In float32, as on MPS, the bits of zero and of infinity look like those of their neighbours.
    ids = ids.masked_fill(sizes == 0, 0).masked_fill(sizes.isinf(), buckets.INFINITE)
    return (torch.where(values < 0, -ids, ids) + buckets.INFINITE).masked_fill(left_out, _LEFT_OUT)


def _tally(slots: Tensor) -> Tensor:
    return slots if len(slots) < _SLOTS else _count(slots)


def _count(slots: Tensor) -> Tensor:
    # torch.bincount would read its largest input back, to size its result.
    ones = slots.new_ones((), dtype=torch.int64).expand_as(slots)
    return ones.new_zeros(_SLOTS).index_add(0, slots, ones)


def _fetch_buckets(tallies: list[Tensor]) -> Iterator[Buckets]:
    stops = np.cumsum([len(tally) for tally in tallies])
    for tally in np.split(torch.cat(tallies).cpu().numpy(), stops[:-1]):
        if len(tally) == _SLOTS:
            yield buckets.tally(np.arange(_LEFT_OUT) - buckets.INFINITE, tally[:_LEFT_OUT])
        else:
            yield buckets.tally(tally[tally != _LEFT_OUT] - buckets.INFINITE)
