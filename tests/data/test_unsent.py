import json

import pytest

from tests.data.reading import notes, one

TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    "name",
    [
        *("context", "Background Info", "gold_context", "documents", "video_path", "tools"),
        *("option1", "Answer 1", "ans2", "Answer (A)", "(b)", "1)"),
    ],
)
def test_a_part_of_the_question_that_is_not_sent_is_named(caplog, name):
    (note,) = notes([{"question": "q", name: "Some words."}] * 2)
    assert f"{name!r} of rows was not sent" in note
    assert caplog.messages == [note]


@pytest.mark.parametrize(
    "cells",
    [
        {"code": "print(1)"},
        {"reference_text": "Short"},
        {"email": "Dear Bob, the meeting has moved to five"},
        {"question_body": "It fails when I run it."},
        {"listing": "x = 1\nx += 1"},
        {"Case report": "She has a fever."},
        {"clues": ["red", "It lies left of the door."]},
        {"材料": "会议已经改到了今天下午五点钟举行"},
    ],
)
def test_prose_or_code_under_any_name_is_named(cells):
    (note,) = notes([{"question": "q"} | cells])
    assert f"{next(iter(cells))!r} of rows was not sent" in note


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ({"context": "Some words."}, {"prompt_template": "{context}\n{prompt}"}),
        ({"context": ["a", "b"]}, {"prompt_template": "{context}\n{prompt}"}),
        ({"context": "Some words."}, {"columns": {"system": "context"}}),
        ({"context": "Why"}, {}),
        ({"context": ""}, {}),
        ({"email": "It has moved to five."}, {"prompt_template": "{email}\n{prompt}"}),
        ({"field": "high school european history", "country_code": "DE", "exam": "AMC 12 B"}, {}),
        (dict.fromkeys(["Worked solution", "cot_content", "notes"], "Add the two numbers."), {}),
        ({"code": "def f():\n    pass", "test_list": ["assert not f()"]}, {}),
        ({"choices": ["x", "y"]}, {"columns": {"choices": ""}}),
        ({"subject": "law", "context_id": "c1", "correct_option": "x", "explanation": "So."}, {}),
    ],
)
def test_other_columns_get_no_note(cells, settings):
    assert not notes([{"question": "Why?"} | cells], **settings)


@pytest.mark.parametrize("cell", [[TOOL], json.dumps([TOOL]), [TOOL | {"strict": None}]])
def test_tools_go_to_the_model(cell):
    record = {"prompt": "q", "tools": cell}
    assert one(record).request.tools == (TOOL,) and not notes([record])
    assert "'tools' of rows was not sent" in notes([record], chat_template=False)[0]


@pytest.mark.parametrize(
    "form", ["({})", "{})", "{}.", "{}:", "[{}]", "Option ({})", "\uff08{}\uff09"]
)
def test_options_under_marked_letters_are_choices(form):
    record = {"question": "q", form.format("A"): "x", form.format("B"): "y", "answer": "B"}
    assert one(record).prompt == "q\nA. x\nB. y"
    assert not notes([record]) and not notes([record], scoring="likelihood")


def test_the_parts_of_a_question_are_named_and_are_not_choices():
    record = {"question": "q", "(a)": "Add", "(b)": "Halve", "answer": "12"}
    assert not one(record).choices and len(notes([record])) == 2
