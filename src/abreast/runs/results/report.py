"""report.html: one offline page. Samples go in as JSON, and the page shows them only as text."""

import json
from functools import partial
from typing import IO, Any

import msgspec

from abreast.data.cells import as_text
from abreast.data.columns import ABSENT, cell_at
from abreast.data.messages import MARKER
from abreast.fleet.settings import DEFAULT_ENGINE, LAUNCH_ONLY
from abreast.model import Chunk, Message
from abreast.row import conversation_text, turn_text
from abreast.runs.folder.files import atomic_write
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import REPORT, ReplyEntry, StoredRow, Summary
from abreast.runs.results import wording
from abreast.runs.results.display import (
    PAGES,
    clipped,
    shown_calls,
    shown_prompt,
    split_reasoning,
    thumbnails,
)
from abreast.runs.results.outcomes import Outcome

_TEXT_BUDGET = 40_000_000  # characters in the page, beyond which long texts lose their middle
_MAX_SAMPLES = 200_000  # in the page; a browser cannot hold many more
_MAX_CELL_CHARS = 80  # a longer cell is not offered as a filter
_BLOCK_BYTES = 1 << 16


class ReportWriter:
    """Takes a run's rows one at a time. They wait in `spool` until the summary is known."""

    def __init__(self, run: Run, spool: IO[bytes]) -> None:
        self._run, self._spool, record = run, spool, run.record
        self._shown = min(record.data.rows, _MAX_SAMPLES // record.samples)
        self._max_chars = max(400, _TEXT_BUDGET // (self._shown * (record.samples + 1)))
        self._images: dict[str, None] = {}
        self._count = 0

    def add(self, row: StoredRow, outcomes: list[Outcome]) -> None:
        if self._count == self._shown:
            return
        if row.image_files or row.edited_files:
            self._images |= dict.fromkeys([*row.image_files, *filter(None, row.edited_files)])
        block = _row(row, self._run.record.task, self._max_chars)
        block["samples"] = [_sample(outcome, self._max_chars) for outcome in outcomes]
        for sample, outcome in zip(block["samples"], outcomes, strict=True):
            if steps := _steps(row, outcome.reply, self._max_chars):
                sample |= {"steps": steps, "text": "", "reasoning": ""}
        self._spool.write((b",\n" if self._count else b"\n") + _as_script(block))
        self._count += 1

    def write(self, summary: Summary) -> None:
        run = self._run
        self._spool.seek(0)
        blocks = iter(partial(self._spool.readlines, _BLOCK_BYTES), [])
        page = PAGES.get_template("report.html").generate(
            summary=summary,
            wording=wording,
            settings=_settings(run),
            score_range=run.record.grader.score_range if run.record.grader else (0, 1),
            shown=self._shown,
            rows=(b"".join(lines).decode() for lines in blocks),
            images=thumbnails(run, self._images),
        )
        with atomic_write(run.path / REPORT) as file:
            file.writelines(piece.encode() for piece in page)


def _as_script(value: Any) -> bytes:
    """JSON for a script element. "<" is escaped, so that no text can close the element."""
    return msgspec.json.encode(value).replace(b"<", b"\\u003c")


def _row(row: StoredRow, task: dict[str, Any], max_chars: int) -> dict[str, Any]:
    turns = row.request.messages or []
    return {
        "id": str(row.id),
        "prompt": clipped(shown_prompt(row, task), max_chars),
        "conversation": clipped(conversation_text(turns, MARKER), max_chars) if turns[1:] else None,
        "label": " or ".join(row.labels),
        "images": row.image_files,
        "edits": row.edited_files,
        "columns": _short_cells(row, task["by"]),
    }


def _steps(row: StoredRow, reply: ReplyEntry, max_chars: int) -> list[dict[str, Any]]:
    """An episode's messages after the row's own, or a single reply that has calls."""
    asked = row.request.messages or []
    added = reply.transcript[len(asked) :]
    if reply.transcript and reply.transcript[: len(asked)] != asked:  # `reset` extended the last
        added = reply.transcript[max(0, len(asked) - 1) :]
    if reply.tool_calls and not added:
        added = [Chunk(text=reply.text, tool_calls=reply.tool_calls).message()]
    return [_step(message, max(400, max_chars // len(added))) for message in added]


def _step(message: Message, max_chars: int) -> dict[str, Any]:
    role, text, reasoning = str(message.get("role")), turn_text(message, MARKER), ""
    if role == "assistant":
        reasoning, text = split_reasoning(text)
    return {
        "role": role,
        "name": clipped(str(message.get("name", "")), 200),
        "reasoning": clipped(str(message.get("reasoning_content", reasoning)), max_chars),
        "text": clipped(text, max_chars),
        "calls": [clipped(call, max_chars) for call in shown_calls(message)],
    }


def _short_cells(row: StoredRow, by: list[str]) -> dict[str, str]:
    """The cells that samples can be filtered by: short single values, and the `by` columns."""
    cells = {
        name: text
        for name, cell in row.columns.items()
        if isinstance(cell, str | int | float) and len(text := as_text(cell)) <= _MAX_CELL_CHARS
    }
    for name in by:
        if (cell := cell_at(row.columns, name)) is not ABSENT:
            cells[name] = as_text(cell)
    return cells


def _sample(outcome: Outcome, max_chars: int) -> dict[str, Any]:
    reply, score = outcome.reply, outcome.score
    reasoning, text = split_reasoning(reply.text, reply.began_in_reasoning)
    details = score.details | score.metrics
    kinds = {
        "failed": outcome.failed,
        "cut": outcome.cut,
        "out-of-turns": reply.out_of_turns,
        "unparsed": outcome.unparsed,
        "unscored": outcome.unscored,
    }
    return {
        "kinds": [kind for kind, applies in kinds.items() if applies],
        "reasoning": clipped(reasoning, max_chars),
        "text": clipped(text, max_chars),
        "details": [
            (name, clipped(_displayed(value), max_chars)) for name, value in details.items()
        ],
        "answer": clipped(score.answer or "", 200),
        "score": score.value,
        "why": clipped(outcome.reason, max_chars),
        "tokens": reply.completion_tokens,
        "characters": len(reply.text),
        "replica": reply.replica or 0,
        "span": (reply.started, reply.ended) if reply.ended else None,
    }


def _displayed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fleet_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    """An attached fleet's launch defaults are left out, since its servers have their own."""
    unused = LAUNCH_ONLY | {"engine": DEFAULT_ENGINE} if recorded.get("url") else {}
    return {name: value for name, value in recorded.items() if value != unused.get(name)}


def _settings(run: Run) -> dict[str, dict[str, str]]:
    """The settings of run.json in titled groups, without empty values."""
    record = msgspec.to_builtins(run.record)
    start = record["starts"][-1] if record["starts"] else {"info": {}, "fleet": {}}
    engine_versions = start["info"].pop("versions", {})
    fingerprints = {name: record["basis"].get(name) for name in ("weights", "lora")}
    judge = record["grader"] or {}
    groups = {
        "Model": start["info"] | fingerprints | {"notes": None},
        "Fleet": _fleet_settings(start["fleet"]),
        "Task": record["task"] | record["data"] | {"sampling": None},
        "Tools": {f"tool {n}": one.get("function") for n, one in enumerate(record["tools"], 1)},
        "Sampling": record["sampling"] if record["starts"] else {},
        "Judge": {"model": judge["model"], **judge["settings"]} if judge.get("settings") else {},
        "Versions": record["versions"] | engine_versions,
    }
    return {
        title: {
            name: _displayed(value)
            for name, value in values.items()
            if value not in (None, "", [], (), {})
        }
        for title, values in groups.items()
        if values
    }
