"""Where a task's records come from: a file, a hub data set, or Python objects."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abreast.data.formats import BINARY_READERS, TEXT_READERS
from abreast.data.formats.base import IsColumn, ReaderContext, Records, numbered
from abreast.data.formats.bfcl import HUB_NAME, download_bfcl, find_bfcl_files, read_bfcl_files
from abreast.data.formats.mmlu_csv import find_mmlu_files, read_mmlu_files
from abreast.data.formats.objects import load_dataset, read_objects, rereadable
from abreast.data.formats.text import TextFile
from abreast.data.task import Task
from abreast.errors import UsageError


class Source:
    """An iterable of records that can be read many times."""

    def __init__(self, task: Task, objects: Iterable[Any] | None, is_column: IsColumn) -> None:
        self.name = task.source or task.name
        self.folder = Path()  # where relative image paths start
        self._context = ReaderContext(self.name, is_column, task.sheet)
        self.notes = self._context.notes  # some come only when the records are read
        self._encoding = task.encoding
        self._mmlu_files: list[Path] = []
        self._bfcl_files: list[Path] = []
        self._path = path = Path(self.name).expanduser()
        self._objects = None if objects is None else rereadable(objects)
        if objects is not None:
            return
        self._mmlu_files = find_mmlu_files(path, task.split or "test", task.encoding, self._context)
        is_on_hub = self.name == HUB_NAME and not path.exists()
        place = download_bfcl() if is_on_hub else path
        self._bfcl_files = find_bfcl_files(place, any_name=task.name == "bfcl")
        if self._mmlu_files or self._bfcl_files:
            return
        if path.is_file():
            self._check_file()
        elif path.is_dir():
            self.folder = path
            self._objects = load_dataset(str(path.resolve()), task.subset, task.split)
        elif _is_hub_name(self.name):
            self._objects = load_dataset(self.name, task.subset, task.split)
        elif path.exists():
            raise UsageError(f"{self.name} cannot be read twice; save it to a file first")
        else:
            raise UsageError(f"{self.name}: no such file or task (`abreast tasks` lists the tasks)")

    def _check_file(self) -> None:
        self.folder = self._path.parent
        if _suffix(self._path) in TEXT_READERS:
            self._text = TextFile(self._path, self._encoding)
            self.notes.add(*self._text.warnings)
        elif _suffix(self._path) not in BINARY_READERS:
            raise UsageError(
                f"{self.name}: unknown kind of file. Use .jsonl, .json, .parquet, .csv or .xlsx"
            )

    def __iter__(self) -> Records:
        try:
            yield from self._read()
        except MemoryError:
            raise UsageError(f"{self.name}: a record is too large for the free memory") from None

    def _read(self) -> Records:
        if self._objects is not None:
            yield from numbered(read_objects(self._objects), self.name)
        elif self._mmlu_files:
            yield from read_mmlu_files(self._mmlu_files, self._encoding, self._context)
        elif self._bfcl_files:
            yield from read_bfcl_files(self._bfcl_files, self._context)
        elif (suffix := _suffix(self._path)) in BINARY_READERS:
            yield from BINARY_READERS[suffix](self._path, self._context)
        else:
            with self._text.open() as file:
                yield from TEXT_READERS[suffix](file, self._context)


def _is_hub_name(name: str) -> bool:
    """Whether a name that is not on disk means a hub data set, and not a mistyped path."""
    looks_like_file = _suffix(Path(name)) in (*TEXT_READERS, *BINARY_READERS, ".yaml", ".yml")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_like_file


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
