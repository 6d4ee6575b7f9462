"""The append-only file of finished work. Holding it open is what locks a run folder."""

import fcntl
import os
import shutil
from array import array
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from abreast.errors import UsageError
from abreast.runs.folder.files import atomic_write, refuse_link, write_error, writing
from abreast.runs.folder.schema import JOURNAL, RECORD, ReplyEntry, ScoreEntry, StepEntry

_Entry = ReplyEntry | ScoreEntry | StepEntry
_decode = msgspec.json.Decoder(_Entry).decode
_GROWTH = 1024  # samples by which the index grows at a time
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Spans:
    """Where each sample's line is in the file. It grows with the samples that have one."""

    def __init__(self) -> None:
        self._starts, self._sizes = array("q"), array("I")

    def set(self, slot: int, start: int, size: int) -> None:
        if slot >= len(self._sizes):
            zeros = [0] * (slot + _GROWTH - len(self._sizes))
            self._starts.fromlist(zeros)
            self._sizes.fromlist(zeros)
        self._starts[slot], self._sizes[slot] = start, size

    def forget(self, slot: int) -> None:
        if slot < len(self._sizes):
            self._sizes[slot] = 0

    def read(self, file: FileIO, slot: int) -> Any:
        """The sample's entry, or None."""
        size = self._sizes[slot] if slot < len(self._sizes) else 0
        return _decode(os.pread(file.fileno(), size, self._starts[slot])) if size else None


class Journal:
    """A run's replies and scores, by row and sample. Call `load` before reading or appending.

    Memory holds only each entry's offset in the file.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        self._file = _open_locked(self._path)
        if os.fstat(self._file.fileno()).st_nlink > 1:  # a hard link, as some backups make
            with self._file, atomic_write(self._path) as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
            self._file = _open_locked(self._path)

    def has_replies(self) -> bool:
        """Whether it holds anything that a model wrote, even one turn of an episode."""
        return any(
            entry.turn if isinstance(entry, StepEntry) else entry.error is None
            for _, _, entry in self._entries()
            if not isinstance(entry, ScoreEntry)
        )

    def clear(self) -> None:
        self._file.truncate(0)

    def load(self, rows: int, samples: int) -> None:
        """Index the samples that this command covers, and drop a torn last line."""
        self._rows, self._samples = rows, samples
        self._replies, self._scores = _Spans(), _Spans()
        self._replied = bytearray()  # 1 for each sample whose reply is not a failure
        self._steps: dict[int, list[tuple[int, int]]] = {}  # the spans of unfinished episodes
        self._end = 0
        for start, size, entry in self._entries():
            self._index(entry, start, size)
        if self._end < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(self._end)

    @property
    def reply_count(self) -> int:
        """How many samples have a reply. A failed sample has none."""
        return self._replied.count(1)

    @property
    def is_complete(self) -> bool:
        return self.reply_count == self._rows * self._samples

    def append(self, entry: _Entry) -> None:
        line = rest = msgspec.json.encode(entry) + b"\n"
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            with writing(self._path):
                self._file.truncate(self._end)  # otherwise the next line would join the torn one
            raise write_error(self._path, error) from None
        self._index(entry, self._end, len(line))

    def reply(self, row: int, sample: int) -> ReplyEntry | None:
        entry: ReplyEntry | None = self._replies.read(self._file, row * self._samples + sample)
        return entry

    def score(self, row: int, sample: int) -> ScoreEntry | None:
        entry: ScoreEntry | None = self._scores.read(self._file, row * self._samples + sample)
        return entry

    def steps(self, row: int, sample: int) -> list[StepEntry]:
        """The steps of an episode that has not ended, or has failed."""
        spans = self._steps.get(row * self._samples + sample, ())
        lines = (os.pread(self._file.fileno(), size, start) for start, size in spans)
        return [msgspec.json.decode(line, type=StepEntry) for line in lines]

    def sync(self) -> None:
        """Flush to the device. Until then, a line survives a kill but not a power cut."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Release the lock. If the run never began, remove the journal and its new folders."""
        with self._file, suppress(OSError):
            if not self._path.with_name(RECORD).exists() and not self._path.stat().st_size:
                self._path.unlink()
                for folder in self._new_folders:
                    folder.rmdir()

    def _entries(self) -> Iterator[tuple[int, int, _Entry]]:
        start = 0
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for line in file:
                with suppress(*_UNREADABLE):  # that line's work is done again
                    if line.endswith(b"\n"):
                        yield start, len(line), _decode(line)
                start += len(line)

    def _index(self, entry: _Entry, start: int, size: int) -> None:
        self._end = start + size
        if not (0 <= entry.row < self._rows and 0 <= entry.sample < self._samples):
            return
        slot = entry.row * self._samples + entry.sample
        if isinstance(entry, StepEntry):
            spans = self._steps.setdefault(slot, [])
            if 0 <= entry.step <= len(spans):  # not after a lost line
                spans[entry.step :] = [(start, size)]
        elif isinstance(entry, ScoreEntry):
            self._scores.set(slot, start, size)
        else:
            self._replies.set(slot, start, size)
            self._scores.forget(slot)
            if slot >= len(self._replied):
                self._replied += bytes(slot + _GROWTH - len(self._replied))
            self._replied[slot] = entry.error is None
            if entry.error is None:
                self._steps.pop(slot, None)


def _open_locked(path: Path) -> FileIO:
    folder = path.parent
    try:
        refuse_link(path)
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file")
        folder.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "a+")
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        # The kernel drops this lock when the process dies, however it dies.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise UsageError(
                f"another run is writing to {folder}; wait for it, or name another with --out"
            ) from None
        raise UsageError(f"cannot lock {folder} ({error.strerror}); use another disk") from None
    return file
