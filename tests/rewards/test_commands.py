"""`serve --reward`, `--config`, `check` and the judge flags, run as a user runs them."""

import asyncio
import json
import pickle
import re
import sys

import pytest
from aiohttp import web

from abreast import Judge, UsageError
from abreast.cli import editscore_config, main
from abreast.cli import serve as serve_command
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.judge_flags import share_devices
from abreast.graders.registry import BUILTIN, WITH_MODEL
from tests.fakes.judge import editscore_body, picture, verdict
from tests.fakes.model import FakeModel
from tests.runs.results.test_pairwise import write_pairs

EDITSCORE = """
server:
  hosts: [{hosts}]
  worker_base_port: 18888
  proxy_port: 23456
reward:
  backbone: qwen25vl_vllm
  model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
  lora_path: {lora}
  score_range: 25
  tensor_parallel_size: 2
  max_num_seqs: 64
  max_model_len: 1536
  max_num_batched_tokens: 98304
  num_pass: 4
  seed: 7
  temperature: 0.6
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "editscore", None)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def planned(run, monkeypatch):
    """Gives the service that `abreast serve` would run, and what the command said."""
    services = []

    async def keep(service, stop):
        services.append(service)

    monkeypatch.setattr(serve_command, "_serve", keep)
    monkeypatch.setattr(serve_command.signal, "signal", lambda *_: None)

    def planned(*arguments):
        status, said = run("serve", *arguments)
        assert status == 0, said
        return services.pop(), said

    return planned


def editscore_file(folder, hosts="127.0.0.1", lora="adapters/mine"):
    path = folder / f"{len(list(folder.iterdir()))}.yml"
    path.write_text(EDITSCORE.format(hosts=hosts, lora=lora))
    return path


async def judge_server(stage, score):
    async def script(http, body):
        choice = {"message": {"content": verdict(score)}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    return await stage.engine(script=script)


@pytest.mark.parametrize("has_vllm", [False, True])
def test_editscores_file_is_accepted(planned, tmp_path, monkeypatch, has_vllm):
    monkeypatch.setattr(editscore_config, "_has_vllm", lambda: has_vllm)
    service, said = planned("--config", editscore_file(tmp_path), "--passes", 2)
    fleet, judge = service.fleet.settings, service.grader.settings
    assert (service.settings.host, service.settings.port) == ("127.0.0.1", 23456)
    assert (fleet.model[:4], fleet.lora, fleet.max_context) == ("Qwen", "adapters/mine", 1536)
    assert (judge.passes, judge.seed, judge.temperature, judge.quality_sees) == (2, 7, 0.6, "both")
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 98304}
    wanted = ("vllm", 2, sizes) if has_vllm else ("builtin", 1, {})
    assert (fleet.engine, fleet.tensor_parallel, fleet.engine_args) == wanted
    assert ("vLLM is not installed" in said) != has_vllm and "abreast's prompts" in said


def test_messages_name_no_auth_ray_and_the_missing_package(run, planned, tmp_path):
    cluster = editscore_file(tmp_path, "node-a, node-b")
    status, said = run("serve", "--config", cluster)
    assert status == 2 and "sends no key" in said and "--no-auth" in said
    service, said = planned("--config", cluster, "--no-auth")
    assert service.settings.host == "0.0.0.0" and "give --ray" in said
    service, said = planned("--config", cluster, "--no-auth", "--ray")
    assert service.fleet.settings.ray_nodes == ("node-a", "node-b") and "--ray" not in said
    assert "will get 401" in planned("--config", cluster, "--api-key", "k")[1]
    status, said = run("serve", "--config", editscore_file(tmp_path, lora="EditScore/EditScore-7B"))
    assert status == 2 and "pip install --no-deps editscore" in said


def test_fleet_flags_without_a_model_are_named(planned):
    assert (
        "--ray, --replicas: no effect" in planned("--reward", "math", "--replicas", 2, "--ray")[1]
    )


def test_a_file_of_flags(planned, run, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("model: m\nreward: exact\nno-auth: true\nport: 1\nengine_arg: {slots: 3}")
    service, _ = planned("--config", path, "--port", 2)
    assert (service.settings.port, service.settings.no_auth) == (2, True)
    assert (service.grader.name, service.fleet.settings.engine_args) == ("exact", {"slots": 3})
    (wrong := tmp_path / "wrong.yaml").write_text("prot: 1")
    assert run("serve", "--config", wrong)[0] == 2


@pytest.mark.parametrize(("given", "address"), [("true", "auto"), ("false", None), ("h:1", "h:1")])
def test_ray_in_a_file_of_flags(planned, tmp_path, given, address):
    (path := tmp_path / "serve.yaml").write_text(f"model: m\nray: {given}")
    assert planned("--config", path)[0].fleet.settings.ray == address
    assert FleetFlags(ray=given).ray == address  # which decides how a judge is placed


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("serve --reward edit", "name a MODEL"),
        ("serve --reward math --passes 2", "--reward judge"),
        ("serve m --reward edit --rubric nice", "for the judge grader"),
        ("serve m --reward judge --rubric missing.txt", "cannot read the rubric"),
        ("serve m --reward judge --score-range ten", "such as 10 or 1-5"),
        ("serve --config missing.yml", "cannot read"),
        ("eval m gsm8k --grader judge", "--judge-model"),
        ("eval m gsm8k --passes 2", "--judge-model"),
        ("eval m gsm8k --grader math --judge-model j", "uses no judge"),
        ("eval m editreward-bench --judge-model j", "MODEL is the judge"),
        ("eval m editreward-bench --samples 2", "MODEL is the judge"),
    ],
)
def test_mistakes_name_their_remedy(run, command, remedy):
    status, said = run(*command.split())
    assert status == 2 and remedy in said


def test_a_model_and_its_judge_share_memory():
    model, judge = FleetFlags(engine="vllm"), FleetFlags(engine_arg=["memory_fraction=0.2"])
    share_devices(model, judge)
    assert model.engine_arg == ["gpu-memory-utilization=0.45"] and len(judge.engine_arg) == 1


async def test_serve_check_and_sigterm(stage, run):
    engine = await judge_server(stage, [25, 9])
    command = [sys.executable, "-c", "from abreast.cli import main; main()", "serve", "--port=0"]
    command += ["--reward=edit", "--url", engine.url]
    process = await asyncio.create_subprocess_exec(*command, stderr=-1)
    try:
        while not (
            url := re.search(r"at (\S+)/reward", (await process.stderr.readline()).decode())
        ):
            assert not process.stderr.at_eof()
        body = editscore_body([[picture(0)]], [picture(1)])
        async with stage.http.post(url[1], data=body) as reply:
            assert pickle.loads(await reply.read())["rewards"] == [pytest.approx(0.36)]
        status, said = await asyncio.to_thread(run, "check", url[1])
        assert status == 0 and "the edit grader gave a score of 0.36" in said
    finally:
        process.terminate()
    assert await process.wait() == 0


@pytest.mark.parametrize("grader", sorted(BUILTIN.keys() - {"environment"}))
async def test_check_has_a_right_answer_for_each_grader(serve, run, grader):
    status, said = await asyncio.to_thread(run, "check", (await serve(grader)).url)
    assert status == 0 and f"the {grader} grader gave a score of 1 " in said, said


@pytest.mark.parametrize("kind", WITH_MODEL.values())
def test_a_judge_is_not_made_from_a_name(kind):
    with pytest.raises(UsageError, match=r"abreast.Fleet\('a/model'\)"):
        kind("a/model")


async def test_check_on_a_judge_that_gives_no_score(serve, run):
    status, said = await asyncio.to_thread(run, "check", (await serve(Judge(FakeModel()))).url)
    assert status == 1 and "could not be read" in said


async def test_eval_and_grade_with_a_judge_at_a_url(stage, run, tmp_path):
    model, kind, harsh = await stage.engine(), *[await judge_server(stage, n) for n in (5, 1)]
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}')
    (tmp_path / "rubric.txt").write_text("Is it polite? Say if it is naïve.", "cp1252")
    judging = ["--rubric", "rubric.txt", "--score-range", "1-5", "--judge-url"]
    evaluate = ["eval", "fake", "rows.jsonl", "--out", "run", "--url", model.url]
    for command, judge, score in ((evaluate, kind, 5), (["grade", "run"], harsh, 1)):
        status, said = await asyncio.to_thread(run, *command, *judging, judge.url)
        assert status == 0, said
        summary = json.loads((tmp_path / "run/summary.json").read_text())
        assert summary["score"] == score
        assert sum("rubric.txt is not Unicode" in note for note in summary["notes"]) == 1
        assert judge.prompts()[0].startswith("Is it polite?")


async def test_eval_on_editreward_bench(stage, run, tmp_path):
    engine, data = await judge_server(stage, [5, 5]), write_pairs(tmp_path / "pairs.parquet")
    for _ in range(2):
        command = ["eval", "fake", data, "--url", engine.url, "--passes", 2, "--temperature", 0.5]
        status, said = await asyncio.to_thread(run, *command)
        assert status == 0 and "0.0% accuracy on 4 pairs" in said
        assert len(engine.prompts()) == 4 * 2 * 2 and engine.bodies[-1]["temperature"] == 0.5
