import pytest

import abreast
from abreast import UsageError, evaluate
from tests.data.reading import png
from tests.fakes.agent import agent, call
from tests.fakes.model import FakeModel
from tests.runs.helpers import questions, solver
from tests.runs.results.test_report import MARKUP, browser, pytestmark, visit  # noqa: F401


def test_the_page_has_a_plot_links_and_the_rows_that_flipped(visit):  # noqa: F811
    rows = questions(130)
    rows[0]["image"] = png(size=(30, 20))
    base = evaluate(solver("base", range(3)), rows, out="runs/javascript:a#1 ?")
    abreast.compare(base, evaluate(solver("tuned", range(3, 130)), rows), html="pages/all.html")
    page = visit("pages/all.html")
    assert page.inner_text("td.real.right").startswith("+95.4*")
    left, right = (dot.bounding_box()["x"] for dot in page.locator("#plots circle").all())
    assert right - left > 200
    better, worse = page.locator(".flips").all()
    assert "better on 127 of 130 rows (the 100" in better.inner_text()
    worse.click()
    assert worse.locator("header b").all_inner_texts() == ["0", "1", "2"]
    old, new = worse.locator("article").first.locator(".reply").all()
    assert (old.inner_text(), new.inner_text()) == ("yes", "no")
    assert old.bounding_box()["y"] == new.bounding_box()["y"]
    assert worse.locator("img").evaluate("async i => (await i.decode(), i.naturalWidth)") == 30
    page.click("#scores a >> nth=0")
    assert page.inner_text("h1") == "base on rows"


def test_a_flipped_row_shows_its_calls_and_the_graders_reason(visit):  # noqa: F811
    code = 'print("a\\n")\nprint(2)'
    rows = [{"prompt": "Go.", "tools": [{"name": "run"}]}]

    def grader(tool_calls):
        return {"score": len(tool_calls), "reason": f"{len(tool_calls)} calls"}

    models = agent("No.", name="base"), agent(call("run", code=code), name="tuned")
    abreast.compare([evaluate(model, rows, grader=grader) for model in models], html="page.html")
    page = visit("page.html")
    assert page.text_content(".call") == 'run({"code": "print(\\"a\\\\n\\")\nprint(2)"})'
    assert page.locator(".why").all_text_contents() == ["0 calls", "1 calls"]


def test_text_stays_text(visit):  # noqa: F811
    rows = [{"id": MARKUP, "prompt": MARKUP, "answer": MARKUP}]
    models = [FakeModel(name=MARKUP), FakeModel(lambda request: f"<think>{MARKUP}</think>no")]
    runs = [
        evaluate(model, rows, grader=lambda response: response != "no", name=MARKUP)
        for model in models
    ]
    abreast.compare(runs, html="page.html")
    page = visit("page.html")
    for place in ("tbody th", "#plots h2", ".reply", ".prompt", "header b"):
        assert page.text_content(place) == MARKUP
    assert MARKUP in page.text_content(".reasoning")
    assert (page.locator("img, script").count(), page.locator("b").count()) == (0, 1)
    with pytest.raises(UsageError, match="part of a run"):
        abreast.compare(runs, html=runs[0].path / "report.html")
