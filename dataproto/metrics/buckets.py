"""Counts of numbers in logarithmic buckets, which merge exactly.

A number's bucket is the number rounded to seven significant bits, which moves it by 0.79% at
most, and leaves whole numbers up to 128 as they are. The rounding is integer arithmetic on the
float's bits, so that every host and device agrees on it.

Bucket 0 is zero. Buckets 1 to `INFINITE - 1` run from 2^-149 to 2^128, which is float32's range.
Larger numbers fall in `INFINITE`, and negative numbers in the negative of their size's bucket.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_BITS = 6  # of the fraction: 64 buckets from one power of two to the next
_LOWEST_POWER, _HIGHEST_POWER = -149, 128
_FORMATS = {4: (23, 127), 8: (52, 1023)}  # a float's bytes: its fraction's bits, and its bias

INFINITE = ((_HIGHEST_POWER - _LOWEST_POWER) << _BITS) + 2


class Buckets(NamedTuple):
    """The buckets that are not empty, in rising order. The arrays are never changed."""

    ids: np.ndarray
    counts: np.ndarray


def from_bits(bits: Any) -> Any:
    """The buckets of floats that are not negative, from an array or tensor of their bits."""
    fraction, bias = _FORMATS[bits.dtype.itemsize]
    dropped = fraction - _BITS
    rounded = (bits + (1 << (dropped - 1))) >> dropped
    return (rounded - (((bias + _LOWEST_POWER) << _BITS) - 1)).clip(0, INFINITE)


def ids_of(values: np.ndarray) -> np.ndarray:
    ids = from_bits(np.abs(values, dtype=np.float64).view(np.int64))
    return np.where(values < 0, -ids, ids)


def count(values: np.ndarray) -> Buckets:
    """Count a flat array, but for its NaNs."""
    return tally(ids_of(values[values == values]))


def tally(ids: np.ndarray, counts: np.ndarray | None = None) -> Buckets:
    """Add up by bucket: one for each id, or its count."""
    lowest = int(ids.min()) if len(ids) else 0
    totals = np.bincount(ids.astype(np.int64, copy=False) - lowest, counts)
    used = np.flatnonzero(totals)
    return Buckets((used + lowest).astype(np.int16), totals[used].astype(np.int64))


def merge(parts: Sequence[Buckets]) -> Buckets:
    return tally(*map(np.concatenate, zip(*parts)))


def values_of(ids: np.ndarray) -> np.ndarray:
    """The number that stands for each bucket."""
    sizes = np.abs(ids)
    return np.sign(ids) * np.where(sizes == INFINITE, np.inf, _bits_of(sizes).view(np.float64))


def lower_edges(ids: np.ndarray) -> np.ndarray:
    """The least number in each bucket."""
    half_step = 1 << (_FORMATS[8][0] - _BITS - 1)
    # Below zero a bucket begins just above the negative of where the next larger size begins.
    edges = (_bits_of(np.where(ids > 0, ids, 1 - ids)) - half_step).view(np.float64)
    return np.where(ids > 0, edges, np.nextafter(-edges, 0))


def _bits_of(sizes: np.ndarray) -> np.ndarray:
    fraction, bias = _FORMATS[8]
    return (sizes.astype(np.int64) - 1 + ((bias + _LOWEST_POWER) << _BITS)) << (fraction - _BITS)
