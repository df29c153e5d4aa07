"""From `by=` to the names of labels and the label of each row."""

import itertools
import numbers
import operator
import reprlib
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dataproto.errors import DataProtoError
from dataproto.metrics import kinds

MAX_LABELS = 1000


class Labels(NamedTuple):
    names: list[str]
    codes: np.ndarray | None  # each row's place in `names`; None if one label is for all rows


def parse(key: str, by: Any) -> Labels:
    if isinstance(by, Tensor) and not by.is_cpu:
        raise DataProtoError(
            f"The labels of metric {key!r} are on {by.device}, and reading them would wait for "
            "it. Pass a non-tensor column, or a copy on the CPU."
        )
    has_one_type = isinstance(by, Tensor) or (isinstance(by, np.ndarray) and by.dtype != object)
    if isinstance(by, Tensor | np.ndarray):
        by = by.tolist()
    if not isinstance(by, list | tuple | range):
        return Labels([_name(key, by)], None)
    places: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        found = operator.itemgetter(*by)(places) if len(by) > 1 else [places[each] for each in by]
    except TypeError:
        raise _not_a_label(key, by) from None
    # Bytes are much the quickest way from Python's integers to an array.
    codes = np.frombuffer(bytearray(found), np.uint8) if len(places) <= 256 else np.array(found)
    if not has_one_type and (0 in places or 1 in places):  # A dict takes True for 1.
        zero, one = places.get(0, places.get(1)), places.get(1, places.get(0))
        rows = ((codes == zero) | (codes == one)).nonzero()[0].tolist()
        if len(rows) > 1 and len(set(map(type, operator.itemgetter(*rows)(by)))) > 1:
            return parse(key, [_name(key, label) for label in by])
    names = [label if type(label) is str else _name(key, label) for label in places]
    if len(set(names)) < len(names):  # 1 and "1" are one label, and so are all NaNs.
        distinct, renumbered = np.unique(names, return_inverse=True)
        names, codes = distinct.tolist(), renumbered[codes]
    if len(names) > MAX_LABELS:
        raise _too_many(key, len(names))
    return Labels(names, codes.astype(np.int16))  # NumPy sorts 16 bits in linear time.


def check_count(declared: kinds.Declared, added: kinds.Declared) -> None:
    """Refuse to add declarations that would give a key too many labels."""
    if len(declared) + len(added) <= MAX_LABELS:
        return
    if any(kinds.parent_of(key, added[key]) for key in added if key not in declared):
        counts = Counter(itertools.starmap(kinds.parent_of, {**declared, **added}.items()))
        for key, count in counts.items():
            if key is not None and count > MAX_LABELS:
                raise _too_many(key, count)


def _name(key: str, label: Any) -> str:
    if isinstance(label, np.generic) or (isinstance(label, Tensor) and not label.dim()):
        label = label.item()
    if isinstance(label, float) and label.is_integer():
        label = int(label)  # One rank's column may hold 1, and another's 1.0.
    if label is not None and not isinstance(label, str | numbers.Real):
        raise _not_a_label(key, label)
    return str(label)


def _not_a_label(key: str, given: Any) -> DataProtoError:
    return DataProtoError(
        f"A label of metric {key!r} must be text or a number, but by= has {reprlib.repr(given)}. "
        "Give one label a row, or one for all."
    )


def _too_many(key: str, count: int) -> DataProtoError:
    return DataProtoError(
        f"Metric {key!r} would have {count:,} labels, and the limit is {MAX_LABELS:,}. Label by "
        "something coarse, such as a data source, and keep per-row values in a column."
    )
