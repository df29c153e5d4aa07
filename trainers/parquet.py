"""Parquet files, through the extra `parquet`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from dataproto import DataProtoError
from trainers.text import check_expansion


def read_parquet(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row and its number."""
    with path.open("rb") as source:
        try:
            _check_size(path, file := pyarrow.parquet.ParquetFile(source))
            table = file.read()
        except (pyarrow.ArrowException, OSError) as error:
            raise DataProtoError(f"{path} is not a whole Parquet file: {error}") from None
    columns = {}
    for name, column in zip(table.column_names, table.columns):
        if name in columns:
            raise DataProtoError(f"{path}: two columns are named {name!r}.")
        try:
            columns[name] = _without_null_fields(column.to_pylist())
        except (ValueError, OverflowError) as error:
            raise DataProtoError(
                f"{path}: drop column {name!r}, or save it as text: {error}"
            ) from None
    for number, cells in enumerate(zip(*columns.values()), 1):
        if any(cell is not None for cell in cells):
            yield f"row {number}", dict(zip(columns, cells))


def _check_size(path: Path, file: Any) -> None:
    groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
    values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
    stored, size = [group.total_byte_size for group in groups], 0
    check_expansion(path, sum(stored) + 32 * values)  # Python takes at least that for a value.
    # A value that is stored once may stand in every row, so decode few rows at a time.
    for batch in file.iter_batches(min(2**28 // max([1, *stored]) + 1, 4096)):
        plain = (c.dictionary_decode() if hasattr(c, "dictionary") else c for c in batch.columns)
        check_expansion(path, size := size + sum(column.nbytes for column in plain))


def _without_null_fields(value: Any) -> Any:
    """Parquet gives each struct of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(_without_null_fields, value)) if isinstance(value, list) else value
