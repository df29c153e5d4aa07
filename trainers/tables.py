"""CSV and TSV as spreadsheets save them. The header, which names `prompt`, tells the separator."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from dataproto import DataProtoError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a table of one column, whose prompts may hold any of the others
_HEADER_WITHIN = 20  # lines that are not empty
_LONGEST_HEADER = 100_000


def is_prompt(name: str) -> bool:
    return name.strip().lower() == "prompt"


def has_header(text: str) -> bool:
    """Whether a text file is a table: of prompts alone, or of tabs and maybe under a title."""
    top = text.lstrip().split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    titled = any(_separator(line) == "\t" and _plain_names(line, "\t") for line in top)
    return titled or _separator(top[0]) in (_NO_SEPARATOR, "\t")


def read_table(path: Path, text: str, max_size: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row and its line. Column names are put in lower case."""
    lines = io.StringIO(text, newline="\n").readlines()
    start, separator = _find_header(path, lines)
    spaced = f"{separator} " in lines[start]  # typed by hand, as "prompt, answer"
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=spaced, strict=True)
    records, line, usual_limit = {}, start + 1, csv.field_size_limit(max_size)
    try:
        for cells in reader:
            if "".join(cells).strip():
                records[line] = cells
            spanned = lines[line - 1 : start + reader.line_num]
            if separator == "\t" and len(spanned) > 1 and _are_plain_rows(spanned, len(cells)):
                raise DataProtoError(
                    f"{path}, line {line}: a quote here joins {len(spanned)} lines that could each "
                    "be a row. Save the table as CSV, where quotes have one meaning."
                )
            line += len(spanned)
    except csv.Error as error:
        advice = "" if "limit" in str(error) else ' Close every quote, and write one in text as "".'
        raise DataProtoError(f"{path}, line {line}: {error}.{advice}") from None
    finally:
        csv.field_size_limit(usual_limit)
    header = records.pop(start + 1)
    names = [name.strip().lower() for name in header]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DataProtoError(f"{path}, line {start + 1}: two columns are named {twice[0]!r}.")
    for line, cells in records.items():
        if any(is_prompt(name) and is_prompt(cell) for name, cell in zip(names, cells)):
            raise DataProtoError(
                f"{path}, line {line}: this is a header, and so is line {start + 1}. Delete one."
            )
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise DataProtoError(
                f"{path}, line {line}: there are {len(cells)} values, but the header has "
                f"{len(names)}. Quote text that holds {separator!r} or a line break."
            )
        # A column with no name is an index, or a margin.
        yield f"line {line}", {name: cell for name, cell in zip(names, cells) if name}


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f" \n{_SEPARATORS}"))
    top = [(index, _separator(line)) for index, line in itertools.islice(filled, _HEADER_WITHIN)]
    headers = [(index, separator) for index, separator in top if separator]
    if not top:
        raise DataProtoError(f"{path} has no prompts.")
    if not headers:
        raise DataProtoError(
            f"{path}, line {top[0][0] + 1}: no column is named 'prompt', here or in "
            f"the next {_HEADER_WITHIN} lines. Add a header, or put one prompt a line in a .txt."
        )
    if len(headers) > 1 and headers[0][1] == _NO_SEPARATOR != headers[1][1]:
        raise DataProtoError(
            f"{path}, line {headers[0][0] + 1}: this line or line {headers[1][0] + 1} could be "
            "the header. Delete the title, or quote the prompt."
        )
    start, separator = headers[0]
    first, above = top[0][0], _plain_names(lines[top[0][0]], separator)
    if first < start and 1 < len(above) == len(lines[start].split(separator)):
        raise DataProtoError(
            f"{path}, line {first + 1}: this looks like a header with no 'prompt', but line "
            f"{start + 1} could be the header too. Name a column 'prompt', or delete the title."
        )
    return start, separator


def _plain_names(line: str, separator: str) -> list[str]:
    """The cells of a line, if each is one word as column names are; otherwise none."""
    cells = line.rstrip().split(separator)
    return cells if all(cell.strip('"').isidentifier() for cell in cells) else []


def _are_plain_rows(lines: list[str], width: int) -> bool:
    """Whether the lines are full rows if quotes are just text, as they are in many TSV files."""
    rows = [line.split("\t") for line in lines]
    return all(len(cells) == width and all(map(str.strip, cells)) for cells in rows)


def _separator(line: str) -> str | None:
    """The separator with which `line` is a header, if there is one."""
    for separator in (_NO_SEPARATOR, *_SEPARATORS) if len(line) < _LONGEST_HEADER else ():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        # "prompt<TAB>" is two columns, though it is "prompt" once stripped.
        if any(map(is_prompt, cells)) and not (separator == _NO_SEPARATOR and "\t" in line):
            return separator
    return None
