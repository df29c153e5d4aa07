"""CSV and TSV as spreadsheets save them. The header, which names a key, tells the separator."""

import csv
from collections.abc import Collection, Iterator

_ONE_COLUMN = "\0"  # the separator of a table whose prompts may hold any of the others
_SEPARATORS = _ONE_COLUMN + ",;\t|"
_HEADER_WITHIN = 20  # lines that are not empty


class BadLine(Exception):
    """Its arguments are the number of a line, and what is wrong there."""


def is_table(text: str) -> bool:
    """Whether a .txt is a table: of prompts alone, or of tabs and maybe under a title."""
    top = text.lstrip().split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    names = [line for line in top if all(map(str.isidentifier, _names(line, "\t")))]
    titled = any(_separator(line, ["prompt"]) == "\t" for line in names)
    return titled or _separator(top[0], ["prompt"]) in (_ONE_COLUMN, "\t")


def read_table(text: str, keys: Collection[str], max_size: int) -> Iterator[tuple[str, dict]]:
    """Each row and its line. The `keys` are in lower case, and so are the names of the columns."""
    lines = [f"{line}\n" for line in text.split("\n")]
    start, separator = _find_header(lines, keys)
    spaced = f"{separator} " in lines[start]  # typed by hand, as "prompt, answer"
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=spaced, strict=True)
    records, line, usual_limit = {}, start + 1, csv.field_size_limit(max_size)
    try:
        for cells in reader:
            if "".join(cells).strip():
                records[line] = cells
            # In many TSV files a quote is just text, and then each of these lines is a row.
            split = [each.split("\t") for each in lines[line - 1 : start + reader.line_num]]
            are_rows = all(len(row) == len(cells) and all(map(str.strip, row)) for row in split)
            if separator == "\t" and len(split) > 1 and are_rows:
                raise BadLine(line, f"a quote here joins {len(split)} rows. Save the table as CSV")
            line += len(split)
    except csv.Error as error:
        advice = "" if "limit" in str(error) else '. Close every quote, and write one in text as ""'
        raise BadLine(line, f"{error}{advice}") from None
    finally:
        csv.field_size_limit(usual_limit)
    names = [name.strip().lower() for name in records.pop(start + 1)]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadLine(start + 1, f"two columns are named {twice[0]!r}")
    for line, cells in records.items():
        refuse_fence(line, lines[line - 1])
        if all(cell.strip().lower() == name for name, cell in zip(names, cells) if name in keys):
            raise BadLine(line, f"this is a header, and so is line {start + 1}. Delete one")
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            found = f"there are {len(cells)} values, but the header has {len(names)}"
            raise BadLine(line, f"{found}. Quote text that holds {separator!r} or a line break")
        # A column with no name is an index, or a margin.
        yield f"line {line}", {name: cell for name, cell in zip(names, cells) if name}


def refuse_fence(number: int, line: str) -> None:
    """A file that was copied from a chat or a README may have come with its code fence."""
    if line.strip() == "```":
        raise BadLine(number, "this is a Markdown fence. Delete it, and the one that it pairs with")


def no_column(key: str, columns: Collection[str]) -> str:
    return (
        f"no column is named {key!r}. The columns are {list(columns)[:50]}. Name the prompt's with "
        "--prompt-key NAME, once for each column that holds a part of it. COLUMN.FIELD reaches "
        "into an object or a JSON file's list of rows, and COLUMN.0 is the first item of a list"
    )


def _find_header(lines: list[str], keys: Collection[str]) -> tuple[int, str]:
    filled = [index for index, line in enumerate(lines) if line.strip(f" \n{_SEPARATORS}")]
    top = {i: _separator(lines[i], keys) for i in filled[:_HEADER_WITHIN]}
    headers = [(index, separator) for index, separator in top.items() if separator]
    names = {i: max((_names(lines[i], each) for each in _SEPARATORS), key=len) for i in top}
    if not headers:
        first = next((index for index in top if len(names[index]) > 1), min(top, default=0))
        advice = "If this line is data, put a name for each of its columns above it"
        raise BadLine(first + 1, f"{no_column(min(keys), names.get(first, []))}. {advice}")
    start, separator = headers[0]
    if len(headers) > 1 and separator == _ONE_COLUMN != headers[1][1]:
        found = f"this line or line {headers[1][0] + 1} could be the header"
        raise BadLine(start + 1, f"{found}. Delete the title, or quote the prompt")
    width = max(len(_names(lines[start], separator)), 2)
    for index in (wide := [i for i in top if i < start and len(names[i]) >= width]):
        # A title is narrower than the table, or is prose, as "Sums, part two" and "Top 1,000" are.
        is_spaced = ", " in lines[index] and ", " not in lines[start]
        if len(wide) > 1 or not (is_spaced or any(name[0].isdigit() for name in names[index])):
            advice = f"If this is a title, delete it, so that line {start + 1} could be the header"
            raise BadLine(index + 1, f"{no_column(min(keys), names[index])}. {advice}")
    return start, separator


def _separator(line: str, keys: Collection[str]) -> str | None:
    """The separator with which `line` is a header, if any. "prompt<TAB>" has two columns."""
    possible = _SEPARATORS[1:] if "\t" in line else _SEPARATORS
    return next((s for s in possible if any(c.lower() in keys for c in _names(line, s))), None)


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]
