"""Whether a folder's replies belong to the run that a command asks for, or else what changed."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from abreast.model import ModelInfo, Request, Sampling
from abreast.plurals import counted
from abreast.runs.folder.rows import to_stored_row
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import REPLY_RULES
from abreast.runs.plan import Plan

_TEMPLATE_TOKENS, _IMAGE_TOKENS = 2048, 20_000  # more than any template or processor adds
_ROW_PARTS = {
    "images": "image_files",
    "responses": "responses",
    "prompt": "request",
    "edited images": "edited_files",
    "turns": "later_turns",
}


@dataclass
class RunSpec:
    """The run that a command asks for."""

    plan: Plan
    basis: dict[str, Any]
    model: str | None
    urls: list[str]
    info: ModelInfo | None  # None while the model has not started

    def changes(self, run: Run) -> str:
        """What differs from the run in a folder, in words. Empty if that run can be resumed."""
        return (
            _changed_settings(run.record.basis, self.basis)
            or _changed_rows(run, self.plan.as_read_by(run.record))
            or (model_changes(run, self.info, self.plan) if self.info else "")
        )

    def has_other_servers(self, run: Run) -> bool:
        """Whether the folder's replies came from none of this run's URLs.

        Two servers often give one name to different weights, so the name is not enough to resume.
        """
        earlier = {url for start in run.record.starts for url in start.fleet.get("url", ())}
        return bool(self.urls) and earlier.isdisjoint(self.urls)


def model_changes(run: Run, info: ModelInfo, plan: Plan) -> str:
    """The changes that show only once the model has started."""
    earlier = [start.info for start in run.record.starts]
    if not earlier:
        return ""
    return (
        _changed_weights(earlier, info)
        or _changed_context(earlier, info, plan)
        or _changed_corrections(run, info)
    )


def _changed_weights(earlier: list[ModelInfo], info: ModelInfo) -> str:
    for old in (one.fingerprint for one in earlier if one.fingerprint and info.fingerprint):
        if old != info.fingerprint:
            return f"the model's weights, tokenizer or template were {old}, now {info.fingerprint}"
    return ""


def _changed_context(earlier: list[ModelInfo], info: ModelInfo, plan: Plan) -> str:
    """A changed context, if any row could reach it. It follows free memory, so it often changes."""
    contexts = [one.context for one in (*earlier, info) if one.context]
    if not info.context or len(set(contexts)) == 1:
        return ""
    fitting = (
        not row.later_turns and _most_tokens(row.request) <= min(contexts) for row in plan.rows
    )
    if plan.toolkit.is_empty and all(fitting):  # an episode can reach any length
        return ""
    old = next(context for context in contexts if context != info.context)
    return (
        f"the model's context was {old} tokens, now {info.context}, which may cut replies at "
        "other places (it follows the size of the cache: see --engine-arg cache_tokens)"
    )


def _most_tokens(request: Request) -> int:
    """An upper bound on a request's prompt and reply. No token is shorter than a byte."""
    text = msgspec.json.encode([request.messages, request.prompt, request.chat_template_kwargs])
    text += msgspec.json.encode(request.tools)
    added = _TEMPLATE_TOKENS + _IMAGE_TOKENS * len(request.images)
    return len(text) + added + request.sampling.max_tokens


def _changed_corrections(run: Run, info: ModelInfo) -> str:
    old, new = dict(run.record.starts[-1].info.corrections), dict(info.corrections)
    if old.get("developer_role") != new.get("developer_role") and not _has_developer_turn(run):
        old["developer_role"] = new["developer_role"] = ""
    changed = [
        f"{name} ({new.get(name, 'no longer corrected')})"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if info.date and not run.record.date:
        changed.append("the date that its chat template prints (now one for the whole run)")
    if not changed:
        return ""
    return f"abreast now prompts or stops this model differently: {', '.join(changed)}"


def _has_developer_turn(run: Run) -> bool:
    turns = (turn for row in run.every_stored_row() for turn in row.request.messages or ())
    return any(turn.get("role") == "developer" for turn in turns)


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The settings that differ, in words. One that an older folder lacks counts as its default."""
    defaults = msgspec.json.decode(msgspec.json.encode(Sampling()))
    old, new = defaults | old, defaults | new
    return "; ".join(
        f"{name} was {old.get(name)!r:.80}, now {new.get(name)!r:.80}"
        for name in new | old
        if old.get(name) != new.get(name)
    )


def _changed_rows(run: Run, plan: Plan) -> str:
    cause = "the data changed"
    if run.record.reply_rules < REPLY_RULES:
        cause += ", or this version of abreast reads it differently"
    for position, old in enumerate(run.every_stored_row()):
        if position == len(plan.keys):
            rows = counted(position, "row")
            return "" if position == plan.rows.limit else f"the data now ends after {rows}"
        if plan.row_key(old) == plan.keys[position]:
            continue
        new = to_stored_row(next(islice(plan.rows, position, None)))
        if str(new.id) != str(old.id):
            return f"{cause}: row {old.id!r} gave its place to row {new.id!r}"
        parts = [part for part, key in _ROW_PARTS.items() if getattr(new, key) != getattr(old, key)]
        parts = parts or ["columns" if plan.toolkit.environment else "prompt"]
        return f"{cause}: the {' and '.join(parts)} of row {old.id!r}"
    return ""
