"""Copies that have their own lists, dicts and sets, and share every other object."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

_CONTAINERS = (list, dict, set, tuple, np.ndarray)  # The last two are copied for what they hold.
_ATOMS = {str, bytes, int, float, bool, type(None)}


class Copier:
    """One copy. Within it, what was one object is still one, so a list may hold itself.

    `other` may copy objects of further types. It gets the object and this copier.
    """

    def __init__(self, other: Callable[[Any, "Copier"], Any] | None = None) -> None:
        self._other = other
        self._done: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._done:
            return self._done[id(value)]
        if isinstance(value, tuple):
            items = [self(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, np.ndarray) and value.dtype == object:
            array = self._done[id(value)] = value.copy()
            for index in np.ndindex(value.shape):
                array[index] = self(value[index])
            return array
        if not isinstance(value, list | dict | set):
            return value if self._other is None else self._other(value, self)
        own: Any = copy.copy(value)
        self._done[id(value)] = own
        if isinstance(value, dict):
            for key, item in value.items():
                if type(item) not in _ATOMS and (new := self(item)) is not item:
                    own[key] = new
        elif isinstance(value, list) and not set(map(type, value)) <= _ATOMS:
            own[:] = map(self, value)
        return own


def holds_containers(column: np.ndarray) -> bool:
    if column.dtype.kind == "O":
        for kind in set(map(type, column.flat)):
            if issubclass(kind, _CONTAINERS):
                return True
    return False


def separate_rows(column: np.ndarray, rows: np.ndarray | list[int]) -> None:
    """Give each of these rows containers of its own, in place."""
    for row in rows:
        column[row] = Copier()(column[row])


def separate_repeats(column: np.ndarray) -> None:
    """Do so for the rows that hold a container which another row holds too."""
    if holds_containers(column):
        cells = column.ravel().tolist()
        uses = Counter(id(cell) for cell in cells if isinstance(cell, _CONTAINERS))
        shared = np.flatnonzero([uses[id(cell)] > 1 for cell in cells])
        separate_rows(column, np.unique(shared // (len(cells) // len(column))))
