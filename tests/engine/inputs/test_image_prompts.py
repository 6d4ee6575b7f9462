"""Requests with images: processor options, shared work, and failures that affect no other."""

import asyncio
import threading
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace

from abreast.engine.inputs import pixel_values
from abreast.engine.inputs.image_preprocessor import ImagePreprocessor
from abreast.engine.runners import image_embeddings
from abreast.engine.runners.vision_tower import VisionTower
from abreast.engine.startup import conversion
from abreast.errors import ReplicaError, RequestError
from abreast.model import complete
from tests.engine import tiny
from tests.engine.driving import answers, chat, running

LONG = {"max_tokens": 24, "ignore_eos": True}


@pytest.fixture
async def seeing(folder_of):
    async with running(folder_of("smolvlm")) as engine:
        yield engine


async def test_processor_options(seeing):
    request = chat("Hi", tiny.picture(0), max_tokens=1)
    unsplit = replace(request, processor_kwargs={"do_image_splitting": False})
    counts = [(await seeing.tokenize(one)).count(tiny.ID["<image>"]) for one in (request, unsplit)]
    assert counts == [80, 16]
    with pytest.raises(RequestError, match=r"no option splitting; it has .*do_image_splitting"):
        await complete(seeing, replace(request, processor_kwargs={"splitting": False}))


async def test_an_image_is_encoded_once_and_never_mistaken_for_another(seeing):
    asked = [(0, "One"), (0, "One"), (0, "Two"), (1, "One")]
    requests = [chat(text, tiny.picture(seed), logprobs=0, max_tokens=2) for seed, text in asked]
    replies = await answers(seeing, requests, 1)
    assert (await seeing.counters())["images_encoded"] == 2
    assert [reply.cached_tokens > 80 for reply in replies] == [False, True, True, False]
    assert replies[0].logprobs == replies[1].logprobs != replies[3].logprobs


async def test_requests_do_not_change_the_default_dtype(folder_of, monkeypatch):
    """It belongs to the process, so two threads that each set and restore it can leave it set."""
    async with running(folder_of("qwen3_vl"), dtype="bfloat16") as engine:
        monkeypatch.setattr(torch, "set_default_dtype", changes := Mock())
        await complete(engine, chat("Hi", tiny.picture(0), max_tokens=1))
    changes.assert_not_called()


async def test_bad_images_fail_alone(seeing, folder_of):
    with pytest.raises(RequestError, match="image"):
        await complete(seeing, chat("Hi", b"not a picture"))
    with pytest.raises(RequestError, match=r"2 <image> markers for 1 image$"):
        await complete(seeing, chat("Hi <image>", tiny.picture(0)))
    async with running(folder_of("qwen3_vl")) as engine:
        with pytest.raises(RequestError, match="900x3"):
            await complete(engine, chat("Hi", tiny.picture(0, 900, 3)))


async def test_a_failure_on_an_image_is_named_and_not_remembered(folder_of, monkeypatch):
    request = chat("Hi", tiny.picture(0), max_tokens=1)
    async with running(folder_of("qwen3_vl")) as engine:
        processor = engine._loaded.prompts._images._processor.image_processor
        with monkeypatch.context() as patch:
            patch.setattr(type(processor), "preprocess", Mock(side_effect=MemoryError))
            with pytest.raises(RequestError, match="MemoryError"):
                await complete(engine, request)
        assert len((await complete(engine, request)).token_ids) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_vision", {"size": {"height": 64, "width": 64}}),
        ("qwen3_vl", {"patch_size": 8}),
        ("qwen3_5_vision", {"patch_size": 8}),
        ("llava", {"do_center_crop": False}),
    ],
)
async def test_pixels_that_the_tower_cannot_take_fail_alone(folder_of, device, name, options):
    good = chat("Hi", tiny.picture(0), logprobs=0, **LONG)
    bad = replace(good, processor_kwargs=options)
    async with running(folder_of(name), device=device) as engine:
        expected = (await complete(engine, good)).logprobs
        for _ in range(2):  # the second time, the prefix cache must not supply the image's pages
            calls = [complete(engine, request) for request in (good, bad, bad)]
            beside, *errors = await asyncio.gather(*calls, return_exceptions=True)
            assert beside.logprobs == expected
            assert [type(error) for error in errors] == [RequestError] * 2
        counters = await engine.counters()
    assert counters["free_pages"] == counters["pages"]


async def test_an_image_that_met_a_full_memory_may_be_sent_again(seeing, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    request = chat("Hi", tiny.picture(0), **LONG)
    with monkeypatch.context() as patch:
        patch.setattr(VisionTower, "_run", fail)
        with pytest.raises(ReplicaError, match="no room"):
            await complete(seeing, request)
    assert (await complete(seeing, request)).cached_tokens == 0


async def test_such_pixels_fail_alone_without_batching_too(folder_of, monkeypatch):
    monkeypatch.setattr(conversion, "_ATTENTION_LAYERS", set())
    good = chat("Hi", tiny.picture(0), **LONG)
    async with running(folder_of("gemma3_vision")) as engine:
        assert (await engine.info()).slots == 1
        with pytest.raises(RequestError, match="cannot read an image as it was processed"):
            await complete(engine, replace(good, processor_kwargs={"size": [64, 64]}))
        with pytest.raises(RequestError, match="keeps for images"):
            await complete(engine, chat("<image_soft_token>", tiny.picture(0)))
        assert (await complete(engine, good)).completion_tokens == 24


async def test_pixels_that_were_dropped_are_made_again_off_the_step_thread(folder_of, monkeypatch):
    requests = [chat("Hi", tiny.picture(seed), logprobs=0, max_tokens=2) for seed in range(12)]
    threads, preprocess = [], ImagePreprocessor.__call__

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return preprocess(*arguments)

    monkeypatch.setattr(ImagePreprocessor, "__call__", noting)
    async with running(folder_of("qwen3_vl"), prefix_cache=False) as engine:
        monkeypatch.setitem(image_embeddings.FEATURE_BYTES, "cpu", 0)
        expected = await answers(engine, requests)
        monkeypatch.setattr(pixel_values, "_PIXEL_BYTES", 0)
        again = await answers(engine, requests)
    assert [reply.logprobs for reply in again] == [reply.logprobs for reply in expected]
    assert sum(name.startswith("abreast-pixels") for name in threads) >= 11
    assert "abreast-steps" not in threads
