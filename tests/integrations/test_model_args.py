"""lighteval's model-args string, read without lighteval, and as MODEL of our commands."""

import json
import subprocess

import pytest

from abreast import UsageError
from abreast.cli.arguments import rewrite_arguments
from abreast.cli.fleet_flags import FleetFlags
from abreast.integrations.key_values import read_pairs
from abreast.integrations.model_args import ModelArgs
from tests.fakes.command import abreast
from tests.fakes.model import FakeModel
from tests.fakes.serving import FAKE_BUILTIN

RECIPE = (
    "pretrained=M,dtype=bfloat16,data_parallel_size=2,max_model_length=32768,"
    "max_num_batched_tokens=32768,gpu_memory_utilization=0.8,"
    "generation_parameters={max_new_tokens:32768,temperature:0.6,top_p:0.95}"
)
FAKE = ("--engine-command", FAKE_BUILTIN["engine_command"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds the model M, whose context is 8,192, and two rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "M").mkdir()
    (tmp_path / "M/config.json").write_text('{"max_position_embeddings": 8192}')
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "a"}\n' * 2)
    return tmp_path


@pytest.fixture
def fleets(monkeypatch):
    """The settings of the first fleets that a command makes. It ends at the last one wanted."""
    make = FleetFlags.fleet

    async def made(*arguments, count=1):
        settings = []

        def record(flags, model):
            settings.append((fleet := make(flags, model)).settings)
            if len(settings) == count:
                raise UsageError("enough")
            return fleet

        monkeypatch.setattr(FleetFlags, "fleet", record)
        ended = await abreast(*arguments)
        assert ended.err.endswith("error: enough\n"), ended.err
        return *settings, ended.err

    return made


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("a=1,b,c=x=y,", {"a": "1", "b": True, "c": "x=y"}),
        ("g={t:0.5,w:a-b,f:False},a=1", {"g": {"t": 0.5, "w": "a-b", "f": False}, "a": "1"}),
        ('g={s:["a,b","Q: }"],"n": 1}', {"g": {"s": ["a,b", "Q: }"], "n": 1}}),
        ("a = 1, g = { n : 1 }", {"a": "1", "g": {"n": 1}}),
        ("s=Don't talk: think,g={}", {"s": "Don't talk: think", "g": {}}),
        ('s="One, two"', {"s": "One, two"}),
    ],
)  # fmt: skip
def test_syntax(text, pairs):
    assert read_pairs(text) == pairs


@pytest.mark.parametrize("name", ["pretrained", "model_name"])
def test_both_spellings(name, caplog):
    arguments = ModelArgs.parse(RECIPE.replace("pretrained", name))
    assert arguments.model == "M"
    assert arguments.sampling == {"max_tokens": 32768, "temperature": 0.6, "top_p": 0.95}
    assert arguments.fleet_settings() == {
        "replicas": 2,
        "dtype": "bfloat16",
        "max_context": 8192,
        "engine_args": {"memory_fraction": 0.8, "step_tokens": 32768},
    }
    assert "M has a context of 8192 tokens, so that is used and not 32768" in caplog.text


def test_a_context_that_the_model_has_or_may_have_is_kept(folder):
    def context(text):
        return ModelArgs.parse(f"model_name=M,{text}").fleet_settings()["max_context"]

    assert context("max_model_length=100") == 100
    text = {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4}}
    (folder / "M/config.json").write_text(json.dumps({"text_config": text}))
    assert context("max_model_length=200") == 200
    assert context("max_model_length=999") == 256
    assert context("max_model_length=999,engine=vllm") == 999


@pytest.mark.parametrize(("gpus", "share"), [("0,1", 0.8), ("0", 0.4)])
def test_vllm_replicas_on_one_gpu_split_the_memory(monkeypatch, gpus, share):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    arguments = ModelArgs.parse(RECIPE + ",engine=vllm,enable_prefix_caching=False,revision=1000")
    assert arguments.fleet().settings.engine_options() == {
        "gpu-memory-utilization": share,
        "max-num-batched-tokens": 32768,
        "no-enable-prefix-caching": True,
        "revision": "1000",
    }


def test_names_that_only_look_like_arguments(folder):
    for name in ("out/lr=1e-4,seed=3", "model_name=x"):
        (folder / name).mkdir(parents=True)
        assert ModelArgs.parse(name).model == name
        assert ModelArgs.parse(f"pretrained={name},dtype=float32").keys == {
            "model_name": name,
            "dtype": "float32",
        }
    for name in ("org/model", "a,b", "served=name", "org/dtype=x"):
        assert ModelArgs.parse(name).model == name


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("data_paralel_size=2", "no model argument 'data_paralel_size'; did you mean data_"),
        ("generation_parameters={top_z:1}", "no generation parameter 'top_z'"),
        ("generation_parameters={top_p:2}", "top_p must be between 0 and 1"),
        ("generation_parameters={top_p:1", "expected a comma or } at their end"),
        ("generation_parameters={stop_tokens:[a]}", "expected JSON"),
        ("data_parallel_size=two", "data_parallel_size cannot be 'two'"),
        ("data_parallel_size=0", "must be above 0"),
        ("pretrained=N", "model_name and pretrained are the same setting"),
        ("seed=1,seed=2", "give seed twice"),
        ("quantization=awq", "the builtin engine cannot take quantization"),
    ],
)  # fmt: skip
async def test_bad_arguments_fail_by_name(rest, message):
    ended = await abreast("generate", f"model_name=M,{rest}", "rows.jsonl")
    assert (ended.status, ended.err.count("\n")) == (2, 1)
    assert message in ended.err


async def test_arguments_without_a_model():
    ended = await abreast("serve", "dtype=float32")
    assert (ended.status, "name no model" in ended.err) == (2, True)


@pytest.mark.parametrize("text", [RECIPE, RECIPE + ",seed=1"])
def test_the_string_needs_no_quotes(text):
    shell = subprocess.run(["bash", "-c", f"echo eval {text} a.jsonl"], capture_output=True)
    words = shell.stdout.decode().split()
    assert len(words) == 5
    assert rewrite_arguments(words) == ["eval", text, "a.jsonl"]


async def test_the_recipe_runs_with_the_budget_reduced_and_the_prompt_whole(folder):
    ended = await abreast("eval", RECIPE, "rows.jsonl", "--out", "run", "--top-p", "1", *FAKE)
    assert ended.status == 0, ended.err
    assert "reduced to fit the context for 2 of 2" in ended.out
    record = json.loads((folder / "run/run.json").read_text())
    assert (record["model"], record["starts"][0]["fleet"]["replicas"]) == ("M", 2)
    assert record["task"]["sampling"] == {"temperature": 0.6, "top_p": 1, "max_tokens": 32768}
    results = (folder / "run/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"][:2] for line in results] == ["a|", "a|"]


@pytest.mark.parametrize(
    "command",
    [
        ("generate", RECIPE, "rows.jsonl"),
        ("serve", RECIPE),
        ("bench", RECIPE),
        ("bench", "throughput", "--model", RECIPE),
    ],
)
async def test_every_command_takes_it_and_flags_win(fleets, command):
    flags = ("--dtype", "auto", "--engine-arg", "step-tokens=64", "--max-context", "99")
    settings, said = await fleets(*command, *flags)
    assert (settings.model, settings.replicas) == ("M", 2)
    assert (settings.dtype, settings.max_context) == ("auto", 99)
    undrafted = {"speculate": False} if command[0] == "bench" else {}
    assert settings.engine_options() == {"memory-fraction": 0.8, "step-tokens": 64} | undrafted
    assert ("temperature, top_p in the model's arguments" in said) == (command[0] == "serve")


async def test_diff_names_the_options_for_each_engine(fleets):
    sides = ("builtin", "vllm", "--b", "replicas=1")
    a, b, _ = await fleets("diff", *sides, "--model", RECIPE, "--data", "rows.jsonl", count=2)
    assert [(s.model, s.dtype, s.max_context) for s in (a, b)] == [("M", "bfloat16", 8192)] * 2
    assert (a.replicas, b.replicas) == (2, 1)
    assert a.engine_args == {"memory_fraction": 0.8, "step_tokens": 32768}
    assert b.engine_args["max_num_batched_tokens"] == 32768


async def test_on_a_running_server_only_the_requests_change(stage):
    server = await stage.serve(model := FakeModel(name="M"))
    text = RECIPE.replace("}", ',stop_tokens:["Q:"]},system_prompt=Be brief')
    ended = await abreast("generate", text, "rows.jsonl", "--url", server.url)
    assert ended.status == 0, ended.err
    assert "a running server keeps its own replicas, dtype" in ended.err
    asked = model.requests[-1]
    assert (asked.sampling.temperature, asked.sampling.stop) == (0.6, ("Q:",))
    assert asked.messages[0] == {"role": "system", "content": "Be brief"}


@pytest.mark.parametrize("key", ["use_chat_template", "override_chat_template"])
async def test_the_template_can_be_turned_off_and_other_flags_stay_text(stage, key):
    server = await stage.serve(model := FakeModel(name="M"))
    text = f"model_name=M,{key}=False,url={server.url}"
    await abreast("generate", text, "rows.jsonl", "--prompt-template", "seed=1,{prompt}")
    assert (model.requests[-1].prompt, model.requests[-1].messages) == ("seed=1,a", None)


@pytest.mark.parametrize(
    ("flags", "budget"), [((), (32768, False)), (("--output-len", 4), (4, True))]
)
async def test_bench_does_not_force_the_strings_budget(stage, flags, budget):
    server = await stage.serve(model := FakeModel(name="M"))
    sizes = ("--num-prompts", 2, "--input-len", 3)
    ended = await abreast("bench", RECIPE, "--base-url", server.url, *sizes, *flags)
    assert ended.status == 0, ended.err
    sampling = model.requests[-1].sampling
    assert (sampling.temperature, sampling.max_tokens, sampling.ignore_eos) == (0.6, *budget)
