import csv
import io
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import abreast
from abreast import Judge, ReplicaError, UsageError, evaluate
from tests.fakes.model import FakeModel, prompt_text
from tests.runs.helpers import contents, edit_weights, fleet_like, questions, solver

ROWS = questions(40)


def test_scores_and_paired_differences_from_the_first_model():
    runs = [
        evaluate(solver("base", range(20)), ROWS, name="sums"),
        evaluate(solver("tuned", range(1, 31)), ROWS, name="sums"),
        evaluate(solver("noisy", range(2, 23)), ROWS, name="sums"),
        evaluate(solver("tuned", range(4)), ROWS[:8], name="few"),
    ]
    before = contents("runs")
    table = abreast.compare(runs)
    assert (table.models, table.tasks) == (["base", "tuned", "noisy"], ["sums", "few"])
    tuned, noisy = (table.cell(model, "sums") for model in table.models[1:])
    assert (tuned.score, tuned.interval) == (0.75, runs[1].summary.interval)
    gain = tuned.difference
    assert (gain.score, gain.better, gain.worse, gain.real) == (0.25, 11, 1, True)
    assert gain.p_value == pytest.approx(2 * 13 / 2**12)
    assert (noisy.difference.score, noisy.difference.real) == (0.025, False)
    assert table.cell("tuned", "few").difference is table.cell("base", "few") is None
    assert "tuned   +25.0* (+8.6 to +39.0)" in str(table)
    assert (table.notes, contents("runs")) == ([], before)
    assert max(map(len, table.format(width=35).split("\n\n*")[0].splitlines())) <= 35


def test_runs_of_one_model_are_labelled_by_the_setting_that_differs():
    model = solver("m", range(20))
    runs = [
        evaluate(model, ROWS, name=task, temperature=temperature, max_tokens=tokens)
        for task, tokens in [("a", 50), ("b", 60)]
        for temperature in (0, 0.7)
    ]
    table = abreast.compare(*runs)
    assert table.models == ["m (temperature=0.0)", "m (temperature=0.7)"]
    assert len(table.cells) == 4
    assert table.notes[0] == "a: the runs differ in temperature."


def test_a_setting_that_differs_in_one_task_alone_is_a_note_and_splits_no_line():
    runs = [
        evaluate(solver("m", []), ROWS[:2], name=task, seed=seed, max_tokens=tokens)
        for task, seed, tokens in [("a", 0, 50), ("a", 1, 50), ("b", 0, 60), ("b", 1, 70)]
    ]
    table = abreast.compare(runs)
    assert (table.models, len(table.cells)) == (["m (seed=0)", "m (seed=1)"], 4)
    assert "max_tokens: 60 for m (seed=0); 70 for m (seed=1)" in str(table)


def test_other_weights_of_one_name_and_equal_runs_get_their_own_lines(weights):
    first, twin = (evaluate(fleet_like(), ROWS, name="a", out=out) for out in ("first", "twin"))
    assert abreast.compare(first, twin, "first").models == ["weights", "weights [twin]"]
    edit_weights()
    later = evaluate(fleet_like(), ROWS, name="b")
    assert len(abreast.compare(first, later).models) == 2


@pytest.mark.parametrize(
    ("options", "rows", "note"),
    [
        ({"limit": 10}, 10, "rows: a has 40 and b has 10, and the difference is over the 10"),
        ({"data": ROWS[::-1]}, 40, None),
        ({"data": [*ROWS[:30], *questions(60)[50:]]}, 30, "over the 30 that they share"),
        ({"prompt_template": "Say: {prompt}"}, 40, "prompt_template: none for a; Say: {prompt}"),
        ({"data": [ROWS[39] | {"answer": "x"}, *ROWS[:39]]}, 40, "1 row has other labels"),
        ({"samples": 2}, 40, "samples: 1 for a; 2 for b"),
        ({"grader": lambda response: response == "yes"}, 40, "differ in grader"),
    ],
)
def test_rows_are_paired_by_their_question_and_differences_are_noted(options, rows, note):
    first = evaluate(solver("a", range(5)), ROWS)
    table = abreast.compare(first, evaluate(solver("b", range(5)), **{"data": ROWS} | options))
    found = table.cell("b", "rows").difference
    assert (found.rows, found.better, found.worse) == (rows, 0, 0)
    assert note in table.notes[0] if note else not table.notes


@pytest.mark.parametrize(
    ("limit", "notes"), [(4, ["rows: --limit kept the first 4 rows."]), (50, [])]
)
def test_a_limit_on_every_run_is_noted(limit, notes):
    runs = [evaluate(solver(name, range(2)), ROWS, limit=limit) for name in "ab"]
    assert abreast.compare(runs).notes == notes


def test_other_data_of_the_same_name_is_another_task():
    for folder, rows in [("x", ROWS[:9]), ("y", ROWS[9:])]:
        Path(folder).mkdir()
        Path(folder, "test.json").write_text(json.dumps(rows))
        evaluate(solver("m", range(9)), f"{folder}/test.json", out=f"all/{folder}")
    assert abreast.compare("all").tasks == ["test", "test (y/test.json)"]


def test_files_of_responses_are_compared_as_models():
    for name, response in [("old", "no"), ("new", "yes")]:
        Path(f"{name}.json").write_text(json.dumps([row | {"response": response} for row in ROWS]))
    table = abreast.compare(abreast.grade("old.json"), abreast.grade("new.json"))
    assert table.cell("new.json", "old").difference.score == 1


def test_a_failed_sample_is_not_a_loss():
    def reply(request):
        if int(prompt_text(request).split()[-1]) < 10:
            raise ReplicaError("down")
        return "yes"

    runs = [evaluate(model, ROWS) for model in (solver("a", range(40)), FakeModel(reply, name="b"))]
    table = abreast.compare(runs)
    assert (table.cells[1].difference.rows, table.cells[1].difference.score) == (30, 0)
    assert "left out: 10 of 40 for b" in table.notes[0]


def test_a_judges_scores_are_subtracted_only_on_one_scale():
    def judged(name, score, top):
        judge = Judge(FakeModel(lambda request: f"Score: {score}"), score_range=top)
        return evaluate(FakeModel(name=name), ROWS[:8], grader=judge)

    table = abreast.compare(judged("a", 0, 10), judged("b", 10, 10), judged("c", 5, 5))
    assert table.cells[1].difference.score == table.cells[1].difference.interval[1] == 10
    assert table.cells[2].difference is None
    assert "different scales" in table.notes[-1]


def test_what_has_no_score_is_left_out_with_a_note():
    evaluate(FakeModel(), ROWS, out="all/generated", grader=False)
    (evaluate(FakeModel(), ROWS, out="all/unfinished").path / "summary.json").unlink()
    Path("all/notes.txt").touch()
    with pytest.raises(UsageError, match="no run with a score"):
        abreast.compare(Path("all").iterdir())
    evaluate(FakeModel(), ROWS, out="all/good")
    table = abreast.compare(sorted(Path("all").iterdir()))
    assert (len(table.cells), len(table.notes)) == (1, 3)
    with pytest.raises(UsageError, match="typo: no such run"):
        abreast.compare("all", "typo")


@pytest.mark.parametrize(
    "name",
    [
        "a|b\\|c",
        "<img src=x> &amp;",
        "*a* _b_ `c` ~~d~~",
        "![a](b)",
        "# a",
        "1. a",
        "=1+1",
        "-1",
        "@a",
    ],
)
def test_names_stay_text(name):
    runs = [
        evaluate(solver(name + end, []), ROWS[:2], name=name, max_tokens=1) for end in ("", "2")
    ]
    table = abreast.compare(runs)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table.format("markdown"))
    texts = [token.children for token in tokens if token.type == "inline"]
    assert {tuple(part.type for part in parts) for parts in texts} == {("text",)}
    assert [parts[0].content for parts in texts[1:4]] == ["model", name, name]
    assert texts[-1][0].content == table.notes[-1]
    line = next(csv.DictReader(io.StringIO(table.format("csv"))))
    assert line["model"] == line["task"] == "'" * (name[0] in "=-@") + name
    assert json.loads(table.format("json"))["cells"][0]["model"] == name


def test_control_characters_reach_no_format():
    table = abreast.compare(evaluate(solver("a\x1b[2J\n\u202eb", []), ROWS[:2]))
    for kind in ("text", "markdown", "csv", "json"):
        assert not {"\x1b", "\u202e"} & set(table.format(kind))
