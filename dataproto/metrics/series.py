"""`metrics[key]`: a list of floats that remembers what its entries stand for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Protocol, SupportsIndex

from torch import Tensor

from dataproto.errors import DataProtoError
from dataproto.metrics import entries, kinds
from dataproto.metrics.entries import Entry, lock


class Holder(Protocol):
    """What a `Series` uses of `Metrics`, which is built on this module."""

    _declared: dict[str, str | None]
    _lists: dict[str, Series] | None
    _real: Tensor | None

    def __init__(self, values: dict[str, Any] | None = None) -> None: ...
    def __contains__(self, key: object) -> bool: ...
    def copy(self) -> Holder: ...
    def merge(self, other: Any) -> Holder: ...
    def _compact(self) -> None: ...
    def _declare(self, key: str, declared: str | None) -> None: ...
    def _entries(self, key: str) -> list[Entry]: ...
    def _read(self, key: str) -> tuple[list[Entry], str]: ...
    def _record_rows(self, key: str, value: Any) -> None: ...
    def _renamed(self, names: dict[str, str]) -> Mapping[str, Any]: ...


class Series(list[float]):
    """One number an entry. Passed whole, it keeps its entries' kind, weights and identity."""

    def __init__(self, key: str, snapshot: Holder, owner: Holder | None = None) -> None:
        found, kind = snapshot._read(key)
        super().__init__(_numbers(key, found, kind))
        self._key, self._snapshot, self._kind = key, snapshot, kind
        self._ids = {entry[0] for entry in found}
        self._owner = None if owner is None else weakref.ref(owner)  # It holds this list.

    def append(self, value: Any) -> None:
        """Record one entry, here and in the `Metrics` that this list came from."""
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        """Record an entry for each value, here and in the `Metrics` that this list came from."""
        key = self._key
        if not isinstance(values, Iterable):
            raise DataProtoError(f"Metric {key!r} is a list. To add one number, use add().")
        added = type(self._snapshot)()
        owner = None if self._owner is None else self._owner()
        added._real = None if owner is None else owner._real
        added._declare(key, self._snapshot._declared[key])
        added._record_rows(key, values if isinstance(values, list) else list(values))
        found, kind = added._read(key)
        with lock:
            fresh = [entry for entry in found if entry[0] not in self._ids]
            numbers = _numbers(key, fresh, kind)
            if owner is not None:
                self._pass_to(owner, added)
            self._snapshot.merge(added)._compact()
            self._ids.update(entry[0] for entry in fresh)
            if kind == self._kind:
                super().extend(numbers)
            else:
                found, self._kind = self._snapshot._read(key)
                super().__setitem__(slice(None), _numbers(key, found, self._kind))

    def copy(self) -> Series:
        """The same entries, in a list that belongs to no `Metrics`."""
        return Series(self._key, self._snapshot.copy())

    def __iadd__(self, values: Iterable[Any]) -> Series:  # type: ignore[override]
        self.extend(values)
        return self

    def __add__(self, values: list[Any]) -> Series:  # type: ignore[override]
        return self.copy().__iadd__(values)

    def __radd__(self, values: list[Any]) -> Series:
        joined = type(self._snapshot)({self._key: [values, self]})
        return Series(self._key, joined)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Series, (self._key, self._snapshot.copy())

    def _pass_to(self, owner: Holder, added: Holder) -> None:
        """Unless the key has been popped or replaced since, as for a list that a dict held."""
        if (key := self._key) not in owner:
            return
        is_current = (owner._lists or {}).get(key) is self
        if is_current or self._ids <= {entry[0] for entry in owner._entries(key)}:
            owner.merge(added)._compact()
        if is_current and owner._lists is not None:
            owner._lists[key] = self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DataProtoError(
            f"The entries of metric {self._key!r} can be appended to, but not edited. To replace "
            f"them, assign to metrics[{self._key!r}]; for a plain list, call list() on them."
        )

    __setitem__ = __delitem__ = __imul__ = _refuse
    insert = pop = remove = clear = sort = reverse = _refuse


def _numbers(key: str, found: list[Entry], kind: str) -> list[float]:
    """One number for each entry, but for those that measured nothing."""
    measured = (entries.on_host(key, entry[1]) for entry in found)
    values = (m if isinstance(m, float) else kinds.value_of(m, kind) for m in measured)
    return [value for value in values if value is not None]
