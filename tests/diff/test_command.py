"""The command, on scripted servers and with no referee."""

import json
from pathlib import Path

import landlockpy
import pytest
from playwright.async_api import async_playwright

from abreast import RequestError, aevaluate
from abreast.diff.gap import measure_gap
from abreast.runs.results.paired import binomial_tail
from tests.data.reading import png
from tests.fakes.command import abreast
from tests.fakes.model import FakeModel, prompt_text
from tests.fakes.serving import FAKE_BUILTIN, FAKE_VLLM
from tests.runs.results.test_report import CHROMIUM, MARKUP

ROWS = [{"id": f"r{n}", "prompt": str(n), "answer": str(n)} for n in range(40)]


def model(reply=prompt_text):
    return FakeModel(reply, name="./alias")


def wrong_below(limit):
    return model(
        lambda request: "99" if int(prompt_text(request)) < limit else prompt_text(request)
    )


async def diff_of(a, b, rows=ROWS, on_a=None, **on_b):
    await aevaluate(a, rows, out="a", grader="exact", **on_a or {})
    await aevaluate(b, rows, out="b", grader="exact", **on_b)
    return await abreast("diff", "a", "b", "--json", "--out", "out")


@pytest.fixture
def data():
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return ("--data", "rows.jsonl", "--grader", "exact", "--limit", 12)


def test_the_gap_of_24_flips_in_86_rows():
    gap = measure_gap(dict(enumerate([(0, 1)] * 16 + [(1, 0)] * 8 + [(1, 1)] * 62)))
    assert gap.difference == pytest.approx(8 / 86)
    assert gap.interval == pytest.approx((-0.019, 0.201), abs=1e-3)
    assert (gap.p_value, gap.real) == (pytest.approx(0.1516, abs=1e-4), False)
    assert binomial_tail(5000, 10000, 0.5) == pytest.approx(0.504, abs=1e-3)


async def test_without_a_referee_it_says_so_and_gives_the_rest():
    ended = await diff_of(wrong_below(1), wrong_below(11))
    result, gap = ended.json, ended.json["gap"]
    assert (ended.status, result["causes"], result["verdict"]) == (0, [], "undecided")
    assert "cannot be loaded" in result["referee"]["problem"]
    assert (gap["difference"], gap["real"]) == (-0.25, True)
    assert gap["p_value"] == pytest.approx(2 / 2**10)
    assert gap["better_on_a"] == [f"r{n}" for n in range(1, 11)]
    assert json.loads(Path("out/diff.json").read_text()) == result
    said = " ".join((await abreast("diff", "a", "b")).out.split())
    assert "Yes. B minus A is -25.0 points" in said
    assert "--referee" in said


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ({"system": "Be brief."}, ["prompt"]),
        ({"repetition_penalty": 1.2}, ["sampling"]),
        ({"max_tokens": 1}, ["sampling"]),
        ({"processor_kwargs": {"size": 3}}, ["vision"]),
        ({"seed": 5, "top_p": 0.5, "max_tokens": 99}, []),
    ],
)
async def test_recorded_settings_are_a_cause_only_where_they_can_matter(settings, causes):
    rows = [row | {"images": [png()]} for row in ROWS[:12]]
    ended = await diff_of(model(), wrong_below(3), rows, **settings)
    assert (ended.status, ended.json["causes"]) == (len(causes), causes)
    assert ended.json["off"] == ["B"] * len(causes)
    assert ended.json["settings"].keys() == settings.keys()


async def test_failures_are_not_wrong_answers_and_do_not_pass_the_gate():
    def fragile(request):
        if prompt_text(request) == "7":
            raise RequestError("too long")
        return prompt_text(request)

    ended = await diff_of(model(), model(fragile))
    result = ended.json
    assert (ended.status, result["verdict"], result["b"]["failed"]) == (1, "failures", 1)
    assert (result["gap"]["rows"], result["gap"]["difference"]) == (39, 0)


async def test_a_side_whose_every_sample_failed_is_named_with_its_error(monkeypatch):
    def broken(_):
        raise RequestError("too long")

    monkeypatch.setattr("abreast.diff.refereeing.load.load_referee", lambda *_: object())
    result = (await diff_of(model(), model(broken))).json
    assert result["verdict"] == "failures"
    assert result["referee"]["problem"] == "every sample failed on B"
    assert "B failed on 40 of 40 samples, such as row r0: too long" in result["notes"]


async def test_a_live_side_is_run_afresh_each_time(stage, data):
    upgraded = model()
    a, b = [(await stage.serve(one)).url for one in (model(), upgraded)]
    line = ("diff", a, b, *data, "--json", "--out", "out")
    assert (await abreast(*line)).json["verdict"] == "same"
    upgraded.reply = lambda request: f"{request.sampling.seed}"
    ended = await abreast(*line)
    assert (ended.status, ended.json["causes"], ended.json["off"]) == (1, ["sampling"], ["B"])
    saved = json.loads(Path(ended.json["findings"][0]["request"]).read_text())
    assert (await stage.http.post(b + "/v1/chat/completions", json=saved)).status == 200


async def test_a_live_side_is_asked_what_the_other_run_was(stage, data):
    await aevaluate(model(), "rows.jsonl", out="a", limit=5, system="Hi.", max_tokens=7)
    live = model()
    result = (await abreast("diff", "a", (await stage.serve(live)).url, "--json")).json
    assert (result["verdict"], result["gap"]["rows"]) == ("same", 5)
    assert {(r.messages[0]["content"], r.sampling.max_tokens) for r in live.requests} == {
        ("Hi.", 7)
    }


async def test_code_runs_without_a_sandbox_only_when_told(stage, monkeypatch):
    monkeypatch.setattr(landlockpy, "supported", lambda: False)
    Path("code.jsonl").write_text('{"prompt": "x = 1", "test_list": ["assert x == 1"]}')
    url = (await stage.serve(model())).url
    command = ["diff", url, url, "--data", "code.jsonl", "--grader", "code", "--referee-rows", 0]
    refused = await abreast(*command)
    assert refused.status == 2 and "--unsafe-code" in refused.err
    ended = await abreast(*command, "--unsafe-code")
    assert ended.status == 0 and "The one row has the same score" in ended.out


async def test_engines_by_name_take_flags_of_their_own(data):
    a = ("--a", f"engine-command={FAKE_BUILTIN['engine_command']}", "--a", "max-context=99")
    b = ("--engine-command", FAKE_VLLM["engine_command"], "--b", "enforce-eager")
    shared = ("--model", "./fake", "--replicas", 1, "--referee-rows", 0, "--json")
    settings = (await abreast("diff", "builtin", "vllm", *a, *b, *data, *shared)).json["settings"]
    assert settings["max_context"] == [99, None]
    assert settings["engine_args"] == [{}, {"enforce_eager": True}]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("a nowhere", "is no run folder"),
        ("a other", "no row id in common"),
        ("a a --max-tokens 5", "no effect"),
        ("a a --temperature 0", "no effect"),
        ("a a --dtype float32", "--dtype has no effect"),
        ("a builtin --a dtype=float32", "--a has no effect"),
        ("builtin vllm --data x.jsonl", "--model"),
        ("builtin vllm --model m", "--data"),
        ("builtin vllm --model m --b replicas=few", "replicas cannot be"),
    ],
)
async def test_bad_usage(line, said):
    await aevaluate(model(), ROWS[:2], out="a", grader=False)
    await aevaluate(model(), ROWS[2:4], out="other", grader=False)
    ended = await abreast("diff", *line.split())
    assert (ended.status, ended.out) == (2, "")
    assert said in ended.err


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
async def test_the_page_shows_the_first_divergence_as_text():
    rows = [{"id": MARKUP, "prompt": MARKUP, "answer": "1", "images": [png()]}]
    replies = (model(lambda _, end=end: f"Alike until he{end}") for end in ("re", "n " + MARKUP))
    await diff_of(*replies, rows)
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=CHROMIUM)).new_page()
        await page.goto(Path("out/diff.html").resolve().as_uri())
        assert await page.locator("mark").all_text_contents() == ["here", "hen " + MARKUP]
        left, right = [await side.bounding_box() for side in await page.locator(".side").all()]
        assert left["y"] == right["y"] and left["x"] < right["x"]
        assert (await page.locator("img").count(), await page.locator("script").count()) == (1, 0)
