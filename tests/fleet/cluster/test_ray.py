"""Fleets on a real Ray cluster of two nodes. Their GPUs exist only in Ray's books."""

import asyncio
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from abreast import Fleet, ReplicaError, UsageError
from abreast.checkpoint_files import locate
from abreast.cli.arguments import rewrite_arguments
from abreast.fleet.launch.process import reserve_port
from abreast.model import fold
from tests.engine.driving import answers
from tests.engine.driving import running as running_engine
from tests.engine.test_updates import trained
from tests.engine.tiny import save_model
from tests.fakes.command import abreast
from tests.fakes.serving import FAKE_BUILTIN, FAKE_VLLM, alive, ask, chat, until
from tests.fleet.cluster.nodes import ray_cluster

NODE = {"num_cpus": 2, "num_gpus": 2}


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        cluster.head = cluster.add(**NODE, node_name="first")
        cluster.other = cluster.add(**NODE, node_name="second")
        yield cluster


def trees(fleet):
    """Each replica's actor, and all that runs below it."""
    actors = [psutil.Process(worker.pid).parent() for worker in fleet.workers()]
    return [process for actor in actors for process in (actor, *actor.children(recursive=True))]


async def test_actors_hold_gpus_and_requests_need_the_fleets_key(stage, cluster, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "set after the nodes started")
    fleet = await stage.fleet("m", ray=cluster.address, tensor_parallel=2, **FAKE_VLLM)
    workers = fleet.workers()
    assert {worker.node for worker in workers} == {cluster.head, cluster.other}
    assert [sorted(worker.gpus) for worker in workers] == [["0", "1"]] * 2
    replies = await fleet.agenerate([f"q{number}" for number in range(8)])
    assert [reply.text[:3] for reply in replies] == [f"q{number}|" for number in range(8)]
    assert {reply.replica for reply in replies} == {0, 1}
    assert (await stage.call(workers[0], "/v1/chat/completions", chat("a")))[0] == 401

    engine = psutil.Process(workers[0].pid).children(recursive=True)[-1]
    command, environment = " ".join(engine.cmdline()), engine.environ()
    assert "--distributed-executor-backend mp" in command
    assert not [name for name in environment if name.startswith("RAY_")]
    assert "OMP_NUM_THREADS" not in environment
    assert environment["HF_TOKEN"] == "set after the nodes started"
    await until(lambda: "loading weights on GPU" in Path(workers[0].log).read_text())
    key = environment["VLLM_API_KEY"]
    assert len(key) > 32 and key not in command + repr(fleet.settings) + repr(workers)

    running = trees(fleet)
    await fleet.aclose()
    await until(lambda: not alive(running))


async def test_after_an_update_a_killed_node_changes_no_token_and_its_replica_returns(
    stage, cluster, tmp_path
):
    model = save_model("llama", tmp_path / "old")
    own = {"device": "cpu", "cache_tokens": 1 << 15, "threads": 1}
    sampling = {"temperature": 1.0, "max_tokens": 400, "ignore_eos": True, "logprobs": 1}
    requests = [ask(f"question {seed}", 0, seed=seed, **sampling) for seed in range(12)]
    async with running_engine(new := trained(model, tmp_path / "new"), dtype="auto") as local:
        expected = [(reply.token_ids, reply.logprobs) for reply in await answers(local, requests)]
    fleet = await stage.fleet(model, engine_args=own, replicas=2, ray=cluster.address)
    await fleet.aupdate_weights(new)
    fingerprint = locate(new).fingerprint()
    shutil.rmtree(new)  # the replica that returns must not need it
    assert (await fleet.info()).fingerprint == fingerprint
    [victim] = [worker for worker in fleet.workers() if worker.node == cluster.other]
    assert (await stage.call(victim, "/v1/models"))[0] == 401
    doomed = psutil.Process(victim.pid).children(recursive=True)
    killing = []

    async def read(request):
        chunks = []
        async for chunk in fleet.stream(request):
            chunks.append(chunk)
            if len(chunks) >= 10 and chunk.replica == victim.index and not killing:
                doomed[-1].suspend()  # or it might finish before it hears of its node's end
                killing.append(cluster.kill(cluster.other))
        return fold(chunks)

    try:
        replies = await asyncio.gather(*map(read, requests))
        assert [(reply.token_ids, reply.logprobs) for reply in replies] == expected
        assert (await fleet.counters())["retries"] >= 1
        await until(lambda: not alive(doomed))
        await until(lambda: fleet.workers()[victim.index].restarts, 180)
        assert [worker.node for worker in fleet.workers()] == [cluster.head] * 2
    finally:
        cluster.other = cluster.add(**NODE, node_name="second")


async def test_with_no_room_callers_get_the_cause_until_a_node_joins(stage, cluster, monkeypatch):
    monkeypatch.setattr("abreast.fleet.cluster.placement._LAG_SECONDS", 1)
    monkeypatch.setattr("abreast.fleet.supervision.replica._FIRST_PAUSE", 0.05)
    third = cluster.add(num_cpus=1, num_gpus=3)
    fleet = await stage.fleet("m", ray=cluster.address, tensor_parallel=3, **FAKE_VLLM)
    cluster.kill(third)
    await until(lambda: fleet.workers()[0].state == "failed", 120)
    with pytest.raises(ReplicaError, match=r"no replica is left.*3 GPUs.*room for 0"):
        await fleet.agenerate(["a"])
    third = cluster.add(num_cpus=1, num_gpus=3)
    try:
        await until(lambda: fleet.workers()[0].state == "ready", 120)
        assert (await fleet.agenerate(["a"]))[0].text.startswith("a|")
    finally:
        await fleet.aclose()
        cluster.kill(third)


async def test_asking_for_too_much_is_refused_with_both_amounts(stage, cluster, monkeypatch):
    monkeypatch.setattr("abreast.fleet.cluster.placement._LAG_SECONDS", 1)
    settings = {"ray": cluster.address, "ray_nodes": ["first", "second"], **FAKE_VLLM}
    told = "asked for 5 GPUs and 5 CPUs, for 5 replicas. It had 4 GPUs and 4 CPUs free"
    with pytest.raises(UsageError, match=told):
        await stage.fleet("m", replicas=5, **settings)
    with pytest.raises(ReplicaError, match=f"after 1 s.*{told}"):
        await stage.fleet("m", replicas=5, start_timeout=1, **settings)
    with pytest.raises(UsageError, match=r"asked for 3 GPUs.*on one node.*room for 0"):
        await stage.fleet("m", tensor_parallel=3, start_timeout=30, **settings)


async def test_a_loading_replica_does_not_hide_the_lack_of_room(stage, cluster, monkeypatch):
    # Faked, since in a real shortage a replica that has no devices may time out first.
    async def lacking(*_):
        return "There is no room for the others"

    monkeypatch.setattr("abreast.fleet.cluster.placement.Placement._require_room", lacking)
    settings = {"engine": "vllm", "engine_command": "sh -c 'sleep 600'", "start_timeout": 4}
    with pytest.raises(ReplicaError, match=r"after 4 s.*no room for the others"):
        await stage.fleet("m", ray=cluster.address, replicas=1, **settings)


async def test_losing_the_room_to_another_job_is_refused_too(stage, cluster, monkeypatch):
    settings = {"ray": cluster.address, "ray_nodes": ["first"], "tensor_parallel": 2, **FAKE_VLLM}
    await stage.fleet("m", **settings)

    async def seemed_free(*_):
        return None

    monkeypatch.setattr("abreast.fleet.cluster.placement.Placement._require_room", seemed_free)
    monkeypatch.setattr("abreast.fleet.cluster.instance._CHECK_SECONDS", 0.05)
    with pytest.raises(ReplicaError, match=r"asked for 2 GPUs.*had 0 GPUs.*another job took"):
        await stage.fleet("m", **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ray_nodes": "127.0.0.9"}, "127.0.0.9 is not a node of the Ray cluster"),
        ({"engine": "vllm", "engine_command": "/no/vllm"}, "^on the Ray node .*cannot find"),
        ({"ray": "ray://127.0.0.1:1"}, "takes the HOST:PORT"),
        ({"ray": None, "ray_nodes": "a"}, "give --ray too"),
        ({"url": "127.0.0.1:1"}, "--ray has no effect"),
        ({"engine_args": {"distributed_executor_backend": "ray"}}, "Ray inside a Ray actor"),
        ({"engine_args": {"use-ray": True}}, "Ray inside a Ray actor"),
    ],
)
def test_bad_settings_are_refused(cluster, settings, message):
    usual = {"ray": cluster.address} | ({} if "url" in settings else {"replicas": 1})
    with pytest.raises(UsageError, match=message), Fleet("m", **usual | settings):
        pass


def test_an_address_without_a_cluster_is_refused():
    with reserve_port() as held, pytest.raises(UsageError, match="there is no Ray cluster at"):
        Fleet("m", ray=f"127.0.0.1:{held.getsockname()[1]}").generate(["a"])


async def test_a_replica_that_does_not_start_is_named_with_its_log(stage, cluster, tmp_path):
    settings = {"engine_args": {"die-if": str(tmp_path)}, "log_dir": str(tmp_path), **FAKE_VLLM}
    with pytest.raises(ReplicaError, match=r"(?s)exited with status 1.*the weights are gone"):
        await stage.fleet("m", replicas=1, ray=cluster.address, **settings)


DRIVER = """
import abreast, json, sys
with abreast.Fleet("m", replicas=2, engine_args={"children": True}, **json.loads(sys.argv[1])) as f:
    print(*(worker.pid for worker in f.workers()), flush=True)
    f.generate(["600000"])
"""


async def test_replicas_end_when_the_driver_is_killed(cluster, tmp_path):
    settings = json.dumps(FAKE_VLLM | {"ray": cluster.address, "log_dir": str(tmp_path)})
    driver = await asyncio.create_subprocess_exec(sys.executable, "-c", DRIVER, settings, stdout=-1)
    reapers = [psutil.Process(int(pid)) for pid in (await driver.stdout.readline()).split()]
    running = [p for one in reapers for p in (one.parent(), one, *one.children(recursive=True))]
    assert len(running) == 12
    os.kill(driver.pid, signal.SIGKILL)
    await driver.wait()
    await until(lambda: not alive(running))


def test_the_address_is_optional_on_the_command_line():
    for given, read in [
        ("eval m d --ray", "eval m d --ray=auto"),
        ("eval --ray org/m d", "eval --ray=auto org/m d"),
        ("serve m --ray --port 1", "serve m --ray=auto --port 1"),
        ("serve --ray head:6379 m", "serve --ray head:6379 m"),
    ]:
        assert rewrite_arguments(given.split()) == read.split()


async def test_eval_runs_on_the_nodes_that_are_named(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    ended = await abreast(
        *["generate", "m", tmp_path / "rows.jsonl", "--ray", "--ray-node", "second"],
        *["--engine-command", FAKE_BUILTIN["engine_command"]],
        *["--out", tmp_path / "run", "--log-dir", tmp_path],
    )
    assert ended.status == 0, ended.err
    assert "placing 2 replicas on Ray, with 1 GPU each, over 1 node" in ended.err
    assert ended.err.count("knows it by name") == 1
    assert all(cluster.other in log.read_text() for log in tmp_path.glob("replica-*.log"))
    results = (tmp_path / "run/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"][0] for line in results] == ["a", "b"]


async def test_a_judge_gets_gpus_of_its_own(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("abreast.fleet.cluster.placement._LAG_SECONDS", 1)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    flags = [tmp_path / "rows.jsonl", "--judge-model", "j", "--ray", cluster.address]
    ended = await abreast("eval", "m", *flags, "--out", tmp_path / "eval")
    assert ended.status == 2 and "give --replicas to leave some" in ended.err
    ended = await abreast("grade", *flags, "--judge-replicas", 9, "--out", tmp_path / "grade")
    assert ended.status == 2 and "Ray was asked for 9 GPUs" in ended.err
