"""The command and environment that each engine is launched with."""

import json
import os
from pathlib import Path

import pytest

from tests.engine.tool_models import HERMES
from tests.fakes.serving import FAKE_BUILTIN, FAKE_VLLM, engine_process, until


async def launches(stage, fleet):
    return [(await stage.call(worker, "/launch"))[1] for worker in fleet.workers()]


def option(launch, name):
    return launch["arguments"][launch["arguments"].index(name) + 1]


async def test_builtin_replicas_get_their_settings(stage, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    given = {"lora": "adapter", "trust_remote_code": True, "max_context": 99}
    fleet = await stage.fleet(
        "m", replicas=3, engine_args={"step-tokens": 7}, **given, **FAKE_BUILTIN
    )
    assert [worker.gpus for worker in fleet.workers()] == [("4",), ("6",), ("4",)]
    told = [json.loads(Path(worker.log).read_text()) for worker in fleet.workers()]
    assert [settings["replicas_on_device"] for settings in told] == [2, 1, 2]
    assert told[0].items() >= (given | {"step_tokens": 7}).items()
    await fleet.aclose()
    assert not Path(fleet.workers()[0].log).parent.exists()


async def test_cpu_replicas_get_cores_of_their_own(stage):
    fleet = await stage.fleet("m", replicas=2, **FAKE_VLLM)
    first, second = (set(launch["cores"]) for launch in await launches(stage, fleet))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


async def test_vllm_command(stage, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("VLLM_PORT", "5000")
    (tmp_path / "adapter_config.json").write_text('{"r": 24}')
    own = {"max_num_seqs": 7, "enforce-eager": True, "limit_mm_per_prompt": {"image": 2}}
    settings = {"tensor_parallel": 2, "lora": str(tmp_path), "deterministic": True}
    fleet = await stage.fleet("m", replicas=2, engine_args=own, **settings, **FAKE_VLLM)
    launch, other = await launches(stage, fleet)
    assert option(launch, "--port") != option(other, "--port")
    for name, value in {
        "--host": "127.0.0.1",
        "--generation-config": "vllm",
        "--gpu-memory-utilization": "0.45",
        "--tensor-parallel-size": "2",
        "--lora-modules": f"m={tmp_path}",
        "--max-lora-rank": "32",
        "--max-num-seqs": "7",
        "--limit-mm-per-prompt": '{"image": 2}',
    }.items():
        assert option(launch, name) == value
    assert "--enforce-eager" in launch["arguments"]
    environment = launch["environment"]
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["VLLM_BATCH_INVARIANT"]) == (
        "0,1",
        "1",
    )
    assert "VLLM_PORT" not in environment
    assert (await fleet.info()).slots == 14


async def test_sglang_and_llama_server_commands(stage):
    command = FAKE_VLLM["engine_command"]
    fleet = await stage.fleet("m", engine="sglang", engine_command=command, deterministic=True)
    [launch] = await launches(stage, fleet)
    assert option(launch, "--sampling-defaults") == "openai"
    assert "--enable-deterministic-inference" in launch["arguments"]
    fleet = await stage.fleet(__file__, engine="llamacpp", engine_command=command, max_context=512)
    [launch] = await launches(stage, fleet)
    assert [option(launch, name) for name in ("--parallel", "--ctx-size")] == ["8", "4096"]


async def test_each_sglang_replica_on_a_gpu_gets_its_share_of_what_is_free(stage, monkeypatch):
    async def fractions():
        return [option(launch, "--mem-fraction-static") for launch in await launches(stage, fleet)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    fleet = await stage.fleet("m", replicas=2, **FAKE_VLLM | {"engine": "sglang"})
    assert await fractions() == ["0.4", "0.667"]
    engine_process(fleet.workers()[0]).kill()
    await until(lambda: fleet.workers()[0].restarts)
    assert await fractions() == ["0.667", "0.667"]
    assert (await launches(stage, fleet))[0]["environment"]["SGLANG_RETURN_ORIGINAL_LOGPROB"] == "1"


@pytest.mark.parametrize(("engine", "parser"), [("vllm", "hermes"), ("sglang", "qwen25")])
async def test_the_tool_parser_follows_from_the_chat_template(stage, tmp_path, engine, parser):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text(HERMES)
    fleet = await stage.fleet(str(tmp_path), **FAKE_VLLM | {"engine": engine})
    [launch] = await launches(stage, fleet)
    assert option(launch, "--tool-call-parser") == parser
    assert ("--enable-auto-tool-choice" in launch["arguments"]) == (engine == "vllm")


COMMIT = "c" * 40


@pytest.fixture
def cached_model(tmp_path, monkeypatch):
    """The name of a hub model whose config is in the cache, with the hub switched off."""
    repository = tmp_path / "models--team--model"
    for name, text in {"refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return "team/model"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_engine_loads_the_hub_commit_that_is_recorded(stage, cached_model, engine):
    fleet = await stage.fleet(cached_model, **FAKE_VLLM | {"engine": engine})
    [launch] = await launches(stage, fleet)
    assert option(launch, "--revision") == COMMIT
    assert (await fleet.info()).fingerprint == f"commit:{COMMIT}"


@pytest.mark.parametrize(
    ("engine_args", "modelscope"), [({"tokenizer": "team/other"}, "False"), ({}, "True")]
)
async def test_no_commit_is_given_for_another_repository(
    stage, cached_model, monkeypatch, engine_args, modelscope
):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", modelscope)
    fleet = await stage.fleet(cached_model, engine_args=engine_args, **FAKE_VLLM)
    [launch] = await launches(stage, fleet)
    assert "--revision" not in launch["arguments"]
