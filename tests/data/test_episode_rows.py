"""Rows with turns, tools and calls."""

import json

import pytest

from abreast import ToolCall, UsageError
from abreast.data import Rows, resolve_task
from tests.data.reading import notes, one

CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}


def said(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    ("record", "first", "later"),
    [
        ({"turns": ["a", "b"]}, ["a"], ("b",)),
        ({"Turns": " ['a', 'b'] "}, ["a"], ("b",)),
        ({"turns": [said("user", "a"), said("user", "b")]}, ["a"], ("b",)),
        ({"prompt": "a", "turns": ["b", "c"]}, ["a"], ("b", "c")),
        ({"prompt": "a", "turns": ["a", "b"]}, ["a"], ("b",)),
        ({"messages": [said("system", "s")], "turns": ["a", "b"]}, ["s", "a"], ("b",)),
        ({"messages": [said("user", "a"), said("assistant", "b")], "turns": ["c"]}, [*"abc"], ()),
        ({"prompt": "a", "turns": 3}, ["a"], ()),
        ({"prompt": "a", "turns": [{"speaker": 1}]}, ["a"], ()),
    ],
)
def test_turns_follow_the_prompt_or_begin_the_conversation(record, first, later):
    row = one(record)
    assert ([turn["content"] for turn in row.request.messages], row.later_turns) == (first, later)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"turns": '["a", "b'}, "'turns' must be a list"),
        ({"turns": "a; b"}, "'turns' must be a list"),
        ({"turns": ["a", " "]}, "item 2 of 'turns'"),
        ({"turns": [said("user", "a"), said("assistant", "b")]}, "item 2 of 'turns'"),
        ({"prompt": "a", "tools": [{"description": "x"}]}, "tool 0 has no name"),
        ({"prompt": "a", "tools": '[{"name": "add", "parameters": {'}, "JSON object for each"),
        ({"prompt": "a", "tools": "{'name': 'add'"}, "JSON object for each"),
        ({"prompt": "a", "tools": [{"name": "add"}, '{"name": "sub']}, "sub.* is not one"),
        ({"prompt": "a", "tools": [{"name": "add"}, "sub"]}, "'sub' is not one"),
    ],
)
def test_what_cannot_be_asked_is_refused(record, cause):
    with pytest.raises(UsageError, match=cause):
        one(record)


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"name": "f", "parameters": SCHEMA}


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(TOOL),
        [json.dumps(TOOL)],
        repr([TOOL]),
        [{"type": "function", "function": {"name": "f", "parameters": json.dumps(SCHEMA)}}],
        [{"name": "f", "input_schema": SCHEMA}],
        [{"name": "f", "inputSchema": SCHEMA}],
    ],
)
def test_tools_as_files_hold_them(cell):
    tools = one({"prompt": "a", "tools": cell}).request.tools
    assert tools == ({"type": "function", "function": TOOL},)


@pytest.mark.parametrize("cell", ["1. A browser", ["hammer", "saw"], "[none]"])
def test_tools_that_are_no_schemas_are_only_named_in_a_note(cell):
    assert "'tools' of rows was not sent" in notes([{"prompt": "a", "tools": cell}])[0]


def test_the_label_of_mt_bench_is_the_reference_of_its_last_turn():
    assert one({"question_id": 101, "turns": ["a", "b"], "reference": ["x", "y"]}).label == "y"


def test_a_closing_turn_with_calls_is_the_label():
    assert json.loads(one({"messages": [said("user", "a"), CALLING]}).label) == [CALL]


@pytest.mark.parametrize(
    "record",
    [
        {"response": "", "tool_calls": [CALL]},
        {"tool_calls": json.dumps([{"name": "f", "arguments": {"a": 1}}])},
        {"response": [CALLING, said("tool", "1"), said("assistant", "")]},
        {"messages": [said("user", "a"), CALLING]},
        {"response": {"body": {"choices": [{"message": CALLING}]}}},
    ],
)
def test_responses_in_a_file_bring_their_calls(record):
    (row,) = Rows(resolve_task([], {}), [record], with_responses=True)
    assert (row.responses[0].tool_calls, row.label) == ((ToolCall("f", {"a": 1}),), None)
