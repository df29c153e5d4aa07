"""Parquet files, through the extra `parquet`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet
from pyarrow.compute import binary_length

from dataproto import DataProtoError
from trainers.text import check_expansion


def read_parquet(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row and its number."""
    try:
        _check_size(path, pyarrow.parquet.read_metadata(path))
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataProtoError(f"{path} is not a whole Parquet file: {error}") from None
    columns = {}
    for name, column in zip(table.column_names, table.columns):
        if name in columns:
            raise DataProtoError(f"{path}: two columns are named {name!r}.")
        try:
            columns[name] = _without_null_fields(column.to_pylist())
        except (ValueError, OverflowError) as error:
            raise DataProtoError(f"{path}: save column {name!r} as text: {error}") from None
    for number, cells in enumerate(zip(*columns.values()), 1):
        if any(cell is not None for cell in cells):
            yield f"row {number}", dict(zip(columns, cells))


def _check_size(path: Path, metadata: Any) -> None:
    """A text that is stored once may stand in every row, so measure it without repeating it."""
    size = 0
    for n in range(metadata.num_row_groups):
        chunks = [metadata.row_group(n).column(c) for c in range(metadata.num_columns)]
        size += sum(chunk.total_uncompressed_size + 32 * chunk.num_values for chunk in chunks)
        check_expansion(path, size)
        once = [chunk.path_in_schema for chunk in chunks if "DELTA" not in str(chunk.encodings)]
        file = pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=once)
        for batch in file.iter_batches(256, [n]):
            check_expansion(path, size := size + sum(map(_size, batch.columns)))


def _size(array: Any) -> int:
    if hasattr(array, "dictionary"):
        return binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_size, array.flatten()))
    return _size(array.values) if hasattr(array, "values") else array.nbytes


def _without_null_fields(value: Any) -> Any:
    """Parquet gives each struct of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(_without_null_fields, value)) if isinstance(value, list) else value
