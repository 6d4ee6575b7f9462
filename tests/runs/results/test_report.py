import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import abreast
from abreast import Chunk, ReplicaError
from abreast.fleet.settings import FleetSettings
from tests.data.reading import png
from tests.fakes.agent import agent, call
from tests.fakes.model import FakeModel, prompt_text

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
MARKUP = "</script><!--<script><img src=x onerror=document.title=1><b>{{ 7*7 }}</b>&amp;\u2028"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a run's report or another page, which must raise no error and fetch nothing."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or faults.append(r.url))

    def visit(run):
        path = Path(run) if isinstance(run, str) else run.path / "report.html"
        page.goto(path.resolve().as_uri())
        return page

    yield visit
    page.close()
    assert not faults


class TwoReplicas(FakeModel):
    async def stream(self, request):
        yield Chunk(replica=len(prompt_text(request)) % 2)
        if prompt_text(request) == "broken":
            raise ReplicaError("the replica died")
        async for chunk in super().stream(request):
            yield chunk


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"model": "m"}, {"engine", "dtype", "tensor_parallel"}),
        ({"url": ("http://127.0.0.1:1",)}, {"url"}),
        ({"url": ("http://127.0.0.1:1",), "engine": "vllm"}, {"url", "engine"}),
    ],
)
def test_launch_defaults_are_shown_only_for_a_launched_fleet(visit, settings, shown):
    model = FakeModel()
    model.settings = FleetSettings(**settings)
    page = visit(abreast.evaluate(model, ["Hello."], grader=False))
    names = page.locator("#settings div:has(> h3:text-is('Fleet')) th").all_text_contents()
    assert {"engine", "dtype", "tensor_parallel", "url"}.intersection(names) == shown


def test_an_episode_shows_every_message_as_text(visit):
    class World:
        def reset(self):
            return " Look around."

        def look(self, at: str):
            return f"a cave {at}"

    model = agent(call("look", at=MARKUP), Chunk(text="Dark.", reasoning="Hm."), call("look"))
    rows = [{"turns": ["Go.", "And now?"]}]
    page = visit(abreast.evaluate(model, rows, environment=World, max_turns=3, grader=False))
    steps = page.locator(".step").all()
    roles = [step.get_attribute("data-role") for step in steps]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert "Go. Look around." in steps[0].text_content() and "Hm." in steps[3].text_content()
    assert f"a cave {MARKUP}" in steps[2].text_content() and page.title() != "1"
    assert steps[5].locator(".call").text_content() == "look({})"
    page.fill("#search", "a cave")
    assert page.inner_text("button.out-of-turns") == "out-of-turns 1"


@pytest.mark.parametrize("scored", ["text", "letters"])
def test_options_that_are_scored_by_likelihood_are_listed_once(visit, scored):
    rows = [{"prompt": "A fruit:", "choices": ["plum", "oak"], "answer": "A"}]
    run = abreast.evaluate(FakeModel(), rows, scoring="likelihood", likelihood_of=scored)
    assert visit(run).text_content(".prompt").count("\nA. plum\nB. oak") == 1


def test_summary_plots_filters_search_and_images(visit):
    prompts = ["yes", "no", "far too long a reply", "broken"]
    rows = [{"id": prompt[:3], "prompt": prompt, "answer": "yes"} for prompt in prompts]
    rows[0]["image"] = png(size=(30, 20))
    page = visit(abreast.evaluate(TwoReplicas(token_seconds=0.005), rows, max_tokens=8))
    assert "33.3%" in page.inner_text("#summary")
    assert "max_tokens8" in page.text_content("#settings")
    assert page.locator("#lengths rect.cut").count() == 2  # a bar, and its key
    assert "replica 1" in page.text_content("#activity")
    assert (
        page.locator("article img").evaluate("async i => (await i.decode(), i.naturalWidth)") == 30
    )
    listed = page.locator("article header b").all_inner_texts
    for kind, ids in [
        ("right", ["yes"]),
        ("wrong", ["no", "far"]),
        ("cut", ["far"]),
        ("failed", ["bro"]),
    ]:
        page.click(f"button.{kind}")
        assert listed() == ids
    assert "the replica died" in page.inner_text("article")
    page.click("button.all")
    page.fill("#search", "TOO LONG")
    assert listed() == ["far"]


def test_text_stays_text(visit):
    rows = [{"id": MARKUP, "prompt": MARKUP, "answer": MARKUP, MARKUP: MARKUP}]
    model = FakeModel(name=MARKUP, notes=(MARKUP,))
    page = visit(abreast.evaluate(model, rows, grader="exact", system=MARKUP, by=[MARKUP]))
    for place in (".reply", ".prompt", "article header b", ".remark", ".breakdown th"):
        assert page.text_content(place) == MARKUP
    assert page.text_content("h1") == f"{MARKUP} on rows"
    assert (page.locator("img").count(), page.locator("b").count()) == (0, 1)


def test_ten_thousand_samples_are_shown_a_page_at_a_time(visit):
    rows = [{"id": f"r{n}", "response": f"word{n}.", "answer": "word5"} for n in range(10_000)]
    page = visit(abreast.grade(rows, grader="exact"))
    assert page.locator("*").count() < 2000
    page.click("#next")
    assert page.inner_text("#shown").startswith("51")
    page.fill("#search", "word9999")
    assert page.locator("article header b").all_inner_texts() == ["r9999"]


def test_samples_are_grouped_by_row_sorted_and_filtered(visit):
    letters = {"half": "xxxyyy", "none": "yyyyyy", "lost": [None] * 6, "all": "xxxxxx"}
    rows = [
        {"id": name, "responses": list(replies), "answer": "x", "__proto__": len(name)}
        for name, replies in letters.items()
    ]
    page = visit(abreast.grade(rows))
    listed = page.locator("article header b").all_inner_texts
    half = page.locator("article").first
    assert "right 3 of 6" in half.inner_text()
    assert half.locator(".reply").count() == 4
    half.locator(".more").click()
    assert half.locator(".reply").all_inner_texts() == list("xxxyyy")
    page.select_option("#sort", "lowest score")
    assert listed() == ["none", "half", "all", "lost"]
    page.select_option("#sort", "highest score")
    assert listed() == ["all", "half", "none", "lost"]
    page.fill("#most", "0.5")
    assert (listed(), page.inner_text("button.all")) == (["half", "none"], "all 9")
    page.fill("#most", "")
    page.select_option("#column", "__proto__")
    page.select_option("#value", "3")
    assert listed() == ["all"]


def test_reasoning_and_the_graders_details_are_folded(visit):
    rows = [{"response": text} for text in ("<think>Hmm.</think> Yes.", "<think>Never ends")]
    page = visit(abreast.grade(rows, grader=lambda response: {"score": 1, MARKUP: [MARKUP]}))
    assert page.locator(".reply").all_text_contents() == ["Yes.", ""]
    assert "Hmm." not in page.inner_text("#samples")
    page.click(".reasoning summary >> nth=0")
    assert "Hmm." in page.inner_text("#samples")
    assert page.text_content(".details th") == MARKUP
    page.fill("#search", "never")
    assert page.locator("article").count() == 1


def test_a_judges_run_shows_the_distribution_of_its_scores(visit):
    model = FakeModel(lambda request: "Score: " + prompt_text(request)[0])
    rows = [{"response": score} for score in "01777"]
    page = visit(abreast.grade(rows, grader=abreast.Judge(model, rubric="{response}")))
    bars = page.locator("#distribution rect").all_text_contents()
    assert bars == ["1 scored 0", "1 scored 1", "3 scored 7"]
    assert page.locator(".right, .wrong").count() == 0
    page.fill("#least", "1")
    assert page.locator("article").count() == 4
