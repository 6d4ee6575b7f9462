"""A feature of one command works in the others, or is refused with the reason."""

from pathlib import Path

import pytest

from abreast import Run
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.judge_flags import JudgeModelFlags
from tests.fakes.command import abreast
from tests.fakes.judge import verdict
from tests.fakes.model import FakeModel

FILES = {
    "sums.jsonl": '{"prompt": "1", "answer": "1", "Frage": "Wer?"}',
    "turns.jsonl": '{"turns": ["a", "b"]}',
    "sums.yaml": "{source: sums.jsonl, grader: math}",
    "essays.yaml": "{source: sums.jsonl, grader: judge}",
    "tools.yaml": "{source: sums.jsonl, tools: [python]}",
    "picks.yaml": "{source: sums.jsonl, scoring: likelihood}",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def fleets(monkeypatch):
    """The fakes that stand in for fleets, in the order of their making. `j` is a judge."""
    made = []

    def fleet(flags, name):
        made.append(FakeModel(lambda _: verdict(7)) if name == "j" else FakeModel())
        made[-1].close = lambda: None
        return made[-1]

    monkeypatch.setattr(FleetFlags, "fleet", fleet)
    return made


@pytest.mark.parametrize(
    ("tasks", "graders"),
    [
        ("sums.yaml essays.yaml", {"sums": "math", "essays": "judge"}),
        ("sums.yaml turns.jsonl", {"sums": "judge", "turns": "judge"}),
    ],
)
async def test_beside_a_judged_task_others_keep_their_graders(fleets, tasks, graders):
    ended = await abreast("eval", "m", *tasks.split(), "--judge-model", "j", "--out", "o")
    assert ended.status == 0, ended.err
    assert {path.name: Run(path).summary.grader for path in Path("o").iterdir()} == graders


async def test_several_runs_are_graded_by_one_judge(fleets):
    await abreast("generate", "m", "sums.jsonl", "turns.jsonl", "--out", "o")
    ended = await abreast("grade", "o/sums", "o/turns", "--judge-model", "j")
    assert ended.status == 0 and "Scores, with 95% intervals" in ended.out, ended.err
    assert (Run("o/sums").score, Run("o/turns").score, len(fleets)) == (7, 7, 2)


def test_a_judge_takes_any_fleet_flag():
    beside = FleetFlags(
        ray="auto", ray_node=["a"], log_dir="logs", start_timeout=9, dtype="float16"
    )
    own = [
        "tensor-parallel=2",
        "trust-remote-code",
        "engine_command=/opt/vllm",
        "ray-node=b",
        "x=1",
    ]
    flags = JudgeModelFlags(judge_engine="vllm", judge_fleet=own).fleet_flags(beside)
    assert flags == FleetFlags(
        engine="vllm",
        tensor_parallel=2,
        trust_remote_code=True,
        engine_command="/opt/vllm",
        engine_arg=["x=1"],
        ray="auto",
        ray_node=["b"],
        log_dir="logs/judge",
        start_timeout=9,
    )
    assert JudgeModelFlags(judge_url=["h:1"]).fleet_flags(beside) == FleetFlags(url=["h:1"])


async def test_bench_reads_data_as_eval_does(stage):
    model = FakeModel()
    server = await stage.serve(model)
    data = "--data", "sums.jsonl", "--column", "prompt=Frage"
    ended = await abreast("bench", "--url", server.url, *data, "--num-prompts", 1, "--json")
    assert (ended.status, ended.json["completed"]) == (0, 1)
    assert model.requests[-1].messages[-1]["content"] == "Wer?"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("bench m --column prompt=Frage", "--column is for --data"),
        ("bench m --data tools.yaml", "single generated replies"),
        ("bench m --data picks.yaml", "single generated replies"),
        ("diff builtin vllm --model m --data essays.yaml", "cannot run the judge grader"),
        ("diff builtin vllm --model m --data turns.jsonl", "rows with `turns`"),
        ("eval m sums.jsonl --likelihood-of letters", "without --scoring likelihood"),
        ("eval m sums.jsonl --judge-fleet dtype=float32", "--judge-fleet needs a judge"),
        ("eval m sums.jsonl --judge-model j --judge-fleet replicas=two", "cannot be 'two'"),
        ("generate m sums.jsonl --checkpoints absent-*", "matches no folder"),
        ("grade a b --out c", "one run's folder"),
        ("serve --reward environment", "only an episode"),
    ],
)
async def test_what_cannot_work_is_refused_before_a_model_loads(command, reason):
    ended = await abreast(*command.split())
    assert (ended.status, reason in ended.err, "loading" in ended.err) == (2, True, False)
