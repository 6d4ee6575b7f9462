"""The records of one sheet, with its title rows, merged cells, formulas and errors."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from abreast.data.formats.base import ReaderContext, Records
from abreast.data.formats.header import find_header
from abreast.data.formats.xlsx.cell_text import cell_text, may_be_a_fraction
from abreast.errors import UsageError

_LAST_ROW = 1 << 20  # Excel's


def _cell_rows(sheet: Any, width: int | None = None) -> Iterator[tuple[int, Any]]:
    """The rows that have a value, each with its number."""
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut the table
    rows = zip(range(1, _LAST_ROW + 1), sheet.iter_rows(max_col=width), strict=False)
    return ((number, row) for number, row in rows if any(cell.value is not None for cell in row))


def text_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    rows = ((number, list(map(_text, row))) for number, row in _cell_rows(sheet))
    return ((number, texts) for number, texts in rows if any(texts))


def _text(cell: Any) -> str:
    return "" if cell.value is None else cell_text(cell.value, cell.number_format)


class Sheet:
    """One sheet, with what openpyxl leaves out when it streams: merged cells, and formulas."""

    def __init__(self, sheet: Any, archive: zipfile.ZipFile, context: ReaderContext) -> None:
        from defusedxml.ElementTree import iterparse
        from openpyxl.utils import coordinate_to_tuple
        from openpyxl.worksheet.cell_range import CellRange

        self._sheet, self._context = sheet, context
        self._name = f"{context.name}, sheet {sheet.title!r}"
        self._merged: dict[int, list[Any]] = defaultdict(list)  # ranges, by their first row
        self._uncalculated: dict[int, tuple[int, str]] = {}  # by column, the last such formula
        # A script that writes a formula stores no result, or 0 with this flag.
        is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        with archive.open(sheet._worksheet_path) as xml:
            for _, element in iterparse(xml):
                tag = element.tag.rpartition("}")[2]
                if tag == "mergeCell":
                    merged = CellRange(element.get("ref"))
                    self._merged[merged.min_row].append(merged)
                elif tag == "c" and _lacks_result(element, is_stale):
                    row, column = coordinate_to_tuple(element.get("r"))
                    self._uncalculated[column] = row, element.get("r")
                elif tag == "row":
                    element.clear()

    def records(self) -> Records:
        header = find_header(self._header_candidates(), self._context.is_column)
        names = header.names(f"{self._name}, row {header.line}")
        width = sum(map(bool, names))
        self._check_formulas(names, header.line)
        for number, row, texts in self._filled_rows(len(names)):
            if number <= header.line or texts == names:
                continue
            location = f"{self._name}, row {number}"
            if any(m.size["columns"] >= max(width, 2) for m in self._merged.get(number, ())):
                self._context.notes.warn(
                    f"Rows of {self._name} merged across the table were skipped."
                )
                continue
            self._check_values(location, names, row)
            yield location, {name: text for name, text in zip(names, texts, strict=True) if name}

    def _filled_rows(self, width: int | None) -> Iterator[tuple[int, Any, list[str]]]:
        """Each row's cells and texts. A cell that is merged downward counts in each of its rows."""
        spans: dict[int, tuple[int, str]] = {}  # by column, a merged cell's last row and its text
        for number, row in _cell_rows(self._sheet, width):
            if not any(texts := list(map(_text, row))):
                continue
            for merged in self._merged.get(number, ()):
                if merged.min_col <= len(texts):
                    spans[merged.min_col - 1] = merged.max_row, texts[merged.min_col - 1]
            spans = {column: span for column, span in spans.items() if span[0] >= number}
            for column, (_, text) in spans.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            yield number, row, texts

    def _header_candidates(self) -> Iterator[tuple[int, list[str]]]:
        """The rows, less the upper row of a header of two: "Options" over "A", "B" and "C"."""
        for number, _, texts in self._filled_rows(None):
            merged = self._merged.get(number, ())
            is_upper = any(m.max_col > m.min_col for m in merged) and any(
                m.max_row > number for m in merged
            )
            if not is_upper:
                yield number, texts

    def _check_formulas(self, names: list[str], header_row: int) -> None:
        for column, (row, reference) in self._uncalculated.items():
            if row > header_row and any(name := names[column - 1 : column]):
                self._report(
                    name[0],
                    f"{self._name}: the formula in {reference} has no saved result. Open the "
                    "workbook in a spreadsheet program and save it.",
                )

    def _check_values(self, location: str, names: list[str], row: Any) -> None:
        for name, cell in zip(names, row, strict=True):
            if cell.data_type == "e" and self._context.is_column(name):
                raise UsageError(f"{location}: {name!r} holds the error {cell.value}")
            if name and cell.data_type == "d" and may_be_a_fraction(cell.value, cell.number_format):
                self._context.notes.warn(
                    f"The column {name!r} of {self._name} has dates, which were read as YYYY-MM-DD."
                    " If Excel made them from text such as 3/4, type them again in a text column."
                )

    def _report(self, column: str, problem: str) -> None:
        """An error for a column that has a role, and a warning for any other."""
        if self._context.is_column(column):
            raise UsageError(problem)
        self._context.notes.warn(problem)


def _lacks_result(cell: Any, is_stale: bool) -> bool:
    """Whether a cell's XML element is a formula that was never calculated."""
    if len(cell) == 0 or not cell[0].tag.endswith("}f"):
        return False
    value = cell.findtext("{*}v")
    return (not value and cell.get("t") != "str") or (is_stale and value == "0")
