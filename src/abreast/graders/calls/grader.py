"""Reads a row's expected calls and a reply's calls, and scores 1 if they match."""

import json
import re
from contextlib import suppress
from typing import Any

from abreast.data.tool_calls import read_calls
from abreast.errors import UsageError
from abreast.graders.calls.rules import Expected, api_name, mismatch
from abreast.graders.grader import Score
from abreast.model import ToolCall
from abreast.reasoning import strip_reasoning
from abreast.row import Response, Row

_TAGGED = re.compile(r"<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>", re.DOTALL)


def grade_calls(row: Row, response: Response) -> Score:
    """Scores 1 if a reply has the label's calls, in any order, and no others."""
    try:
        expected = expected_calls(row)
    except UsageError as error:
        return Score(None, reason=str(error))
    calls = response.tool_calls or _tagged_calls(strip_reasoning(response.text, response.cut))
    functions = (tool["function"] for tool in row.request.tools)
    parameters = {api_name(one["name"]): one.get("parameters") for one in functions}
    fault = mismatch(calls, expected, parameters)
    written = list(map(_written, calls))
    return Score(
        float(not fault),
        answer="; ".join(written) or ("no call" if not fault else None),
        reason=fault,
        unparsed=bool(expected and not calls),
        canonical="; ".join(sorted(written)) or None,
    )


def expected_calls(row: Row) -> list[Expected]:
    """The calls of the row's label. Raises UsageError if it holds anything else."""
    try:
        values = list(map(json.loads, row.labels))  # a list of calls becomes a label for each
        items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
        return list(map(_expected, items))
    except (ValueError, UsageError, RecursionError):
        raise UsageError(
            'the tool-calls grader needs a list of calls as the answer, such as [{"name": "add", '
            f'"arguments": {{"a": 1}}}}] or [], not {" ".join(row.labels)!r:.80}'
        ) from None


def expects_calls(row: Row) -> bool:
    """Whether the row has a label that is a list of calls."""
    try:
        expected_calls(row)
    except UsageError:
        return False
    return bool(row.labels)


def _expected(item: Any) -> Expected:
    """BFCL's `{name: {argument: [accepted values]}}`, or a call with one value for each."""
    match list(item.items()) if isinstance(item, dict) else None:
        case [(name, dict(accepted))] if all(type(some) is list for some in accepted.values()):
            return Expected(name, accepted)
    (call,) = read_calls([item])
    return Expected(call.name, {name: [_accepted(one)] for name, one in call.arguments.items()})


def _accepted(value: Any, in_list: bool = False) -> Any:
    """A plain value in BFCL's form, in which an object has a list of values for each key."""
    if isinstance(value, dict):
        return {key: [item] for key, item in value.items()}
    is_outer_list = isinstance(value, list) and not in_list
    return [_accepted(item, in_list=True) for item in value] if is_outer_list else value


def _tagged_calls(text: str) -> list[ToolCall]:
    """The calls in Hermes' tags, as they stand in text from a trainer or a file."""
    calls: list[ToolCall] = []
    for body in _TAGGED.findall(text):
        with suppress(ValueError, UsageError, RecursionError):
            calls += read_calls([json.loads(body)])
    return calls


def _written(call: ToolCall) -> str:
    pairs = sorted(call.arguments.items())
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
    return f"{call.name}({', '.join(arguments)})"
