"""Updates of real builtin replicas, with a tiny random model."""

import asyncio
import shutil
import threading
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from msgspec.structs import replace

import abreast
from abreast import Fleet, ReplicaError, UsageError, file_hash
from abreast.checkpoint_files import locate
from abreast.fleet.updates import shards, snapshot
from abreast.model import complete
from abreast.runs.folder.identity import identify
from tests.engine.driving import answers, running
from tests.engine.test_updates import trained
from tests.engine.tiny import save_model
from tests.fakes.serving import ask, engine_process, until

SETTINGS = {"dtype": "bfloat16", "engine_args": {"cache_tokens": 1 << 14, "device": "cpu"}}
REQUESTS = [
    ask(f"question {seed}", seed=seed, temperature=1, max_tokens=8, ignore_eos=True, logprobs=0)
    for seed in range(4)
]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return save_model("qwen3_moe", tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def fleet(first):
    with Fleet(first, replicas=2, **SETTINGS) as fleet:
        yield fleet


async def outputs(model):
    return [(reply.token_ids, reply.logprobs) for reply in await answers(model, REQUESTS)]


async def fresh_outputs(folder, **settings):
    async with running(str(folder), dtype="bfloat16", **settings) as engine:
        return await outputs(engine)


async def test_replies_under_way_keep_the_old_weights_and_later_ones_get_the_new(
    fleet, first, tmp_path
):
    long = ask("Go on", 0, max_tokens=300, ignore_eos=True, logprobs=0)
    old, new = await complete(fleet, long), trained(first, tmp_path / "new")
    stream = fleet.stream(long)
    chunks = [await anext(stream)]
    assert await fleet.aupdate_weights(new, "step-9") == "step-9"
    chunks += [chunk async for chunk in stream]
    assert [one for chunk in chunks for one in chunk.logprobs] == old.logprobs
    assert {chunk.weight_version for chunk in chunks} == {0}

    replies = await fleet.agenerate(REQUESTS)
    assert {(one.replica, one.weight_version) for one in replies} == {(0, "step-9"), (1, "step-9")}
    assert await outputs(fleet) == await fresh_outputs(new)
    info = await fleet.info()
    assert (info.name, info.fingerprint) == (first, locate(new).fingerprint())
    assert (await fleet.counters())["restarts"] == 0


async def test_an_earlier_copy_is_written_over_and_leaves_nothing_of_itself(fleet, first, tmp_path):
    model, wide = hf.AutoModelForCausalLM.from_pretrained(first), tmp_path / "wide"
    shutil.copytree(first, wide)
    (wide / "added_tokens.json").write_text("{}")
    narrow = trained(first, tmp_path / "narrow")
    hf.AutoModelForCausalLM.from_pretrained(narrow, dtype="bfloat16").save_pretrained(narrow)
    for source in (wide, model):
        await fleet.aupdate_weights(source)
        if source is wide:
            written = (fleet.updated_weights.folder / "model.safetensors").open("rb")
    await fleet.aupdate_weights(narrow)
    with written:
        assert written.read() == Path(narrow, "model.safetensors").read_bytes()
    assert locate(str(fleet.updated_weights.folder)).fingerprint() == locate(narrow).fingerprint()
    await fleet.aupdate_weights(model.bfloat16())  # over the float32 files of its last update
    assert await outputs(fleet) == await fresh_outputs(first)
    await until(lambda: len(list(fleet.updated_weights.folder.parent.iterdir())) == 2)


async def test_copies_move_between_memory_and_disk(fleet, first, tmp_path, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    new, places = trained(first, tmp_path / "new"), []
    model = hf.AutoModelForCausalLM.from_pretrained(new)
    for source in (first, model, model.state_dict(), iter(model.state_dict().items()), first, new):
        await fleet.aupdate_weights(source)
        places.append(fleet.updated_weights.folder.is_relative_to("/dev/shm"))
    assert places == [True, True, True, False, True, True]
    assert await outputs(fleet) == await fresh_outputs(new)


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
async def test_large_files_are_copied_as_shards_and_known_by_the_originals(
    fleet, first, tmp_path, monkeypatch, shard_size
):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 20_000)
    monkeypatch.setattr(file_hash, "_PIECE", 33_333)  # pieces then begin inside shards
    model = hf.AutoModelForCausalLM.from_pretrained(trained(first, tmp_path / "new"))
    shutil.copytree(first, new := tmp_path / "saved", ignore=shutil.ignore_patterns("model.*"))
    model.save_pretrained(new, max_shard_size=shard_size)
    expected = await fresh_outputs(new), locate(str(new)).fingerprint()
    await fleet.aupdate_weights(new)
    shutil.rmtree(new)
    assert len([*fleet.updated_weights.folder.glob("model-*-0002.safetensors")]) > 0
    assert (await outputs(fleet), (await fleet.info()).fingerprint) == expected
    assert await fresh_outputs(fleet.updated_weights.folder) == expected[0]


async def test_a_fingerprint_outlasts_later_updates_and_a_failure_to_compute_it(
    fleet, first, tmp_path, monkeypatch
):
    joined_hash, may_hash = snapshot.joined_hash, threading.Event()
    await fleet.aupdate_weights(new := trained(first, tmp_path / "new"))
    monkeypatch.setattr(snapshot, "joined_hash", lambda _: (tmp_path / "absent").stat())
    with pytest.raises(ReplicaError, match="cannot read the fleet's copy"):
        await fleet.info()
    monkeypatch.setattr(snapshot, "joined_hash", lambda one: may_hash.wait() and joined_hash(one))
    asking = asyncio.create_task(fleet.info())
    await until(lambda: fleet.updated_weights.fingerprint.is_being_computed)
    for _ in range(3):
        await fleet.aupdate_weights(first)
    may_hash.set()
    assert (await asking).fingerprint == locate(new).fingerprint()


async def test_a_copy_that_was_changed_has_no_fingerprint_and_no_alias(fleet, first):
    await fleet.aupdate_weights(first)
    (fleet.updated_weights.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ReplicaError, match="copy of the weights was changed"):
        await fleet.info()
    loaded = replace(fleet._coordinator.replicas[0].info, fingerprint="sha256:of the changed copy")
    assert fleet.updated_weights.as_loaded_by(loaded) == loaded
    await fleet.aupdate_weights(first)
    assert (await fleet.info()).fingerprint == locate(first).fingerprint()


async def test_a_model_its_tensors_and_an_adapter_equal_their_saved_forms(
    fleet, first, tmp_path, caplog
):
    folder = trained(first, tmp_path / "new")
    model, expected = hf.AutoModelForCausalLM.from_pretrained(folder), await fresh_outputs(folder)
    for source in (model, model.state_dict(prefix="module."), model.named_parameters()):
        await fleet.aupdate_weights(first)
        await fleet.aupdate_weights(source)
        assert await outputs(fleet) == expected
    assert "in its config" not in caplog.text
    model.config.rms_norm_eps = 0.25
    for _ in range(2):
        await fleet.aupdate_weights(model)
    assert caplog.text.count("the trainer's model has rms_norm_eps 0.25 in its config") == 1

    model = hf.AutoModelForCausalLM.from_pretrained(first, dtype=torch.bfloat16)
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path / "adapter")
    expected = await fresh_outputs(first, lora=str(tmp_path / "adapter"))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for source in (tmp_path / "adapter", model):
        await fleet.aupdate_weights(source)
        assert await outputs(fleet) == expected
    assert all(map(torch.equal, before.values(), model.state_dict().values()))

    await fleet.aupdate_weights(tmp_path / "adapter")
    run = await abreast.aevaluate(fleet, ["a"], grader=False, max_tokens=1, out=tmp_path / "run")
    assert run.record.model == str(tmp_path / "adapter")
    assert run.record.basis.items() >= (await identify(Fleet(run.record.model, **SETTINGS))).items()


async def test_weights_that_do_not_fit_leave_the_fleet_as_it_was(fleet, first, tmp_path):
    before = await outputs(fleet), await fleet.info()
    torn = trained(first, tmp_path / "torn")
    with open(f"{torn}/model.safetensors", "r+b") as file:
        file.truncate(50_000)
    short = trained(first, tmp_path / "short", lambda tensors: tensors.pop("model.norm.weight"))
    tensors = hf.AutoModelForCausalLM.from_pretrained(first).state_dict()
    refused = {
        f"{torn}/model.safetensors is torn": torn,
        f"{short} lacks 1 of the model's weights": short,
        "model.norm.weight of the update has the shape": tensors
        | {"model.norm.weight": torch.ones(3)},
        "model.norm.weight holds NaN": tensors
        | {"model.norm.weight": torch.tensor([1.0] * 63 + [torch.nan])},
        "give that model itself": {"base_model.model.lm_head.weight": torch.ones(3)},
        "there is no folder": tmp_path / "absent",
        "holds no weights": tmp_path,
        "a folder, a model or named tensors": 7,
    }
    for message, source in refused.items():
        with pytest.raises(UsageError, match=message):
            await fleet.aupdate_weights(source)
    assert (await outputs(fleet), await fleet.info()) == before
    assert (await fleet.counters())["restarts"] == 0


async def test_a_run_is_known_by_the_current_weights_and_forbids_updates(
    fleet, first, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    refusals = []

    def updating_grader(response):
        with pytest.raises(UsageError, match="an evaluation is using this fleet") as refusal:
            fleet.update_weights(first)
        return float(refusals.append(refusal) or 1)

    async def evaluate(source):
        await fleet.aupdate_weights(source)
        rows = [{"prompt": "Hello"}]
        run = await abreast.aevaluate(fleet, rows, grader=updating_grader, max_tokens=4)
        return run.summary.generated, run.record.model

    new = trained(first, tmp_path / "new")
    models = [hf.AutoModelForCausalLM.from_pretrained(folder) for folder in (first, new)]
    runs = [await evaluate(source) for source in (first, new, *models, new)]
    assert runs == [(1, first), (1, new), (1, first), (1, first), (0, new)]
    assert len(refusals) >= 4


async def test_a_sleeping_fleet_refuses_requests_and_wakes_as_it_was(fleet):
    before = await outputs(fleet)
    await fleet.asleep()
    assert {worker.state for worker in fleet.workers()} == {"asleep"}
    with pytest.raises(ReplicaError, match="asleep"):
        await fleet.agenerate(REQUESTS)
    await fleet.awake()
    assert await outputs(fleet) == before
    assert (await fleet.counters())["restarts"] == 0


async def test_an_update_wakes_a_fleet_unless_it_is_refused(fleet, first, tmp_path):
    short = trained(first, tmp_path / "short", lambda tensors: tensors.pop("model.norm.weight"))
    await fleet.asleep()
    with pytest.raises(UsageError, match="lacks 1 of the model's weights"):
        await fleet.aupdate_weights(short)
    assert {worker.state for worker in fleet.workers()} == {"asleep"}
    await fleet.aupdate_weights(first)
    assert await outputs(fleet) == await fresh_outputs(first)
    assert (await fleet.counters())["restarts"] == 0


async def test_only_its_fleet_may_change_a_replica(fleet, stage):
    command = {"key": "", "action": "sleep"}
    assert (await stage.call(fleet.workers()[0], "/abreast/control", command))[0] == 403


async def test_a_replica_that_dies_in_an_update_returns_on_the_current_weights(
    fleet, first, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 20_000)  # so that the restart is on shards
    victim = engine_process(worker := fleet.workers()[1])
    victim.suspend()
    update = asyncio.create_task(fleet.aupdate_weights(first, "lost"))
    await until(lambda: fleet._coordinator._admission.info.weight_version == "lost")
    victim.kill()
    await update
    await until(lambda: fleet.workers()[1].pid not in (None, worker.pid))
    new = trained(first, tmp_path / "new")  # the replica is starting on the update before this
    expected = await fresh_outputs(new)
    await fleet.aupdate_weights(new)
    shutil.rmtree(new)
    await until(lambda: fleet.workers()[1].state == "ready", 200)
    replies = await fleet.agenerate(REQUESTS)
    assert [(reply.token_ids, reply.logprobs) for reply in replies] == expected
    assert {reply.replica for reply in replies} == {0, 1}
    assert fleet.workers()[1].restarts == 1
