"""Tokens and logprobs are bit-identical however the work is arranged.

A CPU runs a small workload on tiny models. A GPU runs 1,000 requests in bfloat16 and 100 in
float32, some of 8,000 tokens, on models of real width.
"""

import asyncio
import random
import re
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from abreast import Fleet
from abreast.engine.kernels.cpu.matmul import Weight
from abreast.engine.scheduling.bursts import MAX_BURST
from abreast.engine.startup import probes
from tests.engine import tiny
from tests.engine.drafting import RANDOM, RIGHT, WRONG, force_drafts, stepper_of
from tests.engine.driving import answers, chat, running

ON_A_GPU = [*(name for name in tiny.CONFIGS if "wide" in name), "qwen3_moe"]
SAMPLINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 0.6, "top_p": 0.9, "top_k": 20},
    {"temperature": 1.2, "min_p": 0.05, "repetition_penalty": 1.3, "min_tokens": 3},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "stop": ("a", "e!")},
]


def workload(count, longest, images, long_replies=None, long_tokens=60):
    rng = random.Random(0)
    stems = ["".join(rng.choices("abcdefgh ", k=30)) for _ in range(4)]
    pictures = [tiny.picture(seed, 48 + seed % 3 * 80, 24 + seed % 2 * 16) for seed in range(12)]
    requests = []
    for index in range(count):
        length = longest if index in (0, count // 2, count - 1) else rng.randrange(1, longest // 20)
        text = rng.choice(stems) + "".join(rng.choices("abcdefgh ", k=length))
        shown = rng.sample(pictures, rng.choice([0, 1, 2])) if images and length < longest else []
        sampling = SAMPLINGS[index % len(SAMPLINGS)] | {"seed": index, "logprobs": index % 4}
        if index % 7 == 0 and not shown:
            sampling["prompt_logprobs"] = 2
        if index % 11 == 3:
            sampling["logit_bias"] = {100 + index % 7: 2.0, 50: -1.0}
        if index % 250 == 62:  # few, since the host cannot run ahead while one runs
            sampling["regex"] = "[a-z]{12}"
        # A run of long replies outgrows a small cache, which forces preemption.
        is_long = index < (long_replies or 10 + count // 25)
        budget = long_tokens if is_long else rng.randrange(3, 10)
        request = chat(text, *shown, max_tokens=budget, ignore_eos=is_long, **sampling)
        requests.append(replace(request, tempered_logprobs=index % 2 == 0))
    return requests


def bits(replies):
    return [(r.token_ids, r.text, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in replies]


def assert_same(got, expected, case):
    different = [
        i for i, (a, b) in enumerate(zip(bits(got), bits(expected), strict=True)) if a != b
    ]
    assert not different, case


def force_bursts(engine):
    """Make steps overlap as on a GPU, in the longest bursts."""
    stepper = stepper_of(engine)
    stepper._lookahead, stepper._bursts.limit = 2, lambda _: MAX_BURST


async def assert_continues(engine, requests, expected):
    kept = [len(reply.token_ids) // 2 for reply in expected]
    continued = [
        replace(request, generated=tuple(reply.token_ids[:count]))
        for request, reply, count in zip(requests, expected, kept, strict=True)
    ]
    for rest, whole, count in zip(await answers(engine, continued), expected, kept, strict=True):
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[count:], whole.logprobs[count:])
        assert whole.text.endswith(rest.text)
        assert rest.completion_tokens == whole.completion_tokens


async def assert_exact(folder, requests, longest, context, **base):
    base = {"slots": 256, "max_context": context} | base
    async with running(folder, speculate=False, **base) as engine:
        assert (await engine.info()).exact
        expected = await answers(engine, requests, 1)
        assert (await engine.counters())["largest_batch"] == 1
        assert_same((await answers(engine, requests[::-1], 32))[::-1], expected, "warm, reversed")
        assert (await engine.counters())["cached_tokens"] > 0
        await assert_continues(engine, requests, expected)
    cases = {  # settings, and the share of right guesses; None leaves the real drafter
        "all at once": ({"prefix_cache": False, "threads": 3}, RIGHT),
        "small chunks": ({"step_tokens": longest // 20 + 18, "threads": 2}, RANDOM),
        "preempted, eager": ({"cache_tokens": context, "graphs": False}, None),
    }
    for case, (settings, share) in cases.items():
        async with running(folder, **(base | settings)) as engine:
            counters = await assert_same_with_drafts(engine, requests, expected, share, case)
            if share == RIGHT:
                await assert_continues(engine, requests, expected)
                await assert_same_with_drafts(engine, requests, expected, WRONG, "wrong drafts")
        assert counters["largest_batch"] > 1
        assert counters["preemptions"] > 0 or "preempted" not in case
    return expected


async def assert_same_with_drafts(engine, requests, expected, share, case):
    before = await engine.counters()
    force_drafts(engine, requests, expected, share)
    # The long replies come last, so that prefills leave room for their drafts.
    replies = (await answers(engine, requests[::-1]))[::-1]
    assert_same(replies, expected, case)
    counters = await engine.counters()
    assert counters["drafted_tokens"] > before["drafted_tokens"]
    if share is not None:
        assert any(reply.accepted_tokens for reply in replies) == (share != WRONG), case
    return counters


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "smolvlm", "qwen3_vl", "gemma3_vision"])
async def test_on_a_cpu(folder_of, name, dtype):
    requests = workload(20, 100, name in tiny.PROCESSORS)
    await assert_exact(folder_of(name), requests, 100, 320, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("qwen3_5_vision", "lfm2")),
        ("nemotron_h", "bfloat16"),  # its logits are float32 all the same
        *((name, "bfloat16") for name in ("qwen3_5_moe", "qwen3_next", "granite_hybrid")),
    ],
)
async def test_hybrids_on_a_cpu(folder_of, name, dtype):
    await test_on_a_cpu(folder_of, name, dtype)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe"])
async def test_other_mixtures_of_experts_on_a_cpu(folder_of, name):
    await test_on_a_cpu(folder_of, name, "bfloat16")


@pytest.mark.parametrize("cache_tokens", [320, 4000])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_vision"])
async def test_steps_that_overlap_and_come_in_bursts_as_on_a_gpu(folder_of, name, cache_tokens):
    requests = workload(20, 100, images=True)
    early = {"stop_token_ids": tuple(range(100, 120)), "min_tokens": 5, "max_tokens": 60}
    requests += [
        chat("Hi", temperature=2, seed=seed, logprobs=1, **early) for seed in range(20, 24)
    ]
    requests.append(chat("Hi", regex="[a-z]{9}", logprobs=0, seed=24))
    settings = {"max_context": 320, "cache_tokens": cache_tokens, "step_tokens": 40}
    async with running(folder_of(name), **settings) as engine:
        expected = await answers(engine, requests)
        force_bursts(engine)

        async def abandon(request):
            async with aclosing(engine.stream(request)) as stream:
                await anext(stream)

        replies, *_ = await asyncio.gather(answers(engine, requests), *map(abandon, requests))
        assert_same(replies, expected, "overlapped, beside cancelled requests")
        force_drafts(engine, requests, expected, RANDOM)
        replies, *_ = await asyncio.gather(answers(engine, requests), *map(abandon, requests))
        assert_same(replies, expected, "the same with drafts")


@pytest.mark.parametrize("cache_tokens", [320, 4000])
async def test_constraints_hold_at_every_step_of_a_burst(folder_of, device, cache_tokens):
    # Each token changes the next one's mask, and the replies end at different steps of a burst.
    # No two of the long ones fit in the small cache, which forces preemption.
    patterns = [f"([a-z][0-9][A-Z]){{{times}}}" for times in (*range(1, 17), *range(70, 74))]
    requests = [
        chat("Hi", regex=pattern, temperature=1, seed=seed, logprobs=0, max_tokens=250)
        for seed, pattern in enumerate(patterns)
    ]
    requests += [chat("Hi", temperature=1, seed=seed, max_tokens=seed) for seed in (30, 45)]
    settings = {"max_context": 320, "cache_tokens": cache_tokens, "speculate": False}
    async with running(folder_of("qwen2"), device=device, **settings) as engine:
        expected = await answers(engine, requests, 1)
        stepper, lengths = stepper_of(engine), []
        force_bursts(engine)
        stepper._bursts.observe = lambda steps, _: lengths.append(steps)
        assert_same(await answers(engine, requests), expected, "in bursts")
        assert ((await engine.counters())["preemptions"] > 0) == (cache_tokens == 320)
    assert MAX_BURST in lengths
    assert all(map(re.fullmatch, patterns, [reply.text for reply in expected]))


async def test_a_chunk_under_a_constraint_does_not_wait_for_the_next_burst(folder_of):
    request = replace(chat("Hi", regex="[a-z]{200}", max_tokens=25), chunk_seconds=0)
    async with running(folder_of("qwen2"), speculate=False) as engine:
        stepper, events = stepper_of(engine), []
        force_bursts(engine)
        advance, report = stepper._runner.advance, engine._steps._report
        stepper._runner.advance = lambda: events.append("pass") or advance()
        engine._steps._report = lambda sent: events.extend(["chunk"] * len(sent)) or report(sent)
        await answers(engine, [request])
    passes = [events[:at].count("pass") for at, event in enumerate(events) if event == "chunk"]
    assert passes == [2, 10, 18, 25]  # for tokens 1, 9, 17 and 25


async def test_256_sequences_in_a_batch_and_two_replicas(folder_of):
    requests = [chat(f"{i}", max_tokens=12, temperature=1, seed=i, logprobs=1) for i in range(256)]
    async with running(folder_of("llama"), slots=256, step_tokens=8192) as engine:
        expected = await answers(engine, requests, 4)
        longer = [replace(one, sampling=replace(one.sampling, max_tokens=40)) for one in requests]
        together = await answers(engine, longer)
        assert (await engine.counters())["largest_batch"] > 128
    assert [reply.logprobs[:12] for reply in together] == [reply.logprobs for reply in expected]
    settings = {"replicas": 2, "dtype": "float32", "engine_args": {"device": "cpu"}}
    async with Fleet(folder_of("llama"), **settings) as fleet:
        replies = await answers(fleet, requests)
    assert {reply.replica for reply in replies} == {0, 1}
    assert_same(replies, expected, "two replicas")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
async def test_float32_on_a_gpu(folder_of, name):
    """It has fewer requests, because its matrix products do not use the tensor cores."""
    tokens = 60 if "wide" in name else 150  # with 60, the tiny model preempts none
    requests = workload(100, 8000, name in tiny.PROCESSORS, long_replies=50, long_tokens=tokens)
    base = {"device": "cuda", "dtype": "float32", "cache_tokens": 50_000, "slots": 128}
    await assert_exact(folder_of(name), requests, 8000, 8448, **base)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
async def test_on_a_gpu(folder_of, name):
    requests = workload(1000, 8000, name in tiny.PROCESSORS)
    base = {"device": "cuda", "dtype": "bfloat16", "cache_tokens": 200_000}
    expected = await assert_exact(folder_of(name), requests, 8000, 8448, **base)
    if name != "qwen3_moe":
        settings = {"replicas": 2, "dtype": "bfloat16", "engine_args": {"cache_tokens": 50_000}}
        async with Fleet(folder_of(name), **settings) as fleet:
            replies = await answers(fleet, requests)
        assert {reply.replica for reply in replies} == {0, 1}
        assert_same(replies, expected, "two replicas on one card")


async def test_a_processor_that_is_not_exact_is_reported(folder_of, monkeypatch):
    call = Weight.__call__
    monkeypatch.setattr(
        Weight, "__call__", lambda w, x, *rest: call(w, x, *rest) * (1 + 1e-6 * (x.shape[-2] > 64))
    )
    assert probes.INVARIANCE_TOKENS["cpu"] > 64
    async with running(folder_of("llama")) as engine:
        info = await engine.info()
    assert info.exact is False
    assert "vary with the batch" in info.notes[0]
    assert stepper_of(engine)._speculator is None
