"""A task's records turned into Rows, each with the request that it sends."""

import copy
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from abreast.data.cells import as_text
from abreast.data.columns import fold_name
from abreast.data.conversation import read_conversation
from abreast.data.examples import Examples
from abreast.data.layouts.edit_pairs import Edits
from abreast.data.layouts.roles import USUAL_NAMES
from abreast.data.messages import template_fields
from abreast.data.notes import Notes
from abreast.data.record import Record, RecordReader
from abreast.data.request import RequestBuilder
from abreast.data.responses import likelihood_label, read_responses
from abreast.data.source import Source
from abreast.data.task import Task
from abreast.data.unsent import unsent_columns
from abreast.errors import UsageError
from abreast.row import Row


class Rows:
    """A task's rows, streamed from its source each time that they are iterated.

    Iterating raises UsageError at the first record that cannot be read without a guess.
    With `with_responses`, each row brings the responses that the data holds, and needs no prompt.
    """

    def __init__(
        self,
        task: Task,
        objects: Iterable[Any] | None = None,
        *,
        limit: int | None = None,
        with_responses: bool = False,
    ) -> None:
        if limit is not None and limit < 1:
            raise UsageError(f"limit must be at least 1, not {limit}")
        fields = template_fields(task.template)
        if not fields:
            raise UsageError("the prompt template has no {prompt} or {COLUMN} to fill in")
        self.task, self.limit, self._with_responses = task, limit, with_responses
        self.with_episodes = True
        self._names = USUAL_NAMES | {fold_name(name) for name in (*fields, *task.columns.values())}
        self._source = Source(task, objects, self._is_column)
        self._records: Source | Edits = self._source
        if task.pairwise:
            self._records = Edits(self._source, limit)
            self.limit = limit and len(self._records)
        self.columns: dict[str, list[str]] = {}  # the columns that each role was read from
        self._notes = Notes(task.warnings)
        self._reader = RecordReader(self._records, self._source.folder, task, with_responses)
        # Responses were made without our examples, so another split is not loaded for them.
        asked = replace(task, examples_split=None, shots=None) if with_responses else task
        examples = Examples(asked, self._is_column, self._notes)
        self.examples = examples.all_turns()
        self._requests = RequestBuilder(task, examples, self._notes)

    @property
    def notes(self) -> list[str]:
        """What the summary should say about the rows that have been read."""
        return list(Notes([*self._notes, *self._source.notes]))

    def without_episodes(self) -> "Rows":
        """These rows as they were read before there were episodes, to resume a run of that time."""
        rows = copy.copy(self)
        rows.with_episodes = False
        return rows

    def __iter__(self) -> Iterator[Row]:
        rows = _grouped(self._read()) if self._with_responses else self._read()
        return islice(rows, self.limit)

    def _is_column(self, name: str) -> bool:
        return bool(name) and fold_name(name) in self._names

    def _read(self) -> Iterator[Row]:
        seen: set[str] = set()
        missing = {*filter(None, self.task.columns.values()), *self.task.by}
        row, count = None, 0
        for position, (location, cells) in enumerate(self._records):
            try:
                record = self._reader.read(cells)
                if not self._is_in_window(record):
                    continue
                row_id = record.row_id(position)
                location += f" (id {row_id!r:.40})" if "id" in record.used else ""
                previous, row = row, self._row(record, row_id)
                if "id" in record.used and not seen:
                    seen.update(map(str, range(position)))  # the ids of the rows that had none
                if (seen or "id" in record.used) and not self._is_another_sample(previous, row):
                    _check_new(str(row_id), seen)
                missing = missing and {name for name in missing if record.lacks(name)}
                self.columns |= record.used
            except UsageError as error:
                raise UsageError(f"{location}: {error}") from None
            if (count := count + 1) == self.limit:
                self._check_found(missing, record)
            yield row
        if row is None:
            window = " between those dates" if self.task.since or self.task.until else ""
            raise UsageError(f"{self._source.name} holds no rows{window}")
        self._check_found(missing, record)

    def _is_in_window(self, record: Record) -> bool:
        since, until = self.task.since, self.task.until
        if not (since or until):
            return True
        text = as_text(record.cell("date")).strip()
        if "date" not in record.used:
            self._notes.warn(
                f"{self._source.name} has no column of dates, so --since and --until left all its "
                "rows in. Name one with --column date=NAME."
            )
            return True
        try:
            return (since or date.min) <= date.fromisoformat(text[:10]) <= (until or date.max)
        except ValueError:
            raise UsageError(f"the date {text[:40]!r} is not written as YYYY-MM-DD") from None

    def _is_another_sample(self, previous: Row | None, row: Row) -> bool:
        """Whether a row of responses repeats the one before, and so is another sample of it."""
        same = attrgetter("id", "request", "label")
        return self._with_responses and previous is not None and same(previous) == same(row)

    def _check_found(self, missing: set[str], record: Record) -> None:
        for name in missing:
            raise UsageError(
                f"{self._source.name} has no column {name!r}; {record.describe_columns()}"
            )

    def _row(self, record: Record, row_id: str | int) -> Row:
        needs_prompt = not self._with_responses
        is_chat = self.task.chat_template is not False and self.task.scoring == "generate"
        is_episode = is_chat and self.with_episodes
        turns, images = read_conversation(record, self.task, needs_prompt, is_episode)
        responses = read_responses(record, self.with_episodes) if self._with_responses else ()
        if record.last_reply is not None:
            if "response" not in record.used and self._with_responses:
                record.last_reply = record.last_calls = None  # the response is not the label too
            else:
                self._notes.add("A conversation's closing assistant turn was not sent.")
        request = self._requests.build(record, turns, images, is_episode)
        row = Row(
            id=row_id,
            request=request,
            label=record.label(),
            choices=record.choices.texts,
            columns=record.columns(),
            responses=responses,
            later_turns=record.later_turns,
        )
        # An environment is given every column, so none of them is unsent.
        if not (self._with_responses or self.task.environment):
            self._check_question(record, row)
        return row

    def _check_question(self, record: Record, row: Row) -> None:
        """Check that the row can be scored, and warn of any part of it that is not sent."""
        if self.task.scoring == "likelihood":
            likelihood_label(record)
        for name in unsent_columns(record, row.request):
            self._notes.warn(
                f"The column {name[:40]!r} of {self._source.name} was not sent to the model. If it "
                "is part of the question, use it in --prompt-template or --column."
            )


def _check_new(row_id: str, seen: set[str]) -> None:
    if row_id in seen:
        raise UsageError("an earlier row has this id. To number the rows, give --column id=")
    seen.add(row_id)


def _grouped(rows: Iterator[Row]) -> Iterator[Row]:
    for _, group in groupby(rows, attrgetter("id")):
        lines = list(group)
        yield replace(lines[0], responses=tuple(r for line in lines for r in line.responses))
