import json
import random

import pytest

import abreast
from abreast import Judge, Score, UsageError
from abreast.runs.results import wording
from abreast.runs.results.stats import RunningMean
from tests.fakes.model import FakeModel, prompt_text


def bits(response):
    """Each digit of the response is the verdict on one sub-item."""
    verdicts = [digit == "1" for digit in response]
    metrics = {"all": all(verdicts), "items": verdicts, "length": len(response)}
    return Score(all(verdicts), metrics=metrics)


def test_metrics_are_averaged_over_rows_or_pooled_over_sub_items():
    run = abreast.grade([{"response": text} for text in ("1", "1000", "110")], grader=bits)
    metrics = json.loads((run.path / "summary.json").read_text())["metrics"]
    assert {name: found["score"] for name, found in metrics.items()} == pytest.approx(
        {"all": 1 / 3, "items": 4 / 8, "length": 8 / 3}
    )
    # The ratio estimator's error: the rows' hits differ by 0.5, -1 and 0.5 from half their items.
    assert metrics["items"]["stderr"] == pytest.approx((3 / 2 * 1.5) ** 0.5 / 8)
    assert metrics["all"]["interval"] == list(run.summary.interval)
    assert next(run.results()).metrics == {"all": 1, "items": (1,), "length": 1}
    shown = dict(wording.facts(run.summary))
    assert shown["items"].startswith("50.0% ± 18.8%")
    assert shown["length"].startswith("2.667 ± ")


def test_a_row_weighs_the_same_however_many_of_its_samples_were_scored():
    rows = [{"responses": ["11", "11"]}, {"responses": ["00", None]}]
    assert abreast.grade(rows, grader=bits).summary.metrics["items"].score == 0.5


def test_a_function_gives_metrics_in_a_dict_and_a_bad_one_is_the_graders_error():
    def grader(response):
        if response == "nan":
            return Score(1, metrics={"x": [float("nan")]})
        return {"score": 1, "metrics": {"x": 2} if response == "a" else "some text"}

    run = abreast.grade([{"response": text} for text in ("a", "b", "nan")], grader=grader)
    assert dict(wording.facts(run.summary))["x"] == "2, on 1 row"
    assert [result.score for result in run.results()] == [1, 1, None]


def test_a_pooled_interval_covers_the_truth_when_items_of_a_row_are_alike():
    rng, covered = random.Random(0), 0
    for _ in range(500):
        mean = RunningMean()
        for _ in range(60):
            chance, items = rng.betavariate(0.7, 0.3), rng.randint(1, 6)
            mean.add(sum(rng.random() < chance for _ in range(items)) / items, items)
        low, high = mean.estimate().interval
        covered += low <= 0.7 <= high
    assert 460 <= covered <= 490


@pytest.mark.parametrize("scores", [(5, 5, 2), (1, 1, 4), (1, 1, 1), (5, 5, 5)])
def test_a_judges_interval_stays_within_its_scale(scores):
    model = FakeModel(lambda request: "Score: " + prompt_text(request)[0])
    judge = Judge(model, rubric="{response}", score_range=(1, 5))
    rows = [{"response": str(score), "kind": "k"} for score in scores]
    summary = abreast.grade(rows, grader=judge, by="kind").summary
    for low, high in (summary.interval, summary.by["kind"]["k"].interval):
        assert 1 <= low <= summary.score <= high <= 5 and low < high


def test_pass_at_any_k():
    rows = [{"responses": list("xyyyyy"), "answer": "x"}]
    run = abreast.grade(rows, pass_at=5)
    assert run.summary.pass_at[5].score == pytest.approx(5 / 6)
    assert abreast.grade(run, pass_at=[3]).summary.pass_at[3].score == pytest.approx(1 / 2)
    assert "no pass@k" in abreast.grade(run, grader=lambda response: 0.5).summary.notes[-1]
    with pytest.raises(UsageError, match="pass@7 needs 7 or more samples"):
        abreast.grade(run, pass_at=7)
    with pytest.raises(UsageError, match="--samples 5"):
        abreast.evaluate(object(), [{"prompt": "q", "answer": "x"}], pass_at=5)


def test_a_tasks_own_k_is_skipped_when_there_are_too_few_samples(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "x", "answer": "x"}')
    (tmp_path / "task.yaml").write_text("source: rows.jsonl\nsamples: 9\npass_at: [0, 3, 9]")
    run = abreast.evaluate(FakeModel(), "task.yaml", samples=4)
    assert list(abreast.grade(run).summary.pass_at) == [1, 2, 3, 4]
