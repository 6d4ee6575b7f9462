"""Opening a workbook: checking its size, and choosing its sheet."""

import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

from abreast.data import limits
from abreast.data.formats.base import ReaderContext, Records
from abreast.data.formats.header import find_header
from abreast.data.formats.xlsx.sheet import Sheet, text_rows
from abreast.errors import UsageError, cause_of

_MEDIA = "xl/media/"


def read_xlsx(path: Path, context: ReaderContext) -> Records:
    """The records below the header of the one sheet that holds a table."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_parts(archive, context)
            with warnings.catch_warnings(action="ignore"):  # about features that it cannot keep
                book = openpyxl.load_workbook(
                    path, read_only=True, data_only=True, keep_links=False
                )
            with closing(book):
                yield from Sheet(_choose_sheet(book, context), archive, context).records()
    except UsageError:
        raise
    except zipfile.BadZipFile as error:
        raise UsageError(
            f"cannot read {path} as a workbook ({error}). If it has a password or is an old .xls "
            "file, save it again as .xlsx"
        ) from None
    except Exception as error:  # a damaged file raises anything from KeyError to ParseError
        raise UsageError(f"cannot read {path} as a workbook: {cause_of(error)}") from None


def _check_parts(archive: zipfile.ZipFile, context: ReaderContext) -> None:
    """Check the sizes that the archive declares. zipfile never unzips more than those."""
    parts = [part for part in archive.infolist() if not part.filename.startswith(_MEDIA)]
    if sum(part.file_size for part in parts) > limits.MAX_WORKBOOK_BYTES:
        raise UsageError(
            f"{context.name} unzips to more than the limit of {limits.MAX_WORKBOOK_BYTES >> 20} "
            "MiB; save it as CSV"
        )
    for part in parts:
        allowed = part.compress_size * limits.MAX_WORKBOOK_COMPRESSION
        if part.file_size > max(allowed, limits.LARGE_WORKBOOK_PART_BYTES):
            raise UsageError(
                f"{context.name} unzips to more than the limit of "
                f"{limits.MAX_WORKBOOK_COMPRESSION} times its size; save it as CSV"
            )
    if len(parts) < len(archive.infolist()):
        context.notes.warn(
            f"The pictures in {context.name} were not read. Save any that belong to a question as "
            "files, and put their paths in a column named `image`."
        )


def _choose_sheet(book: Any, context: ReaderContext) -> Any:
    """The sheet that was named, or the only visible one whose header has known column names."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if context.sheet is not None:
        if context.sheet not in sheets:
            raise UsageError(f"{context.name} has no sheet {context.sheet!r}, only {list(sheets)}")
        return sheets[context.sheet]
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    # Two known names make a table. A sheet of notes may have one, and an empty sheet has -1.
    known = {
        title: min(find_header(text_rows(sheets[title]), context.is_column).known, 2)
        for title in visible
    }
    chosen, *tied = (title for title in known if known[title] == max(known.values()))
    if tied and known[chosen] >= 0:
        raise UsageError(
            f"{context.name} has the sheets {[chosen, *tied]}; choose one with --sheet"
        )
    if others := [title for title in known if title != chosen and known[title] >= 0]:
        context.notes.warn(
            f"Only the sheet {chosen!r} of {context.name} was read, and not {others}."
        )
    return sheets[chosen]
