"""What every format's reader takes and yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from abreast.data.notes import Notes

# Each record with its location for error messages, such as "test.csv, line 3".
Records = Iterator[tuple[str, Any]]
IsColumn = Callable[[str], bool]

BATCH_ROWS = 64  # rows decoded at once; few, because they may hold images


@dataclass
class ReaderContext:
    """What a reader knows besides the file, and where it leaves notes."""

    name: str  # the file's, for messages
    is_column: IsColumn  # whether a name is a known column; it tells a header from a title
    sheet: str | None = None
    notes: Notes = field(default_factory=Notes)


def numbered(records: Iterable[Any], name: str) -> Records:
    """Locate records by row number, for sources that have no lines."""
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, 1))
