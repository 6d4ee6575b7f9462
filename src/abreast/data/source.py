"""Records from wherever they are kept: a file, a hub data set, or Python objects."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from abreast.data.json_file import read_json
from abreast.data.objects import BATCH, read_objects, rereadable
from abreast.data.table_file import read_table
from abreast.data.task import Task
from abreast.data.text import find_encoding, open_text
from abreast.errors import UsageError

Records = Iterator[tuple[str, Any]]  # each with its place, for messages

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_PARQUET = (".parquet", ".pq")


class Source:
    """Can be read many times. `is_column` tells a header from the lines around it."""

    def __init__(
        self, task: Task, objects: Iterable[Any] | None, is_column: Callable[[str], bool]
    ) -> None:
        self.name = task.source or task.name
        self.folder = Path()  # where relative image paths start
        self.notes: list[str] = []
        self._is_column = is_column
        self._path = path = Path(self.name).expanduser()
        self._objects = None if objects is None else rereadable(objects)
        if objects is not None:
            return
        if path.is_file():
            self._open_file(task.encoding)
        elif path.is_dir():
            self.folder, self._objects = path, _load_dataset(str(path.resolve()), task)
        elif is_hub_name(self.name):
            self._objects = _load_dataset(self.name, task)
        elif path.exists():
            raise UsageError(f"{self.name} cannot be read twice; save it to a file first")
        else:
            raise UsageError(f"{self.name}: no such file or task (`abreast tasks` lists the tasks)")

    def _open_file(self, encoding: str | None) -> None:
        self.folder = self._path.parent
        self._suffix = _suffix(self._path)
        if self._suffix in _PARQUET:
            return
        if self._suffix not in (*_JSON, *_TABLES):
            raise UsageError(
                f"{self.name}: unknown kind of file. Use .jsonl, .json, .parquet, .csv or .tsv"
            )
        try:
            self._encoding = find_encoding(self._path, encoding)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"cannot read {self.name}: {error}") from None
        if self._encoding == "cp1252" and not encoding:
            self.notes.append(f"{self.name} is not UTF-8 and was read as Windows-1252.")

    def __iter__(self) -> Records:
        if self._objects is not None:
            yield from self._numbered(read_objects(self._objects))
        elif self._suffix in _PARQUET:
            yield from self._numbered(_read_parquet(self._path))
        else:
            with open_text(self._path, self._encoding) as file:
                if self._suffix in _JSON:
                    yield from self._unwrapped(read_json(file, self.name))
                else:
                    yield from read_table(file, self.name, _TABLES[self._suffix], self._is_column)

    def _numbered(self, records: Iterable[Any]) -> Records:
        return ((f"{self.name}, row {n}", record) for n, record in enumerate(records, 1))

    def _unwrapped(self, records: Records) -> Records:
        """A file may be one object around its rows, such as {"version": 2, "data": [...]}."""
        start = list(islice(records, 2))
        only = start[0][1] if len(start) == 1 else None
        if isinstance(only, dict) and not any(map(self._is_column, only)):
            lists = [value for value in only.values() if isinstance(value, list)]
            lists = [rows for rows in lists if rows and isinstance(rows[0], dict)] or lists
            if len(lists) == 1:
                return self._numbered(lists[0])
        return chain(start, records)


def is_hub_name(name: str) -> bool:
    """Whether a name that is not on disk means a hub data set, and not a mistyped path."""
    path = Path(name)
    looks_like_file = _suffix(path) in (*_JSON, *_TABLES, *_PARQUET, ".yaml", ".yml")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not looks_like_file


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(BATCH, use_threads=False):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from None


def _load_dataset(name: str, task: Task) -> Any:
    try:
        import datasets

        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, task.subset, split=task.split)
    except Exception as error:  # the library has no common base for what can go wrong
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{name} is not a file, and loading it as a data set failed: {cause}\n"
            "To run a task on a local copy of its data, write TASK=PATH."
        ) from None
    if not isinstance(loaded, Mapping):
        return loaded
    split = task.split or (next(iter(loaded)) if len(loaded) == 1 else "test")
    if split not in loaded:
        raise UsageError(f"{name} has the splits {', '.join(loaded)}; choose one with --split")
    return loaded[split]
