"""Speculation as users meet it: on by default, counted, and absent from `abreast bench`."""

import aiohttp
import pytest
from msgspec.structs import replace

import abreast
from abreast.model import Request, Sampling
from abreast.server.app import listening
from abreast.server.service import Service
from abreast.server.settings import ServerSettings
from tests.engine.drafting import RIGHT, WRONG, force_drafts
from tests.engine.driving import answers, chat, running
from tests.fakes.command import abreast as command

LOOPING = {"max_tokens": 120, "ignore_eos": True, "frequency_penalty": -2.0}


async def test_a_reply_that_repeats_itself_takes_fewer_steps_and_all_counts_say_so(
    folder_of, tmp_path
):
    async with running(folder_of("llama")) as engine:
        rows = [{"prompt": "Hello", "answer": "1"}]
        run = await abreast.aevaluate(engine, rows, out=tmp_path / "run", **LOOPING)
        counters, service = await engine.counters(), Service(engine, ServerSettings(port=0))
        await service.load()
        async with listening(service) as url, aiohttp.request("GET", f"{url}/metrics") as page:
            metrics = await page.text()
    drafted, accepted = counters["drafted_tokens"], counters["accepted_tokens"]
    assert 0 < accepted <= drafted
    assert counters["steps"] == 120 - accepted
    assert run.summary.tokens_per_step == pytest.approx(120 / counters["steps"])
    assert f"abreast_drafted_tokens_total {drafted:.1f}" in metrics
    assert f"abreast_accepted_tokens_total {accepted:.1f}" in metrics


async def test_the_next_turn_finds_only_accepted_tokens_in_the_prefix_cache(folder_of):
    sampling = Sampling(max_tokens=60, ignore_eos=True, temperature=1, logprobs=0)
    first = Request(prompt=list(range(40, 50)), sampling=sampling)
    async with running(folder_of("llama"), speculate=False, prefix_cache=False) as engine:
        [reply] = await answers(engine, [first])
        second = replace(first, prompt=[*first.prompt, *reply.token_ids, 41])
        [expected] = await answers(engine, [second])
    async with running(folder_of("llama")) as engine:
        force_drafts(engine, [first], [reply], WRONG)
        await answers(engine, [first])
        [found] = await answers(engine, [second])
    assert found.cached_tokens == 64
    assert found.logprobs == expected.logprobs


async def test_a_draft_that_runs_past_a_stop_or_a_budget_adds_nothing(folder_of):
    whole = chat("Hello", max_tokens=40, ignore_eos=True, temperature=1, logprobs=0)
    async with running(folder_of("llama")) as engine:
        [reply] = await answers(engine, [whole])
        stops = [{"stop_token_ids": (token,)} for token in reply.token_ids[5:20]]
        budgets = [{"max_tokens": count} for count in range(1, 20)]
        requests = [
            replace(whole, sampling=replace(whole.sampling, **one)) for one in stops + budgets
        ]
        force_drafts(engine, [whole], [reply], RIGHT)
        replies = await answers(engine, requests, 2)
    ends = [1 + reply.token_ids.index(token) for token in reply.token_ids[5:20]] + [*range(1, 20)]
    assert [one.logprobs for one in replies] == [reply.logprobs[:end] for end in ends]
    assert all(one.accepted_tokens < one.completion_tokens for one in replies)
    assert sum(one.accepted_tokens for one in replies) > len(replies)


async def test_a_drafted_reply_equals_a_plain_one(folder_of):
    request = chat("Hello", max_tokens=40, ignore_eos=True, temperature=1, logprobs=0)
    async with running(folder_of("llama"), speculate=False) as engine:
        [plain] = await answers(engine, [request])
    async with running(folder_of("llama")) as engine:
        force_drafts(engine, [request], [plain], RIGHT)
        [drafted] = await answers(engine, [request])
    assert drafted.accepted_tokens and not plain.accepted_tokens
    assert (drafted == plain, drafted != plain) == (True, False)
    other = replace(plain, finish_reason="stop")
    assert (drafted == other, drafted != other) == (False, True)


async def test_bench_measures_without_it(folder_of):
    flags = "--input-len", 40, "--output-len", 200, "--num-prompts", 1, "--dtype", "float32"
    ended = await command("bench", folder_of("llama"), "--json", *flags)
    assert ended.json["total_output_tokens"] == 200
    assert ended.json["accepted_draft_tokens"] == 0
