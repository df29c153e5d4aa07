"""Prompt files: JSON Lines, JSON, CSV, TSV, plain text and Parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dataproto import DataProtoError
from trainers import tables
from trainers.text import read_text

MAX_ROW_SIZE = 16_000_000  # characters and values
MAX_DEPTH = 64

Found = Iterator[tuple[str, Any]]  # where each row is in its file, and the row


class Row(dict[str, Any]):
    """A row whose columns are found in any case, as spreadsheets' headers are typed."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if isinstance(key, str) and name.lower() == key.lower():
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key.lower() in map(str.lower, self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def read_prompts(file: str | Path) -> dict[str, Row]:
    """The rows, by where each is in the file. `row["prompt"]` is text or chat messages."""
    path = Path(file)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        path.stat()  # A file that is missing should say so.
        raise DataProtoError(
            f"Cannot tell the format of {path}. End its name in one of {[*_READERS]}."
        )
    rows = {f"{path}, {place}": value for place, value in reader(path)}
    if not rows:
        raise DataProtoError(f"{path} has no prompts.")
    return {place: _checked(place, value) for place, value in rows.items()}


def _json(path: Path) -> Found:
    """Any number of JSON values, so that lines and arrays read alike under either file name."""
    text, decoder = read_text(path), json.JSONDecoder(object_pairs_hook=_without_repeats)
    start, end, line = 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        is_first = not end
        if not is_first and "\n" not in text[end:start]:
            raise DataProtoError(f"{path}, line {line}: there is more after the JSON value.")
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataProtoError(
                f"{path}, line {line}: the value that starts here is not valid JSON "
                f"({error.msg}: line {error.lineno}, column {error.colno})."
            ) from None
        except RecursionError:
            raise _too_deep(f"{path}, line {line}") from None
        except ValueError as error:
            raise DataProtoError(f"{path}, line {line}: {error}.") from None
        is_whole_file = is_first and not _NOT_SPACE.search(text, end)
        rows = value
        if isinstance(value, dict) and len(value) == 1 and not _prompt_keys(value):
            (rows,) = value.values()  # {"data": [...]}
        # Among other lines, ["2+2?", "4"] is more likely one row than two prompts.
        if _are_rows(rows) and (is_whole_file or {*map(type, rows)} == {dict}):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(rows, 1))
        else:
            yield f"line {line}", value


def _lines(path: Path) -> Found:
    text = read_text(path)
    if tables.has_header(text):  # Spreadsheets save tab-separated tables as .txt.
        yield from tables.read_table(path, text, MAX_ROW_SIZE)
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from ((f"line {number}", line.rstrip()) for number, line in lines if line.strip())


def _table(path: Path) -> Found:
    return tables.read_table(path, read_text(path), MAX_ROW_SIZE)


def _parquet(path: Path) -> Found:
    import pyarrow
    from pyarrow import parquet

    with path.open("rb") as file:
        try:
            table = parquet.ParquetFile(file).read()
        except (pyarrow.ArrowException, OSError) as error:
            raise DataProtoError(f"{path} is not a whole Parquet file: {error}") from None
    columns = {}
    for name, column in zip(table.column_names, table.columns):
        if name in columns:
            raise DataProtoError(f"{path}: two columns are named {name!r}.")
        try:
            columns[name] = column.to_pylist()
        except (ValueError, OverflowError) as error:
            raise DataProtoError(
                f"{path}: Python cannot hold the values of column {name!r} ({column.type}). "
                "Drop it, or save it as text."
            ) from error
    for number, cells in enumerate(zip(*columns.values()), 1):
        if any(cell is not None for cell in cells):
            yield f"row {number}", dict(zip(columns, cells))


def _checked(place: str, value: Any) -> Row:
    row = value if isinstance(value, dict) else {"prompt": value}
    _check_limits(place, row)
    keys = _prompt_keys(row)
    if len(keys) != 1:
        problem = "more than one column is" if keys else "no column is"
        raise DataProtoError(f"{place}: {problem} named 'prompt'. The columns are {list(row)}.")
    prompt = row[keys[0]]
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise DataProtoError(
            f"{place}: the prompt is {str(prompt)[:60]!r}. It must be text that is not empty, or a "
            "list of chat messages, each with a 'role' and a 'content'."
        )
    return Row({"prompt": prompt} | {key: row[key] for key in row if key != keys[0]})


def _check_limits(place: str, row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(each) if isinstance(each, str | bytes) else 1 for each in level)
        if size > MAX_ROW_SIZE:
            raise DataProtoError(
                f"{place}: the row is over the limit of {MAX_ROW_SIZE:,} characters."
            )
        level = [
            item
            for each in level
            if isinstance(each, dict | list | tuple)
            for item in ((*each, *each.values()) if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise _too_deep(place)


def _too_deep(place: str) -> DataProtoError:
    return DataProtoError(
        f"{place}: the row is nested deeper than the limit of {MAX_DEPTH} levels."
    )


def _prompt_keys(row: dict[str, Any]) -> list[str]:
    return [key for key in row if tables.is_prompt(key)]


def _are_rows(value: Any) -> bool:
    """Whether a value is a list of rows, and not one prompt's messages."""
    return isinstance(value, list) and (not _is_chat(value) or any(map(_prompt_keys, value)))


def _is_chat(value: Any) -> bool:
    def is_message(each: Any) -> bool:
        return isinstance(each, dict) and "role" in each and each.get("content") is not None

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


_NOT_SPACE = re.compile(r"\S")
_READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json),
    **dict.fromkeys([".csv", ".tsv"], _table),
    ".txt": _lines,
    ".parquet": _parquet,
}
