"""What a run's summary should say about its data."""

import logging
from collections.abc import Iterable, Iterator

log = logging.getLogger(__name__)


class Notes:
    """Sentences in order, without repeats, since data is read several times."""

    def __init__(self, notes: Iterable[str] = ()) -> None:
        self._notes = dict.fromkeys(notes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)

    def add(self, *notes: str) -> None:
        self._notes.update(dict.fromkeys(notes))

    def warn(self, note: str) -> None:
        """Add a note and, if it is new, log it, so that it is seen before the model loads."""
        if note not in self._notes:
            log.warning("%s", note)
            self.add(note)
