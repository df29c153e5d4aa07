"""Prompt files: JSON Lines, JSON, CSV, TSV, plain text and Parquet."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dataproto import DataProtoError
from trainers.tables import BadLine, is_table, no_column, read_table, refuse_fence
from trainers.text import read_text

MAX_ROW_SIZE, MAX_DEPTH = 16_000_000, 64  # characters and values; levels
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_NOT_SPACE = re.compile(r"\S")


class Row(dict[str, Any]):
    """A row whose columns are found in any case, as spreadsheets' headers are typed."""

    prompt_keys: Sequence[str] = ("prompt",)  # the columns that its prompt was made of

    def __missing__(self, key: str) -> Any:
        return {name.lower(): value for name, value in self.items()}[str(key).lower()]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key.lower() in map(str.lower, self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _Listed(dict[str, Any]):
    """A row of a list that the keys name: for `examples.input`, its prompt is its `input`."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.prefix = f"{name.strip().lower()}."


def read_prompts(file: str | Path, keys: Sequence[str] | None = None) -> dict[str, Row]:
    """The rows, by where each is in the file. `row["prompt"]` is made of the columns `keys`."""
    path, keys = Path(file), [key.strip().lower() for key in keys or ["prompt"]]
    try:
        found = {f"{path}, {place}": value for place, value in _values(path, keys)}
    except BadLine as error:
        raise DataProtoError("{}, line {}: {}.".format(path, *error.args)) from None
    if not found:
        raise DataProtoError(f"{path} has no prompts.")
    rows = {place: v if isinstance(v, dict) else {"prompt": v} for place, v in found.items()}
    if isinstance(first := next(iter(rows.values())), _Listed):
        keys = [key.removeprefix(first.prefix) for key in keys]
    columns = dict.fromkeys(name for row in rows.values() for name in with_fields(row, keys))
    if missing := set(keys) - {name.strip().lower() for name in columns}:
        raise DataProtoError(f"{next(iter(rows))}: {no_column(min(missing), columns)}.")
    return {place: _with_prompt(place, row, keys) for place, row in rows.items()}


def with_fields(row: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """The row, and what a dotted key reaches into: as `column.field`, or in a list `column.0`."""
    found = dict(row)
    for name, value in row.items():
        prefix = f"{name.strip().lower()}."
        inner = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
        if inner and isinstance(value, list):
            value = {str(position): item for position, item in enumerate(value)}
        if inner and isinstance(value, dict):
            for field, item in with_fields(value, inner).items():
                found.setdefault(f"{name.strip()}.{field}", item)
    return found


def _values(path: Path, keys: list[str]) -> Iterator[tuple[str, Any]]:
    path.stat()  # A file that is missing should say so.
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMATS:
        raise DataProtoError(f"Cannot tell the format of {path}. Save it as one of {_FORMATS}.")
    if suffix == ".parquet":
        from trainers.parquet import read_parquet

        return read_parquet(path)
    text = read_text(path)
    if "json" in suffix or not text.strip():
        return _json(text, keys)
    if suffix != ".txt" or keys != ["prompt"] or is_table(text):
        return read_table(text, keys, MAX_ROW_SIZE)
    return _lines(text)


def _lines(text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        refuse_fence(number, line)
        if line.strip():
            yield f"line {number}", line.rstrip()


def _json(text: str, keys: list[str]) -> Iterator[tuple[str, Any]]:
    """Any number of JSON values, so that lines and arrays read alike under either file name."""
    decoder, start, end, line = json.JSONDecoder(object_pairs_hook=_without_repeats), 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if not (is_first := not end) and "\n" not in text[end:start]:
            raise BadLine(line, "there is more after the JSON value")
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise BadLine(line, _TOO_DEEP) from None
        except ValueError as error:
            raise BadLine(line, f"the value that starts here is not valid JSON ({error})") from None
        rows, is_whole_file = value, is_first and not _NOT_SPACE.search(text, end)
        if isinstance(value, dict) and len(value) == 1 and not _named(value, keys):
            (rows,) = value.values()  # {"data": [...]}
        if isinstance(value, dict) and (name := _list_of_rows(value, keys)):
            items = enumerate(value[name], 1)
            yield from ((f"line {line}, item {n}", _Listed(name, item)) for n, item in items)
            continue
        are_rows = isinstance(rows, list) and (not _is_chat(rows) or _named(rows[0], keys))
        # Among other lines, ["2+2?", "4"] is more likely one row than two prompts.
        if are_rows and (is_whole_file or {*map(type, rows)} == {dict}):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(rows, 1))
        else:
            yield f"line {line}", value


def _list_of_rows(value: dict[str, Any], keys: list[str]) -> str | None:
    """The name of the list of objects whose fields the keys name, as `examples.input` does."""
    for name, items in value.items():
        fields = [key.removeprefix(f"{name.strip().lower()}.") for key in keys]
        are_fields = all(
            f != key and not f.split(".")[0].isdecimal() for f, key in zip(fields, keys)
        )
        if are_fields and isinstance(items, list) and {*map(type, items)} == {dict}:
            return None if _is_chat(items) else name
    return None


def _with_prompt(place: str, row: dict[str, Any], keys: list[str]) -> Row:
    try:
        if _size(row) > MAX_ROW_SIZE:
            raise ValueError(f"the row is over the limit of {MAX_ROW_SIZE:,} characters")
        prompt = _prompt(with_fields(row, keys), keys)
    except ValueError as error:
        raise DataProtoError(f"{place}: {error}.") from None
    made = Row({"prompt": prompt} | {k: v for k, v in row.items() if k.strip().lower() != "prompt"})
    made.prompt_keys = keys
    return made


def _prompt(row: dict[str, Any], keys: list[str]) -> Any:
    if not (names := _named(row, keys)):
        raise ValueError(no_column(keys[0], row))
    if len({name.strip().lower() for name in names}) < len(names):
        raise ValueError(f"the columns {names} differ only in case or spaces")
    parts = [row[n] for n in names if row[n] is not None and str(row[n]).strip()]
    if len(parts) == 1 and _is_chat(parts[0]):
        return parts[0]
    if parts and all(isinstance(part, str) for part in parts):
        return "\n\n".join(parts)
    raise ValueError(
        f"the prompt is {str([row[name] for name in names])[1:-1][:60]}. It must be text that is "
        "not empty, or one list of chat messages, each with a 'role' and a 'content'. Name a "
        "field of an object as --prompt-key COLUMN.FIELD, or the first item of a list as COLUMN.0"
    )


def _size(value: Any, depth: int = 0) -> int:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict | list | tuple):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return 1 + sum(_size(item, depth + 1) for item in items)
    return len(value) if isinstance(value, str | bytes) else 1


def _named(row: dict[str, Any], keys: list[str]) -> list[str]:
    return [name for key in keys for name in row if name.strip().lower() == key]


def _is_chat(value: Any) -> bool:
    def is_message(each: Any) -> bool:
        return "role" in each and (each.get("content") is not None or "tool_calls" in each)

    return type(value) is list and {*map(type, value)} == {dict} and all(map(is_message, value))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(
            f"the key {Counter(k for k, _ in pairs).most_common()[0][0]!r} comes twice"
        )
    return found
