from pathlib import Path

import pytest

from abreast import ReplicaError, Score, UsageError, evaluate
from tests.data.reading import png
from tests.fakes.model import FakeModel, prompt_text
from tests.runs.helpers import ROWS, contents, edit_weights, fleet_like

pytestmark = pytest.mark.usefixtures("weights")


def seeded(request):
    return f"{prompt_text(request)} {request.sampling.seed}"


def test_a_finished_run_does_not_start_its_model():
    first = evaluate(fleet_like(), ROWS)
    results = (first.path / "results.jsonl").read_bytes()
    unstartable = fleet_like(replicas=4, concurrency=2, engine_args={"slots": 3})
    unstartable.info = None
    again = evaluate(unstartable, ROWS)
    assert (again.path, again.summary.reused, again.summary.tokens_per_second) == (
        first.path,
        6,
        None,
    )
    assert (again.path / "results.jsonl").read_bytes() == results


@pytest.mark.parametrize("out", [None, "out"])
def test_a_higher_limit_or_more_samples_reuse_what_is_there(out):
    model = FakeModel(seeded)
    for limit, samples, asked in [(2, 1, 2), (4, 1, 4), (4, 3, 12), (1, 1, 12), (None, 3, 18)]:
        run = evaluate(model, ROWS, out=out, limit=limit, samples=samples, temperature=1)
        assert (len(model.requests), run.summary.samples) == (asked, (limit or 6) * samples)
    fresh = evaluate(FakeModel(seeded), ROWS, out="fresh", samples=3, temperature=1)
    assert list(run.results()) == list(fresh.results())
    assert len({result.text for result in run.results()}) == 18


def test_rows_past_a_lowered_limit_are_still_guarded():
    evaluate(FakeModel(), ROWS, out="out")
    evaluate(FakeModel(), ROWS, out="out", limit=2)
    with pytest.raises(UsageError, match="the prompt of row 5"):
        evaluate(FakeModel(), [*ROWS[:5], {"prompt": "new", "answer": "x"}], out="out")


def test_failed_samples_are_tried_again_and_finished_ones_kept():
    letters = iter(["w", "x", None, None, "y", "z"])

    def reply(request):
        if letter := next(letters):
            return letter
        raise ReplicaError("down")

    model = FakeModel(reply)
    assert evaluate(model, ["q"], samples=4, grader=False).summary.failed == 2
    run = evaluate(model, ["q"], samples=4, grader=False)
    assert [result.text for result in run.results()] == list("wxyz")


CHANGES = {
    "temperature was 0.0, now 0.9": lambda: {"temperature": 0.9},
    "stop was": lambda: {"stop": ["."]},
    "seed was": lambda: {"seed": 1},
    "system was": lambda: {"system": "Be brief."},
    "prompt_template was": lambda: {"prompt_template": "Q: {prompt}"},
    "examples was": lambda: {"examples": ROWS[:1]},
    "processor_kwargs was": lambda: {"processor_kwargs": {"size": 2}},
    "dtype was": lambda: {"model": fleet_like(dtype="float32")},
    "lora was": lambda: {"model": fleet_like(lora="weights")},
    "weights was": edit_weights,
    "weights was ": lambda: Path("weights/chat_template.jinja").write_text("{{ x }}") and None,
    "the images of row 1": lambda: Path("a.png").write_bytes(png("blue")) and None,
    "the prompt of row 0": lambda: {"data": [{"prompt": "other"}]},
    "row 0 gave its place to row 'x'": lambda: {"data": [{"id": "x", "prompt": "q"}]},
    "the data now ends after 1 row": lambda: {"data": ["q"]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_answers_is_noticed(change):
    Path("a.png").write_bytes(png("red"))
    options = {"model": fleet_like(), "data": ["q", {"prompt": "r", "image": "a.png"}]}
    first = evaluate(**options, grader=False)
    evaluate(**options, grader=False, out="out")
    before = contents("out") | contents(first.path)
    options |= CHANGES[change]() or {}
    with pytest.raises(UsageError, match=change):
        evaluate(**options, grader=False, out="out")
    second = evaluate(**options, grader=False)
    assert second.summary.reused == 0
    assert contents("out") | contents(first.path) == before
    assert evaluate(**options, grader=False).path == second.path != first.path


def test_another_server_of_the_same_name_starts_afresh():
    a, b = "http://127.0.0.1:1", "http://127.0.0.1:2"
    paths = [evaluate(fleet_like(url=urls), ROWS).path for urls in [(a,), (b,), (a, b)]]
    assert paths[0] == paths[2] != paths[1]


def test_another_kind_of_machine_is_noted():
    evaluate(FakeModel(device="cpu"), ROWS, limit=1)
    notes = evaluate(FakeModel(device="cuda"), ROWS).summary.notes
    assert notes == ["Answers differ in device: cpu, then cuda."]


def test_scores_are_kept_until_the_grader_or_the_label_changes():
    class Counting:
        name, fingerprint, slots, calls = "counting", "1", 4, 0

        async def grade(self, row, response):
            self.calls += 1
            return Score(float(response.text == row.label))

        async def aclose(self):
            raise AssertionError("it is the caller's")

    grader, model = Counting(), FakeModel()
    assert evaluate(model, ROWS, grader=grader).score == 1
    relabelled = [*ROWS[:5], ROWS[5] | {"answer": "x"}]
    assert (evaluate(model, relabelled, grader=grader).summary.correct, grader.calls) == (5, 7)
    grader.fingerprint = "2"
    evaluate(model, relabelled, grader=grader)
    assert (grader.calls, len(model.requests)) == (13, 6)


def test_files_that_are_not_a_runs_are_left_alone():
    Path("results.jsonl").write_text("mine")
    with pytest.raises(UsageError, match="is not a run"):
        evaluate(FakeModel(), ROWS, out=".")
    Path("run.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="format 2; upgrade abreast"):
        evaluate(FakeModel(), ROWS, out=".")
    assert Path("results.jsonl").read_text() == "mine"


def test_settings_with_numbers_as_keys_are_recorded_and_resume():
    settings = {
        "logit_bias": {70: 100, 8: -1},
        "chat_template_kwargs": {"names": {2: "b", 10: "a"}},
    }
    model = FakeModel()
    run = evaluate(model, ROWS, out="run", **settings)
    assert model.requests[0].sampling.logit_bias == {70: 100, 8: -1}
    assert run.request(next(run.rows()), 0).sampling == model.requests[0].sampling
    settings["logit_bias"] = {8: -1, 70: 100}
    assert evaluate(model, ROWS, out="run", **settings).summary.reused == len(ROWS)
    with pytest.raises(UsageError, match="logit_bias was"):
        evaluate(model, ROWS, out="run", **settings | {"logit_bias": {70: 100}})
