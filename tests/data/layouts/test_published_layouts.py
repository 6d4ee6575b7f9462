"""Rows that we made in the layouts of published data sets, read with no settings."""

import base64
import csv
import json

import pytest

from abreast import UsageError
from abreast.data import Rows, resolve_task
from abreast.row import LETTERS
from tests.data.reading import IMAGE, notes, one, png, read, text, user

RED, GREEN, BLUE = png("red"), png("green"), png("blue")
GPQA = {
    "Question": "Which bases pair?",
    "Correct Answer": "A and C\n",
    "Incorrect Answer 1": "B",
    "Incorrect Answer 2": "none",
    "Incorrect Answer 3": "all",
    "Pre-Revision Question": "Which pair?",
    "Pre-Revision Incorrect Answer 1": "some",
}


def mmmu(question, options="[]", answer="A", images=(RED,), **more):
    columns = {f"image_{n}": None for n in range(1, 8)}
    columns |= {f"image_{n}": image and {"bytes": image} for n, image in enumerate(images, 1)}
    return {"question": question, "options": options, "answer": answer} | columns | more


def test_mmmu_has_each_image_at_its_marker():
    record = mmmu("Opposite of <image 1>?", "['<image 3>', '<image 2>']", "B", (RED, GREEN, BLUE))
    row = one(record)
    parts = [text("Opposite of "), IMAGE, text("?\nA. "), IMAGE, text("\nB. "), IMAGE]
    assert (row.request.messages, row.label) == ([user(parts)], "B")
    assert row.request.images == (RED, BLUE, GREEN)
    assert not notes([record])


@pytest.mark.parametrize(
    ("record", "images"),
    [
        (mmmu("<image 1> or <image 1>?"), (RED, RED)),
        (mmmu("<image 3>?", images=(None, None, BLUE)), (BLUE,)),
        (mmmu("<image 1>?", images=(RED, BLUE)), (BLUE, RED)),
        (mmmu("<image 1>?", images=(RED, BLUE), explanation="See <image 2>"), (RED,)),
        ({"prompt": "<image 2>, <image 1>", "images": [RED, BLUE]}, (BLUE, RED)),
        ({"prompt": "What does <image 1> mean?"}, ()),
    ],
)
def test_numbered_markers(record, images):
    assert one(record).request.images == images


def test_a_numbered_marker_needs_its_image():
    with pytest.raises(UsageError, match=r"row 1: the text has <image 2>, but the row has no such"):
        one(mmmu("<image 2>?"))


def test_mmmu_mixes_choice_and_open_questions():
    rows = read(
        [
            mmmu("q", """[' ', "5'", 'a" "b']""", "C"),
            mmmu("q", answer="['24/7', '3.429']"),
            mmmu("q", answer="[1, 2]"),
            mmmu("q", "['x', 'y']", "?"),
        ]
    )
    assert [(row.choices, row.label) for row in rows] == [
        ((" ", "5'", 'a" "b'), "C"),
        ((), ("24/7", "3.429")),
        ((), "[1, 2]"),
        (("x", "y"), None),
    ]


def test_gpqa_shuffles_its_choices_by_the_seed():
    rows = [one(GPQA, seed=seed) for seed in range(20)]
    assert {row.label for row in rows} == set("ABCD")
    for row in rows:
        assert sorted(row.choices) == ["A and C", "B", "all", "none"]
        assert f"\n{row.label}. A and C" in row.prompt
    assert read([GPQA | {"Question": "Other?"}, GPQA])[1].choices == rows[0].choices
    assert not notes([GPQA])


def test_a_gpqa_answer_that_is_also_a_wrong_one_is_right_under_both_letters():
    row = one(GPQA | {"Incorrect Answer 2": "A and C"})
    assert [row.choices[LETTERS.index(letter)] for letter in row.label] == ["A and C"] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"columns": {"choices": ""}},
        {"prompt_template": "{Question} 1) {Incorrect Answer 1} 2) {Correct Answer}"},
    ],
)
def test_gpqa_keeps_its_answer_as_text_if_our_choices_are_not_asked(settings):
    row = one(GPQA, **settings)
    assert (row.choices, row.label) == ((), "A and C")


def test_responses_to_gpqa_are_not_graded_against_an_order_that_they_never_saw():
    records = [GPQA | {"response": "B"}]
    (row,) = Rows(resolve_task(records, {}), records, with_responses=True)
    assert (row.choices, row.label) == ((), "A and C")


@pytest.mark.parametrize("label", ["3", 3])
def test_hellaswag(label):
    record = {
        "activity_label": "Home",
        "ctx_a": "[header] How to nap [title] Lie down.",
        "ctx_b": "then",
        "ctx": "[header] How to nap [title] Lie down. then",
        "endings": ["run.", "3", "[step] sing.", "rest."],
        "label": label,
    }
    row = one(record)
    assert row.prompt == "Home: How to nap. Lie down. Then\nA. run.\nB. 3\nC.  sing.\nD. rest."
    assert row.label == "D"
    assert not notes([record])
    assert one(record | {"label": ""}).label is None


def test_agieval():
    record = {"passage": "Read.", "question": "Which?", "options": ["(A)x", "(B)y", "(C)z"]}
    record |= {"label": "B", "answer": None, "other": {"solution": "It can only be this one."}}
    row = one(record)
    assert (row.prompt, row.label) == ("Read.\n\nWhich?\nA. x\nB. y\nC. z", "B")
    assert not notes([record])
    assert [one(record | {"label": x}).label for x in (["A", "C"], "A C", 1)] == ["AC", "AC", "B"]
    assert one(record, prompt_template="{question} {passage}").prompt.count("Read.") == 1
    cloze = one(record | {"passage": None, "options": None, "label": None, "answer": "7"})
    assert (cloze.prompt, cloze.label) == ("Which?", "7")


def test_vlmevalkit(tmp_path):
    red, blue = (base64.b64encode(image).decode() for image in (RED, BLUE))
    table = [
        ["index", "question", "hint", "A", "B", "C", "answer", "image", "image_path"],
        [1000007, "Colour?", "Look.\nClosely.", "red", "None", "", "A", 7, "7.png"],
        [7, "Which?", "", "x", "y", "z", "AC", red, "7.png"],
        [8, "<image 2>, <image 1>", "", "", "", "", "['sky', 'blue']", [red, blue], "8.png"],
    ]
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(table)
    assert [(r.prompt, r.label, r.request.images) for r in read(tmp_path / "a.tsv")] == [
        ("Hint: Look.\nClosely.\nQuestion: Colour?\nA. red\nB. None", "A", (RED,)),
        ("Which?\nA. x\nB. y\nC. z", "AC", (RED,)),
        (", ", ("sky", "blue"), (BLUE, RED)),
    ]
    assert not notes(tmp_path / "a.tsv")
    assert one({"index": 0, "question": "q", "a": "x", "b": "y", "answer": "B"}).choices
    assert "'hint'" in notes(tmp_path / "a.tsv", columns={"prompt": "question"})[0]


@pytest.mark.parametrize(
    ("options", "answer", "choices", "label"),
    [
        ("x y nan nan", "B", ("x", "y"), "B"),
        ("x y z nan", "nan", ("x", "y", "z"), None),
        ("nan nan nan nan", "7", (), "7"),
        ("0 nan 1 nan", "A", ("0", "nan", "1"), "A"),
        ("0 1 nan nan", "C", ("0", "1", "nan"), "C"),
    ],
)
def test_the_hubs_mmbench_writes_nan_for_an_empty_cell(options, answer, choices, label):
    record = {"index": 1, "question": "q", "hint": "nan", "answer": answer}
    record |= dict(zip("ABCD", options.split(), strict=True))
    row = one(record)
    assert (row.choices, row.label, row.prompt.count("nan")) == (choices, label, "nan" in choices)
    assert not notes([record])


@pytest.mark.parametrize(
    ("record", "published"),
    [
        (
            {"index": 1, "question": "q", "A": "x", "B": "y", "answer": "B"},
            ["comment", "l2-category", "image_type", "question_for_eval", "query_cot", "gpt4_ans"],
        ),
        (
            GPQA,
            [
                *("Pre-Revision Explanation", "Extra Revised Question", "Canary String"),
                *("Revision Comments (from Question Writer)", "Writer's Difficulty Estimate"),
                *("Validator Revision Suggestion_EV_1", "Websites visited_NEV_3"),
            ],
        ),
        (mmmu("q"), ["explanation", "img_type", "subfield"]),
        ({"question_content": "q", "public_test_cases": "[]"}, ["question_title", "metadata"]),
    ],
)
def test_prose_is_named_in_a_layout_unless_its_publisher_put_it_there(record, published):
    prose = "The chart shows the sales of four shops."
    (note,) = notes([record | dict.fromkeys([*published, "description"], prose)])
    assert "'description' of rows was not sent" in note


@pytest.mark.parametrize("write", [json.dumps, str])
def test_verls_nested_cells_as_text(write):
    nested = {"prompt": [user("q")], "reward_model": {"ground_truth": 1, "choices": ["x", "y"]}}
    row = one({name: write(cell) for name, cell in nested.items()} | {"answer": "17"})
    assert (row.request, row.label) == (one(nested).request, "B")
    as_numpy_prints = f"[{user('q')}\n {user('r')}]"
    with pytest.raises(UsageError, match="nested cell in 'prompt'"):
        one({"prompt": as_numpy_prints, "reward_model": write(nested["reward_model"])})


def test_verls_choices():
    reward = {"eval": "multiple_choice", "ground_truth": 2, "choices": ["x", "y", "z"]}
    row = one({"prompt": [user("q")], "reward_model": reward})
    assert (row.prompt, row.label) == ("q\nA. x\nB. y\nC. z", "C")


@pytest.mark.parametrize(
    ("truth", "label"),
    [
        ({"target": ["New York City", "NYC"]}, ("New York City", "NYC")),
        ('{"target": ["New York City", "NYC"]}', ("New York City", "NYC")),
        ({"target": "NYC", "numbers": None}, "NYC"),
        ({"target": []}, None),
        ({"target": 6, "numbers": [2, 3]}, '{"target": 6, "numbers": [2, 3]}'),
    ],
)
def test_verls_targets(truth, label):
    assert one({"prompt": [user("q")], "reward_model": {"ground_truth": truth}}).label == label


@pytest.mark.parametrize(
    "cells",
    [
        {"answer": {"value": "Paris", "aliases": ["Paris", "Lutetia"], "type": "Entity"}},
        {"golden_answers": ["Paris", "Lutetia"]},
        {"answer": "It is Paris.", "reward_model": {"ground_truth": ["Paris", "Lutetia"]}},
        {"index": 0, "hint": "", "answer": "Paris<OR>Lutetia"},
    ],
)
def test_other_ways_to_list_right_answers(cells):
    assert one({"question": "q"} | cells).label == ("Paris", "Lutetia")


def test_a_mathvista_answer_is_the_text_of_a_choice_even_if_it_is_a_letter(tmp_path):
    (tmp_path / "1.png").write_bytes(RED)
    common = {"image": "1.png", "answer_type": "text", "unit": None, "precision": None}
    rows = {
        "1": common | {"pid": "1", "question": "Point?", "choices": ["B", "D"], "answer": "B"},
        "2": common | {"pid": "2", "question": "Mass?", "unit": "g", "precision": 1.0, "answer": 2},
    }
    (tmp_path / "testmini.json").write_text(json.dumps(rows))
    assert [(row.id, row.prompt, row.label) for row in read(tmp_path / "testmini.json")] == [
        ("1", "Point?\nA. B\nB. D", "A"),
        ("2", "Mass? (Unit: g)\nRound the answer to 1 decimal place(s).", "2"),
    ]


def test_arcs_original_files():
    choices = [{"text": "x", "label": "1"}, {"text": "y", "label": "2"}]
    row = one({"id": "M1", "question": {"stem": "q", "choices": choices}, "answerKey": "2"})
    assert (row.prompt, row.label) == ("q\nA. x\nB. y", "B")
