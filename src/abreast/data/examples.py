"""Few-shot examples: the turns that come before a row's own."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from abreast.data.cells import as_text
from abreast.data.columns import cell_at, is_blank
from abreast.data.conversation import read_conversation
from abreast.data.formats.base import IsColumn
from abreast.data.notes import Notes
from abreast.data.record import Record, RecordReader
from abreast.data.responses import likelihood_label, replies_in, reply_text
from abreast.data.source import Source
from abreast.data.task import Task
from abreast.errors import UsageError
from abreast.model import Message
from abreast.row import LETTERS


class Example(NamedTuple):
    turns: list[Message]
    images: list[bytes]


class Examples:
    """A task's examples, read once. With `examples_by`, each row gets those of its own group."""

    def __init__(self, task: Task, is_column: IsColumn, notes: Notes) -> None:
        self._task, self._notes = task, notes
        self._groups: dict[str, list[Example]] = defaultdict(list)
        if task.shots != 0 and (task.examples or task.examples_split):
            self._read(is_column)
        elif task.shots:
            raise UsageError(f"shots is {task.shots}, but the task has no `examples` to take")

    def all_turns(self) -> list[Message]:
        return [turn for group in self._groups.values() for one in group for turn in one.turns]

    def for_row(self, record: Record) -> list[Example]:
        found = self._groups.get(self._group(record), []) if self._groups else []
        if self._groups and len(found) < (self._task.shots or 1):
            self._notes.add(f"Some rows have only {len(found)} few-shot example(s).")
        return found

    def _group(self, record: Record) -> str:
        name = self._task.examples_by
        if name and record.lacks(name):
            raise UsageError(f"examples are chosen by {name!r}, but {record.describe_columns()}")
        return as_text(cell_at(record.cells, name)) if name else ""

    def _read(self, is_column: IsColumn) -> None:
        task = self._task
        if (source := self._source(is_column)) is None:
            self._notes.warn(
                f"No file of the split {task.examples_split!r} was found beside the data, so the "
                "rows were asked with no examples. Give a file of them with --examples."
            )
            return
        reader = RecordReader(source, source.folder, task)
        for location, cells in source:
            try:
                record = reader.read(cells)
                group = self._groups[self._group(record)]
                if len(group) != task.shots:
                    turns, images = read_conversation(record, task)
                    reply = {"role": "assistant", "content": _example_reply(record, task)}
                    group.append(Example([*turns, reply], images))
            except UsageError as error:
                raise UsageError(f"{location}: {error}") from None
            if len(group) == task.shots and not task.examples_by:
                break
        self._notes.add(*source.notes)

    def _source(self, is_column: IsColumn) -> Source | None:
        task = self._task
        if isinstance(task.examples, str):
            return Source(Task(name="examples", source=task.examples), None, is_column)
        if task.examples:
            objects: list[Any] = task.examples
            return Source(Task(name="examples"), objects, is_column)
        name = task.source
        if name and (path := Path(name).expanduser()).is_file():
            name = _file_of_split(path, task.split or "test", task.examples_split or "")
        if name is None:
            return None
        return Source(replace(task, source=name, split=task.examples_split), None, is_column)


def _example_reply(record: Record, task: Task) -> str:
    """The assistant's turn of a few-shot example. A worked answer is given whole."""
    if task.scoring == "likelihood":
        letter = likelihood_label(record)
        is_text = task.likelihood_of == "text"
        return record.choices.texts[LETTERS.index(letter)] if is_text else letter
    response, answer = record.cell("response"), record.cell("answer")
    if record.used.get("response") == record.used.get("prompt"):  # both may be named `text`
        response = None
    if record.choices.texts or isinstance(answer, list | tuple):
        answer = record.label()
    for reply in (response, record.last_reply, answer):
        if not is_blank(reply):
            return reply_text(replies_in(reply)[0])
    raise UsageError("an example needs a response or an answer")


def _file_of_split(path: Path, split: str, other: str) -> str | None:
    """Another split's file, named alike: dev/law_dev.csv for test/law_test.csv."""
    word = re.compile(rf"(?<![a-z])(?:{re.escape(split)}|{re.escape(split[:3])})(?![a-z])", re.I)

    def renamed(name: str) -> str:
        return word.sub(lambda match: other.title() if match[0].istitle() else other, name)

    path = path.absolute()
    folders = (path.parent, path.parent.parent / renamed(path.parent.name))
    candidates = (folder / renamed(path.name) for folder in folders)
    return next((str(file) for file in candidates if file != path and file.is_file()), None)
