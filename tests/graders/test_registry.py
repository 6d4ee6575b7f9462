import pytest

from abreast import Request, Row, UsageError, grade, load_grader
from abreast.graders.label_kinds import LabelKinds


def row(label, **fields):
    return Row(id=7, request=Request(prompt="Which?"), label=label, **fields)


@pytest.mark.parametrize(
    ("labels", "grader"),
    [
        (["A", "C", "(d)"], "choice"),
        (["18", r"5 \sqrt { 3 }", "A", r"\text{even}"], "math"),
        (["Paris", "Apollo 11", "1969"], "exact"),
        (["2024-01-02"], "exact"),
        (["A", "AC", "B, D"], "choice"),
        (["A", "B", "C", "Paris"], "auto"),
        ([None], None),
    ],
)
def test_the_grader_is_inferred(labels, grader):
    kinds = LabelKinds()
    for label in labels:
        kinds.add(row(label))
    assert kinds.grader() == grader


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("maths", "choose from math"),
        ("no_such.module:f", "No module named"),
        ("json:nothing", "nothing"),
        (LabelKinds, "is a class"),
        (lambda guess: 1, "Name its parameters from: response"),
    ],
)
def test_a_bad_grader_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        load_grader(spec)


def test_a_mixed_set_is_graded_row_by_row(tmp_path):
    shapes = ["circle", "triangle", "square"]
    rows = [{"choices": shapes, "answer": "B", "response": "B. triangle"}] * 3
    rows += [{"answer": "Paris", "response": "paris."}, {"answer": "1/2", "response": "It is 0.5"}]
    run = grade([{"prompt": "Which?"} | row for row in rows], out=tmp_path / "run")
    assert (run.score, run.record.grader.name) == (1, "auto")
