"""Greedy tokens in float32 equal those of transformers' `generate`, on trained weights."""

import io

import PIL.Image
import PIL.ImageDraw
import pytest
from msgspec.structs import replace

from tests.engine.driving import Reference, answers, chat, running
from tests.hub_models import hub_folder


def drawing(colour):
    image, file = PIL.Image.new("RGB", (120, 90), "white"), io.BytesIO()
    PIL.ImageDraw.Draw(image).ellipse((30, 15, 90, 75), colour)
    image.save(file, "PNG")
    return file.getvalue()


def unsplit(request):
    return replace(request, processor_kwargs={"do_image_splitting": False})


BUDGET = {"max_tokens": 34, "ignore_eos": True}
TEXT = [chat(text, **BUDGET) for text in ("Describe a lighthouse.", "Count from one to thirty.")]
CASES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ([*TEXT, chat("Translate 雪 🦉", **BUDGET)], 112),
    "HuggingFaceTB/SmolVLM-256M-Instruct": (
        [
            unsplit(chat("Describe this.", drawing("green"), **BUDGET)),
            TEXT[0],
            unsplit(chat("How do they differ?", drawing("red"), drawing("blue"), **BUDGET)),
        ],
        192,
    ),
}


@pytest.mark.parametrize("name", CASES)
async def test_equals_generate(name):
    (requests, cache_tokens), reference = CASES[name], Reference(hub_folder(name))
    expected = [reference.generate(request, eos_token_id=None) for request in requests]
    # Steps are shorter than any prompt, and the cache cannot hold the replies together.
    async with running(name, step_tokens=13, threads=None, cache_tokens=cache_tokens) as engine:
        for request in requests:
            assert (
                await engine.tokenize(request) == reference.inputs(request)["input_ids"][0].tolist()
            )
        twice = [request for request in requests for _ in range(2)]
        replies = await answers(engine, twice)
        counters, info = await engine.counters(), await engine.info()
    assert [reply.token_ids for reply in replies[::2]] == expected
    assert [reply.token_ids for reply in replies[1::2]] == expected
    assert replies[0].text == reference.processor.decode(expected[0], skip_special_tokens=True)
    assert (
        min(counters["preemptions"], counters["cached_tokens"], counters["largest_batch"] - 1) > 0
    )
    assert info.exact
