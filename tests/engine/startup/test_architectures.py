"""Tiny random models of each family, against their own plain forward."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

from abreast.engine.kernels.cpu.panels import can_hold
from abreast.engine.layers import attention
from abreast.engine.layers.state import StateCache
from abreast.engine.runners.image_embeddings import ImageEmbeddings
from abreast.engine.startup import conversion, load, patterns
from abreast.model import complete
from tests.engine import tiny
from tests.engine.driving import Reference, answers, chat, running

TEXT_MODELS = ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "phi3", "gemma3"]
TEXT_MODELS += ["qwen2_moe", "mixtral", "gpt_oss"]
HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h", "granite_hybrid"]
HYBRIDS += ["lfm2_moe"]
VISION_MODELS = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3_vision", "llava", "qwen3_5_vision"]
VISION_MODELS += ["gemma4_small", "gemma4_moe", "gemma4_unified", "qwen3_5_moe_vision"]
ODD_MODELS = ["gemma2", "granite", "olmo2"]
# Some of the kinds of module that a model has once it is fused on a CPU.
FUSED = {
    **{name: {"Block"} for name in ("llama", "qwen2", "qwen3", "mistral", "phi3", "qwen3_vl")},
    **{name: {"Block", "SparseMLP"} for name in ("qwen3_moe", "gpt_oss")},
    **{name: {"Block", "GatedRecurrence"} for name in ("qwen3_5", "qwen3_next")},
    "lfm2": {"Block", "ShortConvolution", "RotaryAttention"},
    "granite": {"GraniteDecoderLayer", "RotaryAttention", "GatedMLP"},  # scales its residual
    "olmo2": {"Olmo2Attention", "GatedMLP"},  # norms all heads together
}
SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 3}
TOLERANCE = 2e-4


def text_requests():
    texts = ["Hi", "Longer than any window of these models, and several pages. " * 2, "x" * 33]
    return [chat(text, prompt_logprobs=0, **SCORED) for text in texts]


def image_requests():
    one, two, three = tiny.picture(1), tiny.picture(2, 30, 70), tiny.picture(3, 16, 16)
    alike = [chat("What is it?", tiny.picture(seed), **SCORED) for seed in range(4, 9)]
    return [chat("Compare", one, two, three, **SCORED), chat("Compare", two, one, **SCORED), *alike]


async def worst_error(engine, reference, requests):
    """The largest difference of any reported logprob from the reference's."""
    errors = []
    for request, reply in zip(requests, await answers(engine, requests), strict=True):
        expected = reference.logprobs(request, reply.token_ids)
        reported = (reply.prompt_logprobs or []) + reply.logprobs
        assert len(expected) == reply.prompt_tokens + 5
        assert len(reported) == (len(expected) if reply.prompt_logprobs else 6)
        for row, logprob in zip(expected[-len(reported) :], reported, strict=True):
            errors.append(abs(logprob.logprob - row[logprob.token_id]))
            best = row.topk(len(logprob.top)).values
            errors += [
                abs(top.logprob - value) for top, value in zip(logprob.top, best, strict=True)
            ]
        assert reply.token_ids == [logprob.top[0].token_id for logprob in reply.logprobs]
    return max(errors)


def module_kinds(engine):
    return {type(module).__name__ for module in engine._loaded.checkpoint.model.modules()}


@pytest.mark.parametrize("name", TEXT_MODELS + HYBRIDS + VISION_MODELS + ODD_MODELS)
async def test_matches_the_plain_forward(folder_of, device, name):
    requests = text_requests() + (image_requests() if name in VISION_MODELS else [])
    async with running(folder_of(name), device=device, step_tokens=29) as engine:
        assert await worst_error(engine, Reference(folder_of(name)), requests) < TOLERANCE
        info, counters = await engine.info(), await engine.counters()
        assert device != "cpu" or FUSED.get(name, set()) <= module_kinds(engine)
    assert counters["largest_batch"] > 1
    if name not in ODD_MODELS:
        assert info.exact
        assert not info.notes
        assert device == "cpu" or counters["graph_steps"] >= counters["steps"]


async def test_layers_that_share_keys_take_no_cache(folder_of):
    async with running(folder_of("gemma4_small")) as engine:
        cache = engine._loaded.runner.cache
    assert (list(cache.layers), cache.sources) == ([0, 1, 2], {3: 1, 4: 2})


async def test_dropped_deepstack_features_would_be_seen(folder_of, device, monkeypatch):
    monkeypatch.setattr(ImageEmbeddings, "attach", lambda *_: [])
    reference = Reference(folder_of("qwen3_vl"))
    async with running(folder_of("qwen3_vl"), device=device) as engine:
        assert await worst_error(engine, reference, text_requests()) < TOLERANCE
        assert await worst_error(engine, reference, image_requests()) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "nemotron_h"])
async def test_a_stale_state_would_be_seen(folder_of, monkeypatch, name):
    reference, requests = Reference(folder_of(name)), [chat(x * 30, **SCORED) for x in "ab"]
    async with running(folder_of(name)) as engine:
        for _ in range(2):
            assert await worst_error(engine, reference, requests) < TOLERANCE
        assert (await engine.counters())["cached_tokens"] == 2 * 32
        monkeypatch.setattr(StateCache, "copy", lambda *_: None)
        await complete(engine, chat("c" * 60, max_tokens=1))
        assert await worst_error(engine, reference, requests[:1]) > 100 * TOLERANCE


def count_loads(monkeypatch):
    loads, read = [], load.load_checkpoint
    monkeypatch.setattr(load, "load_checkpoint", lambda given: loads.append(1) or read(given))
    return loads


async def test_an_unknown_hybrid_is_loaded_once_runs_alone_and_says_so(folder_of, monkeypatch):
    loads = count_loads(monkeypatch)
    async with running(folder_of("jamba")) as engine:
        assert await worst_error(engine, Reference(folder_of("jamba")), text_requests()) < 5e-3
        info = await engine.info()
    assert (info.slots, info.exact, len(loads)) == (1, False, 1)
    assert "--engine vllm" in info.notes[0]


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
async def test_a_wrong_paged_path_is_caught_at_load(folder_of, monkeypatch, name):
    monkeypatch.setattr(attention, "_window", lambda *_: 2)
    loads = count_loads(monkeypatch)
    requests = (image_requests()[:3] if name in VISION_MODELS else []) + text_requests()
    async with running(folder_of(name)) as engine:
        assert await worst_error(engine, Reference(folder_of(name)), requests) < TOLERANCE
        assert "differ from the plain forward" in (await engine.info()).notes[0]
    assert len(loads) == 1


async def test_a_wrongly_placed_image_is_caught_at_load(folder_of, monkeypatch):
    monkeypatch.setattr(ImageEmbeddings, "_with_images", lambda _, words, batch: words)
    loads, reference = count_loads(monkeypatch), Reference(folder_of("llava"))
    async with running(folder_of("llava")) as engine:
        assert await worst_error(engine, reference, image_requests()[:2]) < TOLERANCE
        assert "differ from the plain forward" in (await engine.info()).notes[0]
    assert len(loads) == 1


async def test_a_state_layer_that_differs_is_caught_at_load(folder_of, tmp_path, monkeypatch):
    folder = shutil.copytree(folder_of("nemotron_h"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"mamba_hidden_act": "relu"}
    (folder / "config.json").write_text(json.dumps(config))
    loads = count_loads(monkeypatch)
    async with running(str(folder)) as engine:
        assert await worst_error(engine, Reference(folder), text_requests()[:1]) < TOLERANCE
        assert "its state layers compute" in (await engine.info()).notes[0]
    assert len(loads) == 1


async def test_a_hybrid_that_is_not_tested_with_images_passes_the_probe(folder_of, monkeypatch):
    monkeypatch.setattr(conversion, "_TESTED_VISION", set())
    async with running(folder_of("qwen3_5_vision")) as engine:
        assert (await engine.info()).exact


async def test_a_hybrid_loads_without_advice_to_install_other_kernels(folder_of, monkeypatch):
    log, records = logging.getLogger("transformers.integrations.hub_kernels"), []
    log.warning_once.cache_clear()
    monkeypatch.setattr(log, "handle", records.append)
    async with running(folder_of("qwen3_5")):
        assert not records
    log.warning_once.cache_clear()
    Reference(folder_of("qwen3_5")).logprobs(chat("Hi"), [])
    assert "much slower" in records[0].getMessage()


async def test_a_context_of_one_token_is_checked_without_cutting_it(folder_of):
    async with running(folder_of("llama"), max_context=1) as engine:
        assert (await engine.info()).exact


@pytest.mark.skipif(not can_hold(torch.zeros(1)), reason="this processor has no panel kernel")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral"])  # biases, head norms, a window
async def test_a_compiled_layer_gives_the_bits_of_its_parts(
    folder_of, tmp_path, monkeypatch, name, dtype
):
    folder = shutil.copytree(folder_of(name), tmp_path / "model")
    Reference(folder_of(name)).model.bfloat16().save_pretrained(folder)  # as most checkpoints are

    async def logprobs(kind):
        async with running(str(folder), dtype=dtype) as engine:
            assert kind in module_kinds(engine)
            return [reply.logprobs for reply in await answers(engine, text_requests())]

    compiled = await logprobs("CompiledBlock")
    monkeypatch.setattr(patterns, "_compiled_block", lambda *_: None)
    assert await logprobs("Block") == compiled
    assert all(compiled)


async def test_a_fusion_that_disagrees_is_dropped(folder_of, monkeypatch):
    monkeypatch.setattr(patterns.fused.GatedMLP, "forward", lambda _, x: torch.ones_like(x))
    async with running(folder_of("llama")) as engine:
        assert "LlamaMLP" in module_kinds(engine)
        assert await worst_error(engine, Reference(folder_of("llama")), text_requests()) < TOLERANCE


async def test_rope_that_changes_with_length(folder_of, tmp_path):
    folder = Path(shutil.copytree(folder_of("phi3"), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    config["rope_parameters"] |= {"rope_type": "longrope", "original_max_position_embeddings": 64}
    config["rope_parameters"] |= factors
    config["original_max_position_embeddings"] = 64
    (folder / "config.json").write_text(json.dumps(config))
    short, long = text_requests()[:2]
    async with running(str(folder)) as engine:
        assert await worst_error(engine, Reference(folder), [short]) < TOLERANCE
        assert (await engine.info()).context == 64
        assert (await complete(engine, chat("Hi", max_tokens=99))).reduced_max_tokens
    async with running(str(folder), max_context=200) as engine:
        assert await worst_error(engine, Reference(folder), [long]) < TOLERANCE
        crossing = chat("x" * 40, max_tokens=16, ignore_eos=True)
        reply = await complete(engine, crossing)
    assert reply.prompt_tokens < 64 < reply.prompt_tokens + 8
    uncached = Reference(folder).generate(crossing, eos_token_id=None, use_cache=False)
    assert reply.token_ids == uncached
