"""Parts of a NumPy column, as they would be had one `np.array` call seen all their rows.

Each function returns the parts as they are if it cannot make them alike, and the join then says
what differs.
"""

import math

import numpy as np

from dataproto import columns

# The kinds of dtype that convert among themselves: numbers, text, dates and durations.
_FAMILIES = (set("biufc"), set("UT"), set("M"), set("m"))


def of_one_dtype(parts: list[np.ndarray]) -> list[np.ndarray]:
    """The parts in their common dtype, if that changes no value."""
    dtypes = {part.dtype for part in parts}
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) == 1:
        return parts
    if "O" in kinds and kinds <= set("ObiufcUST"):
        return [part.astype(object) for part in parts]
    if not any(kinds <= family for family in _FAMILIES):
        return parts
    try:
        common = np.result_type(*dtypes)
    except (TypeError, OverflowError):  # durations in months and in seconds, say
        return parts
    converted = [part.astype(common, copy=False) for part in parts]
    return converted if all(map(_is_unchanged, parts, converted)) else parts


def of_one_depth(parts: list[np.ndarray]) -> list[np.ndarray]:
    """Arrays of objects, with the dimensions that they do not share turned back into lists.

    `np.array(rows, dtype=object)` makes a dimension of lists that happen to be equally long.
    """
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1 or any(part.dtype != object for part in parts):
        return parts
    agree = [len(set(sizes)) == 1 for sizes in zip(*shapes)]
    depth = 1 + [*agree, False].index(False)
    return [_with_depth(part, depth) for part in parts]


def _is_unchanged(before: np.ndarray, after: np.ndarray) -> bool:
    if before.dtype.kind in "iu" and after.dtype.kind in "fc":
        return before.tolist() == after.tolist()  # Python compares these exactly; NumPy rounds.
    if before.dtype.kind in "Mm":  # A finer unit has a shorter range.
        return np.array_equal(before, after.astype(before.dtype), equal_nan=True)
    return True


def _with_depth(part: np.ndarray, depth: int) -> np.ndarray:
    kept = part.shape[:depth]
    cells = part.reshape(math.prod(kept), *part.shape[depth:]).tolist()
    return columns.object_column(cells).reshape(kept)
