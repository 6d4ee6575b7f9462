"""MMLU's original files: one CSV file with no header for each subject, such as law_test.csv."""

import re
from pathlib import Path

from abreast.data.formats.base import ReaderContext, Records
from abreast.data.formats.csv import parse_rows
from abreast.data.formats.text import TextFile
from abreast.errors import UsageError

_NAME = re.compile(r"(\w+)_(?:test|dev|val)\.csv")


def find_mmlu_files(
    path: Path, split: str, encoding: str | None, context: ReaderContext
) -> list[Path]:
    """`path` if it is such a file, or a split's files if it is the folder that holds the splits."""
    files = sorted((path / split).glob(f"*_{split}.csv")) if path.is_dir() else [path]
    if not files or not all(_NAME.fullmatch(file.name) and file.is_file() for file in files):
        return []
    try:
        next(read_mmlu_files(files[:1], encoding, context))
    except (UsageError, StopIteration):
        return []
    return files


def read_mmlu_files(files: list[Path], encoding: str | None, context: ReaderContext) -> Records:
    """The records, with the columns that the hub's copy has."""
    for path in files:
        subject = path.stem.rpartition("_")[0]
        text = TextFile(path, encoding)
        context.notes.add(*text.warnings)
        with text.open() as file:
            for line, cells, _ in parse_rows(file, str(path), ","):
                location = f"{path}, line {line}"
                if len(cells) != 6 or cells[5] not in ("A", "B", "C", "D"):
                    raise UsageError(f"{location}: MMLU has a question, four choices and a letter")
                question, *choices, answer = cells
                record = {"question": question, "subject": subject, "choices": choices}
                yield location, record | {"answer": answer}
