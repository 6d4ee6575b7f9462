"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Literal

from abreast.data.columns import fold_name
from abreast.errors import UsageError

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # rows


def read_table(
    file: IO[str], name: str, usual_separator: str, is_column: Callable[[str], bool]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each record below the header, with the place where it starts."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold an image
    separator, header_line = _find_header(file, name, usual_separator, is_column)
    quoted = separator != "\t" or _has_sound_quotes(file, name, separator)
    header: list[str] = []
    for line, cells in _rows(file, name, separator, quoted):
        place = f"{name}, line {line}"
        if line == header_line:
            header = _header(cells, place)
        elif line > header_line and cells[: len(header)] != header:  # joined files repeat it
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise UsageError(
                    f"{place}: {len(cells)} cells, but the header on line {header_line} has "
                    f"{len(header)}. A cell that holds {separator!r} needs double quotes around it"
                )
            yield place, {key: cell for key, cell in zip(header, cells, strict=False) if key}


def _rows(
    file: IO[str], name: str, separator: str, quoted: bool, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, and their first lines. Only quotes keep a cell's outer space."""
    raw: list[str] = []

    def lines() -> Iterator[str]:
        for text in iter(file.readline, ""):
            raw.append(text)
            yield text

    file.seek(0)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (len(raw) == 1 and _is_fence(raw[0])):
                yield line, [_trim(cell, raw) for cell in cells]
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). "
            'Inside quotes, write " as ""'
        ) from None


def _is_fence(line: str) -> bool:
    return line.strip().lower() in ("```", "```csv", "```tsv")


def _trim(cell: str, raw: list[str]) -> str:
    bare = cell.strip()
    return cell if bare == cell or '"' + cell.replace('"', '""') + '"' in "".join(raw) else bare


def _find_header(
    file: IO[str], name: str, usual: str, is_column: Callable[[str], bool]
) -> tuple[str, int]:
    """The separator and line that give the most known column names, or else the widest row."""
    best, found = (-1, 0), (usual, 0)
    for separator in dict.fromkeys(usual + _SEPARATORS):
        rows = _rows(file, name, separator, quoted=True, strict=False)
        named_width = 0
        for line, cells in islice(rows, _HEADER_WITHIN):
            width = max(number for number, cell in enumerate(cells, 1) if cell)
            if width <= named_width:
                continue  # a title is narrower than its table, so this is data, whatever it says
            known = len({fold_name(cell) for cell in cells if len(cell) < 200 and is_column(cell)})
            named_width = width if known else named_width
            rank = (known, 0 if known else sum(map(bool, cells)))
            if rank > best:
                best, found = rank, (separator, line)
    return found


def _has_sound_quotes(file: IO[str], name: str, separator: str) -> bool:
    """Spreadsheets quote the cells of a TSV file. Scripts often do not, and a quote is text."""
    with suppress(UsageError):
        for _ in _rows(file, name, separator, quoted=True):
            pass
        return True
    return False


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{place}: the header has {name!r} twice; rename one")
    return names
