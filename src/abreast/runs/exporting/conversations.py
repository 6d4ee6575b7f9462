"""Chooses a run's replies, and makes a conversation of each."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from abreast.data.messages import MARKER
from abreast.errors import UsageError
from abreast.model import Chunk, Message
from abreast.row import LETTERS, turn_text
from abreast.runs.folder.rows import normalized_request, with_tools
from abreast.runs.folder.run import Run, results_by_row
from abreast.runs.folder.schema import Result, StoredRow
from abreast.runs.results.outcomes import is_cut


@dataclass
class Selection:
    """Which of a row's replies are exported. A failed sample never is."""

    min_score: float | None = None
    best: int | None = None
    drop_cut: bool = False

    def __post_init__(self) -> None:
        if not (self.best is None or (isinstance(self.best, Integral) and self.best > 0)):
            raise UsageError(f"best must be a whole number from 1, not {self.best!r:.40}")
        floor = self.min_score
        if not (floor is None or (isinstance(floor, Real) and not math.isnan(floor))):
            raise UsageError(f"the lowest score must be a number, not {floor!r:.40}")

    @property
    def needs_scores(self) -> bool:
        return self.min_score is not None or self.best is not None

    def of(self, results: list[Result]) -> list[Result]:
        kept = [result for result in results if result.finish_reason != "error"]
        if self.drop_cut:
            kept = [result for result in kept if _ending(result) == "stop"]
        if not self.needs_scores:
            return kept
        floor = -math.inf if self.min_score is None else self.min_score
        kept = [result for result in kept if result.score is not None and result.score >= floor]
        if self.best is not None:  # of equal scores, finished replies come first
            kept.sort(key=lambda result: (-(result.score or 0), _ending(result) != "stop"))
        return kept[: self.best]


def _ending(result: Result) -> str:
    """An episode counts as cut if any of its turns was, or if it ran out of turns."""
    return "length" if result.out_of_turns or is_cut(result) else result.finish_reason


class Conversations:
    """The lines of an export. All have the same columns and types, as `datasets` requires."""

    def __init__(self, run: Run, selection: Selection) -> None:
        self._run, self._selection = run, selection
        self.endings: Counter[str] = Counter()
        self.has_images = False
        self.has_tools = bool(run.record.tools)
        self.has_episodes = bool(run.summary.turns or run.summary.tool_calls)
        self.template_kwargs: dict[str, Any] = {}  # one value of each that any row has
        for row in run.stored_rows():
            self.has_images |= bool(row.image_files)
            self.has_tools |= bool(row.request.tools) or "tools" in row.request.chat_template_kwargs
            self.template_kwargs |= row.request.chat_template_kwargs
        self.template_kwargs.pop("tools", None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row, results in results_by_row(self._run):
            if not (selected := self._selection.of(results)):
                continue
            extras = self._extra_columns(row)
            for result in selected:
                self.endings[_ending(result)] += 1
                reply = Chunk(text=self._reply_text(row, result), tool_calls=result.tool_calls)
                turns = result.transcript or [*_prompt(row), reply.message()]
                line = {"messages": list(map(self._uniform, turns))}
                about = {"id": str(row.id), "sample": result.sample}
                about |= {"score": result.score, "finish_reason": _ending(result)}
                yield line | extras | about

    def _reply_text(self, row: StoredRow, result: Result) -> str:
        """A pick among options that the prompt does not list is the option's text, not a letter."""
        task = self._run.record.task
        if result.option_logprobs and task.get("likelihood_of") != "letters":
            return row.choices[LETTERS.index(result.text)]
        return result.text

    def _uniform(self, turn: Message) -> Message:
        """Content is a list of parts in every turn if the run has images, and else it is text."""
        content = turn.get("content") or ""
        if not self.has_images:
            return turn | {"content": turn_text(turn)}
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return turn | {"content": parts}

    def _extra_columns(self, row: StoredRow) -> dict[str, Any]:
        """What else the model was given, in the columns that TRL reads."""
        columns: dict[str, Any] = {}
        kwargs = dict(row.request.chat_template_kwargs)
        if self.has_images:
            columns["images"] = normalized_request(self._run.with_images(row)).images
        if self.has_tools:
            offered = with_tools(row.request, self._run.record.tools, "auto").tools
            columns["tools"] = json.dumps(kwargs.pop("tools", offered))
        if self.template_kwargs:
            columns["chat_template_kwargs"] = kwargs
        return columns


def _prompt(row: StoredRow) -> list[Message]:
    if row.edited_files:
        raise UsageError("this run's responses are images, which a conversation cannot hold")
    if not (row.prompt or row.image_files):
        raise UsageError(f"row {row.id!r} has no prompt, so its replies make no conversation")
    if row.request.messages is not None:
        return row.request.messages
    first, *rest = row.prompt.split(MARKER) if row.image_files else [row.prompt]
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]
