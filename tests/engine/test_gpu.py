"""What only a GPU has: memory to divide, and float16."""

import pytest
import torch

from abreast import Fleet
from tests.engine import tiny
from tests.engine.driving import answers, chat, running

pytestmark = pytest.mark.gpu


async def test_two_replicas_divide_the_card(folder_of):
    share, page_bytes = 0.25, 16 * 2 * 2 * 2 * 128 * 2  # tokens, layers, K and V, heads, bytes
    settings = {"replicas": 2, "engine_args": {"memory_fraction": share}}
    requests = [
        chat("What?", tiny.picture(seed), max_tokens=8, ignore_eos=True) for seed in range(8)
    ]
    async with Fleet(folder_of("wide_qwen3_vl"), **settings) as fleet:
        replies = await answers(fleet, requests)
        cache_bytes = (await fleet.counters())["pages"] * page_bytes
    assert {(reply.replica, reply.completion_tokens) for reply in replies} == {(0, 8), (1, 8)}
    assert 0.1 < cache_bytes / (share * torch.cuda.mem_get_info()[1]) < 1


async def test_float16_is_close_to_float32_and_exact(folder_of):
    request, scores = chat("Hello there", max_tokens=0, prompt_logprobs=0), []
    for dtype in ("float16", "float32"):
        async with running(folder_of("qwen2"), device="cuda", dtype=dtype) as engine:
            [reply] = await answers(engine, [request])
            assert (await engine.info()).exact
        scores.append([logprob.logprob for logprob in reply.prompt_logprobs])
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
