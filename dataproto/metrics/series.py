"""`metrics[key]`: a list of floats that remembers what its entries stand for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from dataproto.errors import DataProtoError
from dataproto.metrics import entries, kinds
from dataproto.metrics.entries import Entry, lock

if TYPE_CHECKING:
    from dataproto.metrics.record import Metrics


class Series(list[float]):
    """One number an entry. Passed whole, it keeps its entries' kind, weights and identity."""

    def __init__(self, key: str, snapshot: Metrics, owner: Metrics | None = None) -> None:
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
        added._declare(key, self._snapshot._declared[key])
        added._record(key, values if isinstance(values, list) else list(values))
        found, kind = added._read(key)
        with lock:
            fresh = [entry for entry in found if entry[0] not in self._ids]
            numbers = _numbers(key, fresh, kind)
            self._pass_to_owner(added)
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

    def _pass_to_owner(self, added: Metrics) -> None:
        """Unless the key has been popped or replaced since, as for a list that a dict held."""
        owner, key = None if self._owner is None else self._owner(), self._key
        if owner is None or key not in owner:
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
