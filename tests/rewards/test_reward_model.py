"""`reward-model` in each command and on each route, over one real engine."""

import json

import pytest

from abreast import RewardModel, Row, blocking
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.judge_flags import JudgeFlags
from abreast.cli.reward_flags import RewardFlags
from abreast.engine import Engine
from abreast.engine_settings import EngineSettings
from abreast.model import Request
from abreast.row import Response
from abreast.server.settings import ServerSettings
from tests.engine.test_reward_models import reference_scores, save_reward_model
from tests.fakes.command import abreast
from tests.fakes.model import FakeModel

TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it?"}]
ANSWER = {"role": "assistant", "content": "Yes."}
CHATML = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nIs it?<|im_end|>\n"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_reward_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder):
    small = {"device": "cpu", "dtype": "float32", "max_context": 256, "threads": 1}
    engine = Engine(EngineSettings(model=folder, **small))
    yield engine
    blocking.run(engine.aclose())


@pytest.fixture(scope="module")
def expected(folder):
    return pytest.approx(reference_scores(folder, [[*TURNS, ANSWER]]).item(), abs=1e-4)


async def test_every_route_gives_the_models_score(stage, serve, engine, expected, monkeypatch):
    monkeypatch.setattr(engine, "aclose", FakeModel().aclose)  # the module's other tests need it
    server = await serve(RewardModel(engine))
    items = [{"prompt": TURNS, "response": text} for text in ("<think>Hm.</think>Yes.", "a" * 300)]
    whole, long = (await stage.call(server, "/reward", {"items": items}))[1]["results"]
    assert whole["score"] == expected
    assert (long["score"], "no room in the context" in long["reason"]) == (None, True)
    slime = {"prompt": CHATML, "response": "Yes.<|im_end|>", "label": None}
    assert (await stage.call(server, "/reward/slime", slime))[1] == expected
    openrlhf = {"query": [f"{CHATML}Yes.<|im_end|>"], "prompts": [CHATML], "labels": [None]}
    assert (await stage.call(server, "/get_reward", openrlhf))[1]["rewards"] == expected
    assert (await abreast("check", server.url)).status == 0


@pytest.mark.parametrize(
    "prompt",
    [
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nIs it?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Is it?<｜Assistant｜><think>\n",  # noqa: RUF001
        "<|system|>\nBe brief.<|end|>\n<|user|>\nIs it?<|end|>\n<|assistant|>\n",
    ],
)
async def test_a_prompt_in_the_policys_template_is_read_as_its_turns(engine, expected, prompt):
    row = Row(id=0, request=Request(prompt=prompt))
    assert (await RewardModel(engine).grade(row, Response("Yes."))).value == expected


async def test_an_episode_is_read_with_all_its_turns(engine, folder):
    turns = [*TURNS, {"role": "assistant", "content": "No."}, TURNS[1], ANSWER]
    row = Row(id=0, request=Request(messages=TURNS))
    score = await RewardModel(engine).grade(row, Response("Yes.", transcript=tuple(turns)))
    assert score.value == pytest.approx(reference_scores(folder, [turns]).item(), abs=1e-4)


async def test_a_prompt_in_an_unknown_template_is_not_scored(engine):
    row = Row(id=0, request=Request(prompt="<s>[INST] Is it? [/INST]"))
    score = await RewardModel(engine).grade(row, Response("Yes."))
    assert (score.value, "send its messages" in score.reason) == (None, True)


async def test_eval_and_grade_take_it_as_the_judge(stage, engine, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judge, policy = await stage.serve(engine), await stage.serve(FakeModel(lambda _: "Yes."))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": TURNS, "response": "Yes."}))
    flags = "--grader", "reward-model", "--judge-url", judge.url
    for out, command in {"a": ["grade"], "b": ["eval", "fake", "--url", policy.url]}.items():
        ended = await abreast(*command, "rows.jsonl", *flags, "--out", out)
        assert ended.status == 0, ended.err
        assert json.loads((tmp_path / out / "summary.json").read_text())["score"] == expected

    refused = {
        "needs a model": ["grade", "rows.jsonl", *flags[:2]],
        "fake is not a reward model": ["grade", "rows.jsonl", *flags[:3], policy.url],
        "use the reward-model grader, not judge": ["grade", "rows.jsonl", *flags[2:]],
        "no effect on a reward model": ["grade", "rows.jsonl", *flags, "--passes", "2"],
        "cannot generate text": [
            "generate",
            judge.ready_info().name,
            "rows.jsonl",
            "--url",
            judge.url,
        ],
    }
    for message, command in refused.items():
        ended = await abreast(*command)
        assert (ended.status, message in " ".join(ended.err.split())) == (2, True), ended.err


def test_serve_scores_with_its_model():
    flags = RewardFlags(reward="reward-model")
    service = flags.service("a/model", ServerSettings(), FleetFlags(), JudgeFlags())
    assert (service.grader.name, service.grader.model) == ("reward-model", service.fleet)
