"""The data, grading, prompt and sampling flags. Each overrides the task's value."""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from abreast.cli.groups import flag_name, panel
from abreast.dates import TODAY
from abreast.errors import UsageError

_data, _grading, _prompt, _sampling = map(panel, ("Data", "Grading", "Prompt", "Sampling"))
_episodes = panel("Episodes")


@dataclass
class SourceFlags:
    """How the data is read."""

    column: Annotated[
        list[str] | None,
        _data(
            "The column of a role: prompt, answer, id, images, choices, system, tools, turns, "
            "date, response, tool_calls or edited. Repeatable.",
            metavar="ROLE=NAME",
        ),
    ] = None
    subset: Annotated[str | None, _data("A hub data set's configuration.")] = None
    split: Annotated[str | None, _data("A hub data set's split.", show_default="test")] = None
    sheet: Annotated[str | None, _data("A workbook's sheet.", metavar="NAME")] = None
    since: Annotated[str | None, _data("Drop rows dated earlier.", metavar="YYYY-MM-DD")] = None
    until: Annotated[str | None, _data("Drop rows dated later.", metavar="YYYY-MM-DD")] = None
    encoding: Annotated[str | None, _data("A file's encoding.", show_default="detected")] = None

    def settings(self) -> dict[str, Any]:
        columns = {}
        for text in self.column or ():
            role, equals, columns[role] = text.partition("=")
            if not equals:
                raise UsageError(f"--column takes ROLE=NAME, such as prompt=question, not {text!r}")
        names = ("subset", "split", "sheet", "since", "until", "encoding")
        return {"columns": columns} | {name: getattr(self, name) for name in names}


@dataclass
class DataFlags(SourceFlags):
    out: Annotated[
        Path | None, _data("The run's folder.", show_default="under runs/", metavar="DIR")
    ] = None
    limit: Annotated[int | None, _data("Use only the first N rows.", metavar="N")] = None


@dataclass
class GradingFlags:
    grader: Annotated[
        str | None,
        _grading(
            "math, math-strict, choice, exact, auto, code, ifeval, tool-calls, environment, judge, "
            "edit, reward-model, package.module:function or file.py:function.",
            show_default="the task's, or inferred from the labels",
        ),
    ] = None
    by: Annotated[
        list[str] | None,
        _grading("Break the score down by a column. Repeatable.", metavar="COLUMN"),
    ] = None
    unsafe_code: Annotated[
        bool, _grading("With `code`: run it even where it cannot be sandboxed.", "--unsafe-code")
    ] = False
    pass_at: Annotated[
        list[int] | None, _grading("Also give pass@K. Repeatable.", metavar="K", min=1)
    ] = None

    def settings(self) -> dict[str, Any]:
        return {"by": self.by or None, "pass_at": self.pass_at or None}


@dataclass
class EpisodeFlags:
    tools: Annotated[
        list[str] | None,
        _episodes(
            "file.py or a module, for its public functions; or python, for a sandboxed "
            "interpreter. Repeatable.",
            metavar="FILE|python",
        ),
    ] = None
    environment: Annotated[
        str | None,
        _episodes("Each sample gets an object, whose methods are tools.", metavar="FILE:CLASS"),
    ] = None
    max_turns: Annotated[
        int | None, _episodes("Most replies in an episode.", show_default="10", metavar="N")
    ] = None
    tool_choice: Annotated[
        str | None,
        _episodes("none, or force a call: required, or a tool's name.", show_default="auto"),
    ] = None
    tool_timeout: Annotated[
        float | None, _episodes("For one call.", show_default="60", metavar="SECONDS")
    ] = None
    max_episodes: Annotated[
        int | None,
        _episodes(
            "Most episodes at once.", show_default="enough to fill the replicas", metavar="N"
        ),
    ] = None

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"tools": self.tools or None}


@dataclass
class RequestFlags:
    scoring: Annotated[
        str | None,
        _prompt("`generate` a reply, or pick a choice by `likelihood`.", show_default="generate"),
    ] = None
    likelihood_of: Annotated[
        str | None, _prompt("Score the choices' `text`, or their `letters`.", show_default="text")
    ] = None
    system: Annotated[str | None, _prompt("A system prompt.")] = None
    prompt_template: Annotated[
        str | None, _prompt("Text around {prompt}, or around any {COLUMN}.")
    ] = None
    examples: Annotated[str | None, _prompt("A file of few-shot rows.", metavar="FILE")] = None
    shots: Annotated[
        int | None, _prompt("Few-shot examples for a row.", show_default="the task's", metavar="N")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, _prompt('Such as {"enable_thinking": false}.', metavar="JSON")
    ] = None
    date: Annotated[
        datetime | None,
        _prompt(
            "For a chat template that prints the date.",
            formats=["%Y-%m-%d"],
            show_default="today",
            metavar="YYYY-MM-DD",
        ),
    ] = None
    no_chat_template: Annotated[
        bool, _prompt("Send plain text, for a base model.", "--no-chat-template")
    ] = False
    apply_chat_template: Annotated[
        bool, _prompt("Send a chat, even when scoring by likelihood.", "--apply-chat-template")
    ] = False
    processor_kwargs: Annotated[
        str | None,
        _prompt('Image options, such as {"do_image_splitting": false}.', metavar="JSON"),
    ] = None

    samples: Annotated[int | None, _sampling("Replies to each row.", show_default="1")] = None
    temperature: Annotated[float | None, _sampling("0 is greedy.", show_default="0")] = None
    top_p: Annotated[float | None, _sampling("Probability to keep.", show_default="1")] = None
    top_k: Annotated[int | None, _sampling("Keep this many tokens.", show_default="all")] = None
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this share of the best.", show_default="0")
    ] = None
    repetition_penalty: Annotated[
        float | None, _sampling("Divides seen tokens' logits.", show_default="1")
    ] = None
    presence_penalty: Annotated[
        float | None, _sampling("Penalty on any generated token.", show_default="0")
    ] = None
    frequency_penalty: Annotated[
        float | None, _sampling("Penalty for each use of a token.", show_default="0")
    ] = None
    seed: Annotated[
        int | None, _sampling("Each sample's seed derives from it.", show_default="0")
    ] = None
    max_tokens: Annotated[
        int | None, _sampling("Longest reply.", show_default="4096, or the room left")
    ] = None
    min_tokens: Annotated[int | None, _sampling("Shortest reply.", show_default="0")] = None
    stop: Annotated[list[str] | None, _sampling("Text that ends a reply. Repeatable.")] = None
    stop_token_id: Annotated[
        list[int] | None, _sampling("A token that ends a reply. Repeatable.")
    ] = None
    ignore_eos: Annotated[bool, _sampling("Continue past the end token.", "--ignore-eos")] = False
    keep_special_tokens: Annotated[
        bool, _sampling("Leave special tokens in the text.", "--keep-special-tokens")
    ] = False
    json_schema: Annotated[
        str | None, _sampling("Constrain replies to this schema.", metavar="JSON")
    ] = None
    regex: Annotated[str | None, _sampling("Constrain replies to this pattern.")] = None

    def settings(self) -> dict[str, Any]:
        """The flags as task keys and Sampling fields. None means that a flag was not given."""
        given = asdict(self)
        for name in ("chat_template_kwargs", "processor_kwargs", "json_schema"):
            given[name] = json_object(name, given[name])
        if date := given.pop("date"):
            today = {TODAY: date.date().isoformat()}
            given["chat_template_kwargs"] = (given["chat_template_kwargs"] or {}) | today
        as_chat, as_text = given.pop("apply_chat_template"), given.pop("no_chat_template")
        if as_chat and as_text:
            raise UsageError("give only one of --apply-chat-template and --no-chat-template")
        given["chat_template"] = as_chat if as_chat or as_text else None
        given["skip_special_tokens"] = False if given.pop("keep_special_tokens") else None
        given["stop_token_ids"] = given.pop("stop_token_id") or None
        given["stop"] = self.stop or None
        given["ignore_eos"] = self.ignore_eos or None
        return given


def json_object(field: str, text: str | None) -> dict[str, Any] | None:
    """The value of a flag that takes a JSON object, or None if it was not given."""
    if not text:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UsageError(
            f"""{flag_name(field)} takes a JSON object such as '{{"name": false}}', not {text!r}"""
        )
    return value
