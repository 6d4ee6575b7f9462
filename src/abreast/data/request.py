"""A row's Request: the system prompt, the examples and the row's turns, with its settings."""

import re
from collections.abc import Mapping
from typing import Any

from abreast.data.cells import as_list, as_text
from abreast.data.columns import cell_at, is_blank
from abreast.data.conversation import fill_from_columns
from abreast.data.examples import Examples
from abreast.data.layouts.openai_batch import read_body
from abreast.data.messages import MARKER
from abreast.data.notes import Notes
from abreast.data.record import Record
from abreast.data.task import SAMPLING_NAMES, Task, make_sampling
from abreast.errors import RequestError, UsageError
from abreast.model import Message, Request
from abreast.row import turn_text

_OPENS_OBJECT = re.compile(r"[\s\[]*\{")


class RequestBuilder:
    """Builds the requests of one task. What the user should know goes into `notes`."""

    def __init__(self, task: Task, examples: Examples, notes: Notes) -> None:
        self._task, self._examples, self._notes = task, examples, notes
        self._sampling = make_sampling(task.sampling)

    def build(
        self, record: Record, turns: list[Message], images: list[bytes], parses_calls: bool
    ) -> Request:
        """Without `parses_calls`, the row's tools go to the chat template, and calls stay text."""
        task, sampling = self._task, self._sampling
        is_raw = task.chat_template is False or record.used.get("prompt") == ["body.prompt"]
        template_kwargs = {} if is_raw else self._tools(record, parses_calls)
        if record.used.get("prompt", [""])[0].startswith("body."):  # an OpenAI batch file
            own, template_kwargs = read_body(cell_at(record.cells, "body"), SAMPLING_NAMES)
            sampling = make_sampling(own | task.sampling)
            if own.keys() - task.sampling.keys():
                self._notes.add("Rows have sampling settings of their own; see rows.jsonl.")
        examples = self._examples.for_row(record)
        system = self._system(record, turns.pop(0) if turns[0]["role"] == "system" else None)
        messages = [*system, *(turn for example in examples for turn in example.turns), *turns]
        before_reply = " " if task.scoring == "likelihood" else "\n"
        parses_calls &= not (is_raw or "tools" in task.chat_template_kwargs)
        tools = template_kwargs.pop("tools", ()) if parses_calls else ()
        try:
            return Request(
                messages=None if is_raw else messages,
                prompt=_as_raw_text(messages, before_reply) if is_raw else None,
                images=(*(image for example in examples for image in example.images), *images),
                sampling=sampling,
                chat_template_kwargs=template_kwargs | task.chat_template_kwargs,
                processor_kwargs=task.processor_kwargs,
                tools=tools,
            )
        except RequestError as error:
            raise UsageError(f"{error}. To send no tools, give --column tools=") from None

    def _system(self, record: Record, own: Message | None) -> list[Message]:
        """The task's system turn, or else the conversation's own, or else the system column's."""
        text = self._task.system
        if text is None and self._task.system_template is not None:
            text = fill_from_columns(record, self._task.system_template)
        if text is not None and own:
            self._notes.add("The given system prompt replaced the rows' own.")
        elif own:
            return [own]
        elif text is None and not is_blank(cell := record.cell("system")):
            text = as_text(cell)
        return [] if text is None else [{"role": "system", "content": text}]

    def _tools(self, record: Record, parses_calls: bool) -> dict[str, Any]:
        """The chat template's `tools` argument, if the record has definitions of tools."""
        tools = as_list(record.cell("tools"))
        if parses_calls:
            tools = [_as_tool(tool) for item in tools for tool in _objects_in(item)]
            _check_undamaged(tools, record)
        if not tools or not all(isinstance(tool, Mapping) for tool in tools):
            record.used.pop("tools", None)
            return {}
        return {"tools": _without_nulls(tools)}


def _check_undamaged(tools: list[Any], record: Record) -> None:
    """Refuse schemas that cannot all be read. A column of other things, such as names, is left."""
    unread = [tool for tool in tools if not isinstance(tool, Mapping)]
    has_schemas = len(unread) < len(tools) or any(_OPENS_OBJECT.match(str(one)) for one in unread)
    if unread and (has_schemas or "tools" in record.named):
        raise UsageError(
            f"{record.used['tools'][0]!r} must hold a JSON object for each tool, and "
            f"{as_text(unread[0]).lstrip('[')!r:.80} is not one. "
            "To send no tools, give --column tools="
        )


def _objects_in(item: Any) -> list[Any]:
    """An item of the tools, or the objects that it holds as text, as CSV and Parquet files do."""
    is_text = isinstance(item, str) and item.lstrip().startswith("{")
    return as_list(f"[{item}]") if is_text else [item]


def _as_tool(tool: Any) -> Any:
    """The tool with its parameters as an object, if the file has them as JSON text."""
    match tool:
        case {"function": Mapping() as function}:
            return {**tool, "function": _as_tool(function)}
        case {"parameters": str(text)}:
            return {**tool, "parameters": _objects_in(text)[0]}
    return tool


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, with null values."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_raw_text(messages: list[Message], before_reply: str) -> str:
    """Join turns for a base model, with a blank line before each turn that is not a reply."""
    text = ""
    for turn in messages:
        gap = before_reply if turn["role"] == "assistant" else "\n\n"
        text += (gap if text else "") + turn_text(turn, MARKER)
    return text
