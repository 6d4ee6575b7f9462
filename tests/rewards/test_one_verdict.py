"""`eval`, `grade`, every reward route and each trainer's function give a reply the same score."""

import asyncio
from types import MethodType, SimpleNamespace

import pytest

from abreast import Score, aevaluate, agrade, trl_reward
from abreast.data import lone_choices
from abreast.rewards import verl_reward
from tests.fakes.model import FakeModel, prompt_text

TEMPLATE = "<|im_start|>user\nWhat is it?<|im_end|>\n<|im_start|>assistant\n"
EOS, BUDGET = "<|im_end|>", 48

# A label, a reply, whether the prompt opens reasoning, and the score. Long replies are cut off.
CASES = [
    ("5", "Let me think. First 2+3 is 5", False, 1),
    ("5", "Let me think about it a while. So first 2+3 is 5, and", False, 0),
    ("5", "The answer is 5. Now let me check that once more, to be sure", False, 1),
    ("x+1", "Answer: x+1", False, 1),
    ("Paris", "Paris", False, 1),
    ("5", r"\boxed{4} or \boxed{5}", False, 0),
    ("5", r"<think>Perhaps \boxed{5}", False, 0),
    ("5", r"Perhaps \boxed{5}", True, 0),
    ("5", r"Perhaps \boxed{4}</think>It is 5.", True, 1),
    ("AC", "Answer: A, C", False, 1),
]


class Policy(FakeModel):
    def __init__(self, reply, opening):
        super().__init__(lambda request: reply)
        self._opening = opening

    async def tokenize(self, request):
        return list((prompt_text(request) + self._opening * bool(request.messages)).encode())


def trl_keywords(opening):
    """What GRPOTrainer passes beside the columns. Its tokens are bytes, and 0 is its EOS."""
    tokenizer = SimpleNamespace(
        chat_template="...",
        apply_chat_template=lambda turns, **options: TEMPLATE + opening,
        decode=lambda ids, skip_special_tokens: bytes(ids).decode().replace("\0", EOS),
    )
    trainer = SimpleNamespace(
        processing_class=tokenizer, max_completion_length=BUDGET, eos_token_ids=[0]
    )
    return {"log_metric": MethodType(print, trainer)}


async def test_every_way_to_grade_agrees(stage, serve, tmp_path):
    server, graded = await serve("auto"), {}

    async def post(path, body):
        return (await stage.call(server, path, body))[1]

    for label, reply, opens, _ in CASES:
        opening = "<think>\n" * opens
        prompt, text = TEMPLATE + opening, reply[:BUDGET]
        reason, end = ("length", "") if len(reply) > BUDGET else ("stop", EOS)
        item = {"prompt": prompt, "response": text, "label": label, "finish_reason": reason}

        rows = [{"prompt": "What is it?", "answer": label}]
        policy, chat = Policy(reply, opening), [{"role": "user", "content": "What is it?"}]
        query = {"query": [prompt + text + end], "prompts": [prompt], "labels": [label]}
        trl = await asyncio.to_thread(
            trl_reward(server.url),
            prompts=[chat],
            completions=[[{"role": "assistant", "content": text}]],
            completion_ids=[[*text.encode(), *[0] * bool(end)]],
            answer=[label],
            **trl_keywords(opening),
        )
        extra, options = {"finish_reason": reason}, {"url": server.url, "opens_reasoning": opens}
        verl = await asyncio.to_thread(verl_reward, "set", text, label, extra, **options)
        out = tmp_path / str(len(graded))
        run = await aevaluate(policy, rows, grader=server.grader, max_tokens=BUDGET, out=out / "a")
        graded[reply] = {
            run.score,
            (await agrade([item], grader=server.grader, out=out / "b")).score,
            (await post("/reward", item))["score"],
            await post("/reward/slime", {"prompt": prompt, "response": text + end, "label": label}),
            (await post("/get_reward", query))["rewards"],
            *trl,
            verl["score"],
        }
    assert graded == {reply: {score} for _, reply, _, score in CASES}


@pytest.mark.parametrize(
    ("columns", "label", "reply", "score"),
    [
        ({"A": "red", "B": "blue", "C": "green"}, "B", "blue", 1),
        ({"A": "red", "B": "blue", "C": "green"}, "blue", "Answer: B", 1),
        ({"(A)": "red", "(B)": "blue"}, "blue", "Answer: A", 0),
        ({"option_a": "red", "option_b": "blue"}, 1, "Answer: B", 1),
        ({"endings": ["red", "blue", "green"]}, "2", "Answer: C", 1),
        ({"reward_model": {"choices": ["red", "blue"]}}, 1, "Answer: B", 1),
        ({"a": 3, "b": 4}, "7", "Answer: 7", 1),
        ({"status": "truncated"}, "18", "So far 18", 0),
    ],
)
async def test_every_way_reads_columns_alike(stage, serve, tmp_path, columns, label, reply, score):
    server = await serve("auto")
    item = {"prompt": "?", "response": reply, "label": label} | columns
    lists = {name: [cell] for name, cell in columns.items()}
    trl = await asyncio.to_thread(trl_reward(server.url), ["?"], [reply], label=[label], **lists)
    verl = await asyncio.to_thread(verl_reward, "set", reply, label, columns, url=server.url)
    assert [
        (await agrade([item], grader=server.grader, out=tmp_path)).score,
        (await stage.call(server, "/reward", item))[1]["score"],
        (await stage.call(server, "/reward/slime", item))[1],
        *trl,
        verl["score"],
    ] == [score] * 5


NUMBERS = {"options": ["3", "1/2", "7"]}
WITH_OPTIONS = [
    (NUMBERS, "B", r"\boxed{1/2}", 1),
    (NUMBERS, "1/2", r"\boxed{B}", 1),
    (NUMBERS, 1, r"\boxed{B}", 1),
    (NUMBERS, "1/2", r"\boxed{1/2}", 1),
    (NUMBERS, "B", r"\boxed{3}", 0),
    (NUMBERS, "1/2", r"\boxed{A}", 0),
    (NUMBERS, "B", r"\boxed{1/2} or \boxed{A}", 0),
    ({"A": "red", "B": "blue"}, "blue", r"\boxed{B}", 1),
    ({"choices": ["red", "blue"]}, "B", r"\boxed{blue}", 1),
    ({"choices": ["B", "A"]}, "A", r"\boxed{B}", 0),
]


@pytest.mark.parametrize("grader", ["exact", "math", "math-strict"])
async def test_an_option_is_right_by_its_letter_or_its_text(stage, serve, tmp_path, grader):
    server = await serve(grader)
    for number, (columns, label, reply, score) in enumerate(WITH_OPTIONS):
        item = {"prompt": "?", "response": reply, "label": label} | columns
        run = await agrade([item], grader=server.grader, out=tmp_path / str(number))
        reward = (await stage.call(server, "/reward", item))[1]["score"]
        verl = await asyncio.to_thread(verl_reward, "set", reply, label, columns, url=server.url)
        assert [run.score, reward, verl["score"]] == [score] * 3, item


CHANGES = ["20% increase", "20% decrease", "no change"]


@pytest.mark.parametrize(
    ("grader", "options", "reply", "paid"),
    [
        ("math", ["3", "1/2"], "The answer is 0.5", "B"),
        ("math", ["3", "1/2"], r"\boxed{A} or \boxed{0.5}", ""),
        ("math", ["3", "1/2"], r"\boxed{B} or \boxed{0.5}", "B"),
        ("math", ["30", "45"], r"\boxed{135} or \boxed{B}", ""),
        ("choice", ["30", "45"], "Answer: B or 135", ""),
        ("choice", ["30", "45"], "The answer is 45, or maybe 46.", ""),
        ("choice", ["30", "45"], "Answer: B) 45, or 0.75 hours", "B"),
        ("choice", ["30", "45"], "Answer: B\n\nThe roots are 45 or -2.", "B"),
        ("choice", ["3", "1/3"], "The answer is B, or 0.33.", "B"),
        ("choice", ["3", r"\sqrt{2}"], "The answer is B, or 1.41.", "B"),
        ("math", ["3", "4"], r"\boxed{4} or \boxed{5}", ""),
        ("math", ["3", "4"], r"\boxed{4 \sqrt{3}}", ""),
        ("math", ["x", "2x"], r"\boxed{-x}", ""),
        ("math", ["5", "10", "13"], r"\boxed{AC \approx 13}", "C"),
        ("math", ["5", "10", "13"], "Answer: $A$ = 13", "C"),
        ("math", ["5", "10", "13"], "Angle B is right.\n\nThe answer is 13.", "C"),
        ("math", ["AB", "BC", "CD"], "The answer is BC.", "B"),
        ("math", ["Yes", "No"], "So the value is No.", "B"),
        ("math-strict", ["red", "O"], r"\boxed{O}", "B"),
        ("choice", ["AB", "BC", "CD"], "The answer is BC.", "B"),
        ("choice", ["4", r"4 \sqrt { 3 }"], r"The answer is $4 \sqrt{3}$.", "B"),
        ("choice", ["30", "45"], "The answer is 30 or 135 or (B)", ""),
        ("choice", ["30", "45"], "The answer is 30 or **45**", ""),
        ("choice", ["4", "5"], "Answer: 4 million", ""),
        ("choice", ["$5", "$10"], "The answer is -$5.", ""),
        ("math", ["30", "60"], "Answer: B or 30", ""),
        ("math", ["30", "60"], "B) 60\n\nWe start from 30.", "B"),
        ("math", ["30", "60"], "Answer: 30 + 30 = 60", "B"),
        ("math", CHANGES, "Answer: 20% decrease", "B"),
        ("math", CHANGES, "So it falls by 20%.", ""),
        ("math", ["1", "e", "0", "e^2", "2e"], r"\boxed{e}", "B"),
        ("choice", ["2a", "a"], "Answer: a", "B"),
        ("exact", ["Yes", "No"], "Yes, the bar is higher.", "A"),
        ("exact", ["A. Paris", "B. Lyon"], "B. Lyon", "B"),
        ("exact", ["Paris", "Lyon"], "Answer: Paris Hilton", ""),
    ],
)
async def test_a_reply_is_paid_for_one_option_at_most(stage, serve, grader, options, reply, paid):
    letters = "ABCDE"[: len(options)]
    items = [{"response": reply, "label": letter, "options": options} for letter in letters]
    results = (await stage.call(await serve(grader), "/reward", {"items": items}))[1]["results"]
    assert [result["score"] for result in results] == [letter in paid for letter in letters]


@pytest.mark.parametrize(
    ("options", "label", "warns"),
    [
        (["3", "1/2"], "7", False),
        ("fast", "7", False),
        (["", ""], 1, False),
        (["$1$", "$2$", "$3$"], 1, True),
        (["2 cm", "3 cm", "4 cm"], 2, True),
    ],
)
async def test_a_label_may_be_a_value_beside_options(
    stage, serve, monkeypatch, options, label, warns
):
    monkeypatch.setattr(lone_choices, "_warn_once", (warnings := []).append)
    server = await serve("math")
    item = {"response": f"The answer is {label}", "label": label, "options": options}
    assert (await stage.call(server, "/reward", item))[1]["score"] == 1
    extra = {"options": options}
    verl = await asyncio.to_thread(verl_reward, "", item["response"], label, extra, url=server.url)
    assert (verl["score"], bool(warnings)) == (1, warns)


@pytest.mark.parametrize(
    ("extra", "label", "reply", "score"),
    [
        ({"options": ["red", "blue"]}, "B", "blue", 1),
        ({"choices": ["red", "blue"]}, "blue", "Answer: B", 1),
        ({"A": "red", "B": "blue"}, 1, "Answer: A", 0),
        ({"options": {"seed": 3, "mode": "easy"}}, "7", "Answer: 7", 1),
    ],
)
async def test_grade_reads_verls_extra_info_as_its_reward_does(
    serve, tmp_path, extra, label, reply, score
):
    server = await serve("auto")
    row = {"prompt": "?", "reward_model": {"ground_truth": label}, "extra_info": extra}
    run = await agrade([row | {"response": reply}], grader=server.grader, out=tmp_path)
    verl = await asyncio.to_thread(verl_reward, "set", reply, label, extra, url=server.url)
    assert [run.score, verl["score"]] == [score] * 2


async def test_options_in_extra_info_have_the_limit_of_any_choices(stage, serve):
    item = {"response": "B", "label": "B", "extra_info": {"options": ["x" * 100_000, "y"]}}
    status, body = (await stage.call(await serve("choice"), "/reward", item))[:2]
    assert status == 400 and "100,000" in str(body)


async def test_columns_that_the_label_does_not_fit_are_no_choices(stage, serve):
    item = {"response": "Answer: 7", "label": "7", "A": "3", "B": "4"}
    assert (await stage.call(await serve("auto"), "/reward", item))[1]["score"] == 1


class CutGrader:
    name, fingerprint, slots = "cut", None, 1

    async def grade(self, row, response):
        return Score(response.cut)

    async def aclose(self):
        pass


@pytest.mark.parametrize(
    ("path", "fields", "is_cut"),
    [
        ("/reward", {"finish_reason": {"type": "length"}}, True),
        ("/reward", {"stop_reason": "max_tokens"}, True),
        ("/reward", {"truncated": True}, True),
        ("/reward", {"status": "truncated"}, True),
        ("/reward", {"truncated": True, "finish_reason": "stop"}, False),
        ("/reward", {"prompt": TEMPLATE}, False),
        ("/reward?end_tokens=kept", {}, True),
        ("/reward/slime", {"prompt": "Plain text"}, False),
        ("/reward/slime", {"prompt": TEMPLATE}, True),
        ("/reward/slime", {"prompt": TEMPLATE, "status": "completed"}, False),
        ("/reward/slime", {"prompt": TEMPLATE, "truncated": False}, False),
        ("/reward/slime", {"prompt": TEMPLATE, "status": "pending", "finish_reason": None}, True),
        ("/reward/slime?end_tokens=skipped", {"prompt": TEMPLATE}, False),
        ("/reward/slime?end_tokens=kept", {"response": "5</s>"}, False),
    ],
)
async def test_each_way_to_tell_truncation(stage, serve, path, fields, is_cut):
    _, reply = await stage.call(await serve(CutGrader()), path, {"response": "5"} | fields)
    assert (reply["score"] if isinstance(reply, dict) else reply) == is_cut


async def test_trl_without_a_trainer_takes_the_budget_as_an_option(serve):
    reward = trl_reward((await serve(CutGrader())).url, max_tokens=2)
    call = {"prompts": ["?"] * 2, "completions": ["a", "ab"], "completion_ids": [[5], [5, 6]]}
    assert await asyncio.to_thread(reward, **call) == [0, 1]


async def test_trl_gets_back_the_markers_that_it_skipped(serve):
    reward = trl_reward((await serve("exact")).url)
    ids = [list(b"<|channel>thought\nLyon<channel|>Paris\0")]
    call = {"prompts": ["?"], "completions": ["thought\nLyonParis"], "completion_ids": ids}
    assert await asyncio.to_thread(reward, **call, answer=["Paris"], **trl_keywords("")) == [1]
