"""`Schema`: a batch without its rows. It follows the container's rules for choosing columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from dataproto import encoded
from dataproto.columns import Key, Names
from dataproto.encoded import Column, Form
from dataproto.errors import DataProtoError
from dataproto.validation import key_list, missing

Path = tuple[str, ...]


class Level(NamedTuple):
    """`batch` itself, or a `TensorDict` inside it."""

    row_shape: tuple[int, ...] = ()
    has_device: bool = False
    names: Names = None  # of its dimensions


class Schema(NamedTuple):
    """Which columns a batch has, and in which container they go."""

    forms: dict[Column, Form]
    levels: dict[Path, Level]  # The empty path is `batch`, and is absent if that is None.
    is_tensordict: bool = False  # The user's batch is a bare `TensorDict`.

    def column(self, key: Key) -> Column | None:
        """The column that users call `key`: the tensor, if there are two of that name."""
        return next((each for each in (_path(key), key) if each in self.forms), None)

    def has(self, key: Key) -> bool:
        return key in self.forms or _path(key) in self.forms or _path(key) in self.levels

    def select(self, tensors: Iterable[Key] | None, arrays: Iterable[str] | None) -> Schema:
        """As `DataProto.select`: None keeps all of a field, and only a missing tensor raises."""
        kept: list[Column] = []
        for key in [()] if tensors is None else key_list(tensors):
            path = _path(key)
            below = [c for c in self.forms if isinstance(c, tuple) and c[: len(path)] == path]
            if path and not below:
                raise missing("batch", key, {c[0]: 0 for c in self.forms if isinstance(c, tuple)})
            kept += below
        names = self.forms if arrays is None else key_list(arrays)
        return self.only([*kept, *(n for n in names if isinstance(n, str) and n in self.forms)])

    def narrowed(self, keys: Iterable[Key]) -> Schema:
        """Those of the named columns that it has, in either field."""
        keys = key_list(keys)
        tensors = [key for key in keys if _path(key) in self.forms or _path(key) in self.levels]
        return self.select(tensors, keys)

    def only(self, columns: Collection[Column]) -> Schema:
        used = {c[:n] for c in columns if isinstance(c, tuple) for n in range(len(c))} | {()}
        levels = {path: level for path, level in self.levels.items() if path in used}
        return Schema({c: self.forms[c] for c in columns}, levels, self.is_tensordict)

    def union(self, other: Schema) -> Schema:
        forms, levels = self.forms | other.forms | self.forms, self.levels | other.levels
        for path in self.levels.keys() & other.levels.keys():
            ours, theirs = self.levels[path], other.levels[path]
            names = ours.names or theirs.names
            if (ours.row_shape, ours.has_device) == (theirs.row_shape, theirs.has_device):
                levels[path] = ours._replace(names=names)
            else:
                levels[path] = Level(names=names and names[:1])
        if clash := [path for path in levels if path in forms]:
            raise unequal_in_union(clash[0])
        if forms and not any(isinstance(column, tuple) for column in forms):
            levels = {}
        return Schema(forms, levels, self.is_tensordict)

    def dimensions(self) -> int:
        """Of all columns together. Of several empty batches, that with the most says the most."""
        shapes = (part for form in self.forms.values() for part in form if isinstance(part, tuple))
        return len(self.forms) + sum(map(len, shapes))


def joined_schema(schemas: Mapping[int, Schema], pad_values: Mapping[Key, Any]) -> Schema:
    """The schema of a `concat` of parts with rows, by the numbers that errors give them."""
    (first, schema), *others = schemas.items()
    for key in pad_values:
        if not schema.has(key):
            raise missing("this batch", key, map(encoded.key_of, schema.forms))
    if all(other.forms == schema.forms for _, other in others):
        return schema
    for part, other in others:
        if unshared := schema.forms.keys() ^ other.forms.keys():
            column = min(unshared, key=str)
            has, lacks = (first, part) if column in schema.forms else (part, first)
            raise DataProtoError(
                f"Cannot concat column {encoded.key_of(column)!r}: part {has} has it and part "
                f"{lacks} does not. Give every part the same columns, or select() them."
            )
    forms = dict(schema.forms)
    for column in forms:
        first_with: dict[Form, int] = {}
        for part, other in schemas.items():
            first_with.setdefault(other.forms[column], part)
        if len(first_with) > 1:
            by_part = {part: form for form, part in first_with.items()}
            forms[column] = encoded.joined_form(column, by_part, pad_values)
    return schema._replace(forms=forms)


def unequal_in_union(column: Column) -> DataProtoError:
    return DataProtoError(
        f"Cannot union: column {encoded.key_of(column)!r} is in both batches, with different "
        "values or dtypes. Rename or pop one of the two."
    )


def _path(key: Key) -> Path:
    if not isinstance(key, str | tuple):
        raise DataProtoError(f"A column's name is a string or a tuple of them, not {key!r}.")
    return key if isinstance(key, tuple) else (key,)
