"""CSV and TSV as spreadsheets save them. Every cell stays text.

Python's csv module parses. The separator is the one that reveals the most known column names.
csv.Sniffer, CleverCSV and DuckDB guess from the shape of the data instead, and so split a column
of questions at their semicolons, or take apostrophes for quotes.
"""

import csv
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Literal

from abreast.data.formats.base import ReaderContext, Records
from abreast.data.formats.header import Header, find_header
from abreast.data.limits import (
    MAX_RECORD_VALUES,
    MAX_TABLE_COLUMNS,
    MAX_TABLE_ROW_CHARACTERS,
    MAX_TABLE_ROW_LINES,
)
from abreast.errors import UsageError
from abreast.plurals import counted

_SEPARATORS = ",\t;|"


def read_csv(file: IO[str], context: ReaderContext, usual_separator: str = ",") -> Records:
    """The records below the header."""
    separator, header = _find_separator(file, context, usual_separator)
    quoted = separator != "\t" or _is_quoted(file, context, header)
    names: list[str] = []
    for line, cells, _ in parse_rows(file, context.name, separator, quoted):
        location = f"{context.name}, line {line}"
        if line == header.line:
            names = header._replace(cells=tuple(cells)).names(location)
        elif line > header.line and cells[: len(names)] != names:  # concatenated files repeat it
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UsageError(
                    f"{location}: {counted(len(cells), 'cell')}, but the header on line "
                    f"{header.line} has {len(names)}. A cell that holds {separator!r} needs "
                    "double quotes around it"
                )
            yield location, {key: cell for key, cell in zip(names, cells, strict=False) if key}


def read_tsv(file: IO[str], context: ReaderContext, usual_separator: str = "\t") -> Records:
    return read_csv(file, context, usual_separator)


def parse_rows(
    file: IO[str], name: str, separator: str, quoted: bool = True, strict: bool = True
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The rows that are not blank: each one's first line number, its cells, and its lines."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold an image
    raw: list[str] = []  # the lines of the row that is being parsed
    line, size, separators = 1, 0, 0

    def lines() -> Iterator[str]:
        nonlocal size, separators
        while text := file.readline(MAX_TABLE_ROW_CHARACTERS + 1):
            raw.append(text)
            size += len(text)
            if size > MAX_TABLE_ROW_CHARACTERS or len(raw) > MAX_TABLE_ROW_LINES:
                raise UsageError(
                    f"{name}, line {line}: the row is longer than the limit of "
                    f"{MAX_TABLE_ROW_CHARACTERS:,} characters or {MAX_TABLE_ROW_LINES:,} lines"
                )
            if (separators := separators + text.count(separator)) > MAX_RECORD_VALUES:
                raise too_wide(f"{MAX_RECORD_VALUES:,} separators")
            yield text

    def too_wide(limit: str) -> UsageError:
        return UsageError(f"{name}, line {line}: the row has more than the limit of {limit}")

    file.seek(0)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    try:
        for cells in reader:
            if len(cells) > MAX_TABLE_COLUMNS:
                raise too_wide(f"{MAX_TABLE_COLUMNS:,} cells")
            if any(map(str.strip, cells)) and not (len(raw) == 1 and _is_fence(raw[0])):
                yield line, [_trim(cell, raw) for cell in cells], raw
            line, size, separators, raw = line + len(raw), 0, 0, []
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). "
            'Inside quotes, write " as ""'
        ) from None


def _is_fence(line: str) -> bool:
    return line.strip().lower() in ("```", "```csv", "```tsv")


def _trim(cell: str, raw: list[str]) -> str:
    """Strip the space around a cell, unless the cell was quoted."""
    bare = cell.strip()
    return cell if bare == cell or '"' + cell.replace('"', '""') + '"' in "".join(raw) else bare


def _find_separator(file: IO[str], context: ReaderContext, usual: str) -> tuple[str, Header]:
    """The separator that gives the best header, and that header."""

    def rows(separator: str) -> Iterator[tuple[int, list[str]]]:
        with suppress(UsageError):  # a wrong separator may leave a quote open past the limit
            for line, cells, _ in parse_rows(file, context.name, separator, strict=False):
                yield line, cells

    separators = dict.fromkeys(usual + _SEPARATORS)
    found = ((each, find_header(rows(each), context.is_column)) for each in separators)
    return max(found, key=lambda pair: pair[1].rank)


def _is_quoted(file: IO[str], context: ReaderContext, header: Header) -> bool:
    """Whether a TSV file quotes its cells, as spreadsheets do. Scripts often write it unquoted.

    In an unquoted file, a cell that starts with a quote and a later one that ends with a quote
    would join all the rows between them. The sign of that is that each of the lines is a full row.
    """
    tabs = len(header.cells) - 1
    doubtful, has_quoted_lines = 0, False
    try:
        for line, _, raw in parse_rows(file, context.name, "\t"):
            if len(raw) > 1 and all(_is_full_row(text, tabs) for text in raw):
                doubtful = doubtful or line
            elif len(raw) > 1:
                has_quoted_lines = True
    except UsageError:
        return False
    is_quoted = not doubtful or has_quoted_lines or not tabs
    if doubtful:
        reading = "one cell" if is_quoted else "separate rows, with quotes as text"
        context.notes.warn(
            f"{context.name}, line {doubtful}: a quote opens here and closes on a later line. "
            f"These lines were read as {reading}. If that is wrong, save the file as CSV."
        )
    return is_quoted


def _is_full_row(line: str, tabs: int) -> bool:
    """Whether a line could be a row by itself. One that is indented by a tab is likely code."""
    is_code = tabs == 1 and line.startswith("\t")
    return not line.strip() or (line.count("\t") == tabs and not is_code)
