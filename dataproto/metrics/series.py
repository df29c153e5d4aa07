"""`metrics[key]`: a list of floats that remembers what its entries stand for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from dataproto.errors import DataProtoError

if TYPE_CHECKING:
    from dataproto.metrics.record import Metrics


class Series(list[float]):
    """One number an entry. Passed whole, it keeps its entries' kind, weights and identity."""

    def __init__(self, key: str, snapshot: Metrics, owner: Metrics | None = None) -> None:
        super().__init__(snapshot._numbers(key))
        self._key, self._snapshot, self._owner = key, snapshot, owner

    def append(self, value: Any) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        if not isinstance(values, Iterable):
            raise DataProtoError(f"Metric {self._key!r} is a list. To add one number, use add().")
        added = type(self._snapshot)()
        added._declare(self._key, self._snapshot._declared[self._key])
        added._record(self._key, values if isinstance(values, list) else list(values))
        if self._owner is not None and self._is_part_of(self._owner):
            self._owner.merge(added)._compact()
        self._snapshot.merge(added)._compact()
        super().__setitem__(slice(None), self._snapshot._numbers(self._key))

    def copy(self) -> Series:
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

    def _is_part_of(self, owner: Metrics) -> bool:
        """False once the key has been popped or replaced, as for a list that a dict held."""
        ours, theirs = (
            {entry[0] for entry in m._table().get(self._key, ())} for m in (self._snapshot, owner)
        )
        return self._key in owner and ours <= theirs

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DataProtoError(
            f"The entries of metric {self._key!r} can be appended to, but not edited. To replace "
            f"them, assign to metrics[{self._key!r}]; for a plain list, call list() on them."
        )

    __setitem__ = __delitem__ = __imul__ = _refuse
    insert = pop = remove = clear = sort = reverse = _refuse
