"""New weights in a running engine give the bits that a fresh engine gives."""

import gc
import json
import logging
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from abreast.engine.runners.cuda_graphs import GraphPool
from abreast.engine.updates.copies import reading_once
from abreast.errors import ReplicaError, UsageError
from tests.engine import tiny
from tests.engine.driving import answers, chat, running
from tests.fakes.serving import until

TEXT = "A prompt that is long enough to fill two pages of the prefix cache."


def trained(folder, target, change=None):
    """A copy of a checkpoint in which every weight differs, or as `change` leaves its tensors."""
    shutil.copytree(folder, target)
    tensors = load_file(f"{folder}/model.safetensors")
    torch.manual_seed(1)
    tensors = {name: one + 0.03 * torch.randn_like(one) for name, one in tensors.items()}
    if change:
        change(tensors)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return str(target)


async def outputs(engine, name="llama"):
    images = [tiny.picture(1)] * (name in tiny.PROCESSORS)
    sampling = {"max_tokens": 6, "ignore_eos": True, "logprobs": 2, "temperature": 1}
    replies = await answers(engine, [chat(TEXT, *images, seed=seed, **sampling) for seed in (1, 2)])
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen2", "float32"),
        ("qwen3_moe", "bfloat16"),
        ("gpt_oss", "bfloat16"),
        ("qwen3_5", "bfloat16"),
        ("nemotron_h", "bfloat16"),
        ("lfm2", "float32"),
        ("qwen3_vl", "bfloat16"),
        ("gemma3_vision", "bfloat16"),
    ],
)
async def test_an_update_equals_a_fresh_engine(
    folder_of, tmp_path, caplog, monkeypatch, device, name, dtype
):
    caplog.set_level(logging.INFO)
    new = trained(folder_of(name), tmp_path / "new")
    settings = {"device": device, "dtype": dtype, "step_tokens": 128, "slots": 4}
    async with running(folder_of(name), **settings) as engine:
        before = await outputs(engine, name)  # it fills the caches
        with monkeypatch.context() as patch:
            patch.delattr(GraphPool, "capture")  # an update captures no graph
            await engine.load_weights(new)
            updated, info = await outputs(engine, name), await engine.info()
        await engine.sleep()
        await engine.wake()
        assert await outputs(engine, name) == updated
    async with running(new, **settings) as fresh:
        assert updated == await outputs(fresh, name) != before
        expected = await fresh.info()
        assert (info.fingerprint, info.fusion) == (expected.fingerprint, expected.fusion)
    assert "loading the model again" not in caplog.text


async def test_weights_that_leave_bfloat16s_values_get_the_kernels_of_a_fresh_engine(
    folder_of, tmp_path, monkeypatch
):
    def round_all(tensors):
        tensors.update({name: one.bfloat16().float() for name, one in tensors.items()})

    async with running(trained(folder_of("llama"), tmp_path / "old", round_all)) as engine:
        await engine.load_weights(folder_of("llama"))
        async with running(folder_of("llama")) as fresh:
            assert await outputs(engine) == await outputs(fresh)
            assert (await engine.info()).fusion == (await fresh.info()).fusion

        def no_room(_):
            raise UsageError("there is no room")

        monkeypatch.setattr("abreast.engine.updates.live_model.load", no_room)
        with pytest.raises(ReplicaError, match="there is no room"):
            await engine.load_weights(str(tmp_path / "old"))
        with pytest.raises(ReplicaError, match="the engine failed"):  # its weights are mixed
            await outputs(engine)


async def test_a_file_that_is_read_once_stays_mapped_until_the_block_ends(tmp_path):
    def is_mapped():
        return any(one.path == str(file) for one in psutil.Process().memory_maps())

    save_file({"weight": torch.ones(1 << 16)}, file := tmp_path / "model.safetensors")
    mapped, ordinary = load_file(file)["weight"], torch.ones(1 << 16)
    with reading_once([mapped, ordinary]):
        assert mapped.all()
        del mapped
        assert is_mapped()
    await until(lambda: not is_mapped())
    assert ordinary.all()


def live_blocks():
    """Each segment's size and pool, with the sizes of the blocks that keep it from being freed."""
    return str(
        [
            (
                one["total_size"],
                one["segment_pool_id"],
                [block["size"] for block in one["blocks"] if block["state"] != "inactive"][:4],
            )
            for one in torch.cuda.memory_snapshot()
        ]
    )


@pytest.mark.gpu
async def test_sleep_frees_the_card_and_a_wake_without_room_can_be_tried_again(folder_of):
    gc.unfreeze()  # earlier engines may have frozen their garbage
    gc.collect()
    torch.cuda.empty_cache()
    others, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    settings = {"device": "cuda", "dtype": "bfloat16", "step_tokens": 128, "cache_tokens": 1 << 19}
    async with running(folder_of("wide_qwen2"), slots=4, **settings) as engine:
        before, awake = await outputs(engine), torch.cuda.memory_reserved() - others
        await engine.sleep()
        asleep = torch.cuda.memory_reserved()
        assert asleep - others < 0.05 * awake, live_blocks()
        torch.cuda.set_per_process_memory_fraction((asleep + awake / 2) / total)
        try:
            with pytest.raises(UsageError, match="too little free memory"):
                await engine.wake()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert torch.cuda.memory_reserved() - others < 0.05 * awake, live_blocks()
        await engine.wake()
        graph_steps = (await engine.counters())["graph_steps"]
        assert await outputs(engine) == before
        assert (await engine.counters())["graph_steps"] > graph_steps


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


async def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(folder_of, tmp_path):
    last = "model.layers.2.mlp.down_proj.weight"
    changes = {
        "lacks 1 of the model's weights": lambda tensors: tensors.pop(last),
        "no place for, such as extra": lambda tensors: tensors.update(extra=torch.ones(1)),
        rf"{last} .* has the shape \[3, 4\]": lambda t: t.update({last: torch.ones(3, 4)}),
        f"{last} .* holds NaN": lambda tensors: tensors[last].fill_(torch.nan),
    }
    folders = {
        message: trained(folder_of("llama"), tmp_path / str(number), change)
        for number, (message, change) in enumerate(changes.items())
    }
    for message in ("cannot load", "rms_norm_eps 0.5 in its config", "another chat template"):
        folders[message] = trained(folder_of("llama"), tmp_path / message)
    with open(tmp_path / "cannot load/model.safetensors", "r+b") as file:
        file.truncate(100_000)
    edit_json(tmp_path / "rms_norm_eps 0.5 in its config/config.json", rms_norm_eps=0.5)
    (tmp_path / "another chat template/chat_template.jinja").write_text("{{ messages }}")
    async with running(folder_of("llama")) as engine:
        before = await outputs(engine), await engine.info()
        for message, folder in folders.items():
            with pytest.raises(UsageError, match=message):
                await engine.load_weights(folder)
        assert (await outputs(engine), await engine.info()) == before

        resaved = trained(folder_of("llama"), tmp_path / "resaved")
        edit_json(tmp_path / "resaved/config.json", use_cache=False, pad_token_id=2)
        edit_json(tmp_path / "resaved/config.json", attention_dropout=0.5)
        await engine.sleep()
        with pytest.raises(ReplicaError, match="asleep"):
            await outputs(engine)
        await engine.load_weights(resaved)
        assert await outputs(engine) != before[0]
