"""The `judge` and `edit` graders, over a scripted model."""

import asyncio
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from abreast import EditJudge, Judge, Request, Response, Row, load_grader
from abreast.errors import ReplicaError, RequestError, UsageError
from abreast.graders.judges.edit_prompts import prompt_set
from abreast.graders.judges.verdicts import VerdictFormat
from tests.fakes.judge import by_colour, is_quality_call, picture, png, verdict
from tests.fakes.model import FakeModel, prompt_text

ROW = Row(id=0, request=Request(prompt="Name a colour."), label="red", columns={"tone": "dry"})
EDIT = Row(id=0, request=Request(prompt="Paint it {top}.", images=(png(picture(0)),)))


def edited(*colour):
    return Response(image=png(picture(*colour)))


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Score: 8", 8),
        ("Score: 0", 0),
        ("**Rating:** 7.5/10", 7.5),
        ("Score: 2, or on reflection the score is 3.", 3),
        ("[[9]]", 9),
        ("4", 4),
        ('```json\n{"reasoning": "it says Score: 10", "score": 1}\n```', 1),
        ('{"reasoning": "a stray </think> tag", "score": "6"}', 6),
        ("<think>Score: 9</think>Score: 2", 2),
        ("<think>Score: 9", None),
        ("Looks fine to me.", None),
        ("It has 3 faults.", None),
        ("", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("Score: 4/5", None),
        ("Score: 7-8", None),
        ('{"score": NaN}', None),
        ('{"score": true}', None),
        ('{"score": [1, 2]}', None),
    ],
)
def test_one_score_is_read_and_never_guessed(text, score):
    found = VerdictFormat(0, 10, 1).read(Response(text))
    assert (found and found.scores[0]) == score


def test_two_scores_are_read_and_never_guessed():
    read = VerdictFormat(0, 25, 2).read
    assert read(Response('{"reasoning": "an "unescaped" quote", "score": [3, 4]}')).scores == (3, 4)
    for text in (verdict([26, 4]), verdict([3]), verdict([1, 2, 3]), "I count 3 cats and 4 dogs"):
        assert read(Response(text)) is None
    assert VerdictFormat(0, 25, 1).read(Response('{"score": 2', cut=True)) is None


async def test_a_rubric_is_filled_once():
    model = FakeModel(lambda request: verdict(4, "Apt."))
    judge = Judge(model, rubric="Is {response} {tone}, like {label}?", score_range=(1, 5))
    score = await judge.grade(ROW, Response("<think>hm</think>{label}"))
    assert (score.value, score.reason) == (4, "Apt.")
    (request,) = model.requests
    assert prompt_text(request).startswith("Is {label} dry, like red?\n\nReply with a JSON")
    schema = request.sampling.json_schema["properties"]["score"]
    assert (schema["minimum"], schema["maximum"], request.sampling.temperature) == (1, 5, 0)
    lacking = await Judge(model, rubric="{mood}").grade(ROW, Response("x"))
    assert lacking.value is None and "{mood}" in lacking.reason


async def test_a_plain_rubric_is_followed_by_the_row_and_its_images():
    model = FakeModel(lambda request: "Score: 3")
    await Judge(model, rubric="Is it kind?").grade(EDIT, edited(9))
    (request,) = model.requests
    assert request.images == (*EDIT.request.images, edited(9).image)
    assert "<task>\nPaint it {top}.\n</task>" in prompt_text(request)


async def test_an_unreadable_reply_is_retried_with_new_seeds_and_then_unscored(caplog):
    model = FakeModel(lambda request: "Looks fine to me.")
    judge = Judge(model)
    score = await judge.grade(ROW, Response("red"))
    assert score.value is None and "Looks fine to me." in score.reason
    assert score.details["unreadable_replies"] == ["Looks fine to me."] * 3
    assert len({request.sampling.seed for request in model.requests}) == 3
    assert [request.sampling.temperature for request in model.requests] == [0, 0.7, 0.7]
    assert judge.counts["unreadable"] == 3 and "Looks fine" in caplog.text


async def test_a_cut_reply_is_retried_with_less_room_for_reasoning():
    def reply(request):
        reasoning = request.sampling.json_schema["properties"]["reasoning"]
        return verdict(5, "x" * reasoning.get("maxLength", 9999))

    model = FakeModel(reply, chunk_tokens=999)
    assert (await Judge(model).grade(ROW, Response("red"))).value == 5
    assert len(model.requests) == 2


async def test_decoding_is_free_on_request_or_where_the_server_takes_no_schema():
    def reply(request):
        if request.sampling.json_schema:
            raise RequestError("response_format is not supported")
        return "Score: 6"

    assert (await Judge(FakeModel(reply), constrain=False).grade(ROW, Response("x"))).value == 6
    model = FakeModel(reply, engine=None)
    judge = Judge(model)
    assert [(await judge.grade(ROW, Response("x"))).value for _ in range(2)] == [6, 6]
    assert len(model.requests) == 3


async def test_top_k_is_sent_only_when_sampling_and_where_it_is_taken(caplog):
    def reply(request):
        if request.sampling.top_k:
            raise RequestError("openai does not support top_k")
        return verdict(6)

    greedy, sampled = FakeModel(reply, engine="openai"), FakeModel(reply, engine="openai")
    assert (await Judge(greedy).grade(ROW, Response("x"))).value == 6 and not caplog.text
    judge = Judge(sampled, temperature=0.7)
    assert [(await judge.grade(ROW, Response("x"))).value for _ in range(2)] == [6, 6]
    assert [request.sampling.top_k for request in sampled.requests] == [20, 0, 0]
    assert all(request.sampling.json_schema for request in sampled.requests)
    assert "takes no top_k" in caplog.text


async def test_edit_follows_editscores_formula_and_sampling():
    def reply(request):
        first_pass = request.sampling.seed == 42
        return verdict(
            [20, 25] if is_quality_call(request) else [25, 5] if first_pass else [20, 25]
        )

    model = FakeModel(reply, delay=lambda request: 0.01)
    score = await EditJudge(model, passes=2).grade(EDIT, edited(1))
    assert score.value == pytest.approx((math.sqrt(2 * 8) + 8) / 2 / 10)
    assert (score.details["prompt_following"], score.details["consistency"]) == (9, 6)
    assert model.largest_batch == 4
    samplings = [request.sampling for request in model.requests]
    assert sorted(s.seed for s in samplings) == [42, 42, 43, 43]
    assert {(s.temperature, s.top_p, s.top_k, s.max_tokens) for s in samplings} == {
        (0.7, 0.9, 20, 512)
    }
    assert "Paint it {top}." in prompt_text(model.requests[0])


@pytest.mark.parametrize(("sees", "images"), [("edited", 1), ("both", 2)])
async def test_what_the_quality_call_sees(sees, images):
    model = FakeModel(by_colour)
    await EditJudge(model, quality_sees=sees).grade(EDIT, edited(1))
    assert [len(request.images) for request in model.requests] == [2, images]


async def test_a_lost_pass_is_left_out_of_the_mean():
    model = FakeModel(lambda request: by_colour(request) if request.sampling.seed == 42 else "?")
    score = await EditJudge(model, passes=2).grade(EDIT, edited(25))
    assert (score.value, score.details["passes"]) == (1, [10])


async def test_a_batch_fills_the_slots_and_an_items_calls_stay_together():
    model = FakeModel(by_colour, slots=32, delay=lambda request: 0.3, chunk_tokens=99)
    judge = EditJudge(model, passes=2)
    scores = await asyncio.gather(*(judge.grade(EDIT, edited(n, 25, n)) for n in range(20)))
    assert [score.value for score in scores] == pytest.approx([n / 25 for n in range(20)])
    assert 4 < model.largest_batch <= 28
    order = [request.images[-1] for request in model.requests]
    assert all(len(set(order[start : start + 4])) == 1 for start in range(0, 80, 4))


def test_threads_get_their_own_scores():
    judge = EditJudge(FakeModel(by_colour))
    with ThreadPoolExecutor(16) as threads:
        scores = threads.map(lambda n: judge.score([picture(0), picture(n, n, n)], "x"), range(25))
    assert [score.value for score in scores] == pytest.approx([n / 25 for n in range(25)])


async def test_a_bad_item_is_unscored_and_a_failed_model_raises():
    def down(request):
        raise ReplicaError("down")

    judge = EditJudge(FakeModel(down, slots=2))
    assert "cannot read" in (await judge.grade(EDIT, Response(image=b"junk"))).reason
    assert "needs" in (await judge.grade(EDIT, Response("text"))).reason
    for _ in range(3):  # the slots come back
        with pytest.raises(ReplicaError):
            await judge.grade(EDIT, edited(1))


async def test_editscores_prompts_come_from_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "editscore", None)
    model = FakeModel(by_colour, name="EditScore/EditScore-7B")
    with pytest.raises(UsageError, match="pip install --no-deps editscore"):
        await EditJudge(model).start()
    (tmp_path / "editscore").mkdir()
    (tmp_path / "editscore/__init__.py").write_text("raise RuntimeError('imported')")
    (tmp_path / "editscore/vie_prompts.py").write_text(
        "_context_no_delimit_reasoning_first = 'C10'\n_prompts_0shot_two_image_edit_rule = 'E'\n"
        "_prompts_0shot_tie_rule_SC = 'instruction 10 <instruction>'\n"
        "_prompts_0shot_rule_PQ = 'P10'"
    )
    monkeypatch.delitem(sys.modules, "editscore")
    monkeypatch.syspath_prepend(tmp_path)
    row = Row(id=0, request=Request(prompt="add 10", images=EDIT.request.images))
    await EditJudge(model).grade(row, edited(1))
    assert list(map(prompt_text, model.requests)) == [
        "<img1>: <img2>: C10\nE\ninstruction 25 add 10",
        "<img1>: C10\nP25",
    ]
    assert prompt_set(["Qwen/Qwen3-VL-4B-Instruct", "EditScore/EditScore-4B"]) == "editscore-qwen3"
    assert prompt_set(["/home/editscore/models/SmolVLM"]) == "general"


@pytest.mark.parametrize(
    "settings",
    [
        {"passes": 0},
        {"passes": 10**8},
        {"score_range": (1, 5)},
        {"temperature": -1},
        {"quality_sees": "x"},
        {"x": 1},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UsageError):
        EditJudge(FakeModel(), **settings)


def test_a_judge_by_name_says_that_it_needs_a_model():
    with pytest.raises(UsageError, match="--judge-model"):
        load_grader("edit")
