"""Speculation on one GPU, on and off: replayed reasoning traces, and drafts that never match.

python -m benchmarks.gpu.speculation [TRACES.jsonl.gz] [--shape SHAPE] [--worst-case]

A line of TRACES has a `prompt` and its `replies`, all as token ids. The whole engine runs on
random weights, but before each draw the trace's own token gets the highest logit. The drafter
sees only what has been drawn.
"""

import argparse
import asyncio
import gzip
import json
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from abreast import Request, Sampling
from abreast.engine import Engine
from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.records import DRAW
from abreast.engine.kernels.transfer import upload
from abreast.engine.outputs.sampler import Sampler
from abreast.engine.speculation.ngrams import NgramDrafter
from abreast.engine_settings import EngineSettings
from abreast.model import complete
from benchmarks.gpu import host, shapes, workloads

_SURE = 60.0  # a logit that no noise can beat
_SLOT, _POSITION = (DRAW.fields[name][1] // 4 for name in ("slot", "position"))
_SETTINGS = {"slots": 256, "max_context": 32_768}


@asynccontextmanager
async def running(shape, speculate, **settings):
    settings = _SETTINGS | settings
    engine = Engine(EngineSettings(model=shapes.saved(shape), speculate=speculate, **settings))
    try:
        yield engine
    finally:
        await engine.aclose()


async def timed(engine, requests):
    began = time.perf_counter()
    replies = await asyncio.gather(*(complete(engine, request) for request in requests))
    return replies, time.perf_counter() - began


@contextmanager
def replaying(traces, device):
    """Make the request with seed i draw the tokens of traces[i]."""
    tokens = np.zeros((len(traces), max(map(len, traces))), np.int32)
    for row, trace in zip(tokens, traces, strict=True):
        row[: len(trace)] = trace
    tokens, kernels = torch.from_numpy(tokens).to(device), kernels_for(device)
    in_slot = tokens.new_zeros(_SETTINGS["slots"])
    start, draw = Sampler.start, kernels.draw

    def start_trace(sampler, replies):
        slots, seeds = upload(
            np.array([(r.sequence.slot, r.sampling.seed) for r in replies]), device
        ).T
        in_slot[slots] = seeds.int()
        start(sampler, replies)

    def draw_trace(logits, how, state):
        records = how.view(-1, DRAW.itemsize // 4)
        wanted = tokens[
            in_slot[records[:, _SLOT]], records[:, _POSITION].clamp(max=len(tokens.T) - 1)
        ]
        return draw(logits.scatter_(1, wanted.long()[:, None], _SURE), how, state)

    with patch.object(Sampler, "start", start_trace), patch.object(kernels, "draw", draw_trace):
        yield


async def replay(engine, samples):
    """The replies to (prompt, trace) pairs, which all start together, and their time."""
    settings = {"temperature": 0.6, "top_p": 0.95, "ignore_eos": True}
    requests = [
        Request(prompt=prompt, sampling=Sampling(max_tokens=len(trace), seed=seed, **settings))
        for seed, (prompt, trace) in enumerate(samples)
    ]
    traces = [trace for _, trace in samples]
    with replaying(traces, engine._loaded.runner.latest.device):
        replies, seconds = await timed(engine, requests)
    assert [reply.token_ids for reply in replies] == traces
    return replies, seconds


async def fitting(engine, samples):
    """The first samples, as many as the engine can hold whole at once."""
    room = (await engine.counters())["pages"] * 16
    needed = np.cumsum([len(prompt) + len(trace) + 64 for prompt, trace in samples])
    return samples[: min((await engine.info()).slots, int(needed.searchsorted(room)))]


async def replay_once(shape, samples, speculate):
    """Returns the samples that fitted, and their tokens a second."""
    async with running(shape, speculate) as engine:
        samples = await fitting(engine, samples)
        # Other prompts, so that the warm-up leaves nothing to draft from.
        await replay(engine, [([1, *prompt], trace[:64]) for prompt, trace in samples])
        before = await engine.counters()
        with host.IdleMeter() as idle:
            replies, seconds = await replay(engine, samples)
        drafted = (await engine.counters())["drafted_tokens"] - before["drafted_tokens"]
    tokens = sum(reply.completion_tokens for reply in replies)
    steps = tokens - sum(reply.accepted_tokens for reply in replies)
    print(
        f"{shape} replay, speculate={speculate}: {len(samples)} replies, {tokens:,} tokens in "
        f"{seconds:.1f} s, {tokens / seconds:,.0f} tokens/s, {tokens / steps:.2f} tokens a step "
        f"from {1 + drafted / steps:.1f} computed, GPU idle {idle.share:.1%}",
        flush=True,
    )
    return samples, tokens / seconds


def replay_in_process(*arguments):
    return asyncio.run(replay_once(*arguments))


def compare_replay(shape, path):
    """Each engine has a process of its own, so that both find the card empty."""
    with gzip.open(path) as lines:
        groups = [json.loads(line) for line in lines]
    samples = [(group["prompt"], trace) for group in groups for trace in group["replies"]]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        samples, on = pool.submit(replay_in_process, shape, samples, True).result()
        same, off = pool.submit(replay_in_process, shape, samples, False).result()
    assert len(same) == len(samples)
    print(f"{shape} replay: {on / off:.2f}x", flush=True)


async def compare_worst_case(shape, rounds):
    """The real drafter runs, and claims its usual chances, but every guess becomes token 0."""
    propose = NgramDrafter.propose

    def propose_wrongly(drafter, slots, tokens, counts, drafts):
        propose(drafter, slots, tokens, counts, drafts)
        drafts.tokens.zero_()

    seconds = {True: [], False: []}
    async with (
        running(shape, True, cache_tokens=150_000) as on,
        running(shape, False, cache_tokens=150_000) as off,
    ):
        with patch.object(NgramDrafter, "propose", propose_wrongly):
            for _ in range(1 + rounds):  # the first warms up
                requests = workloads.TEXT["greedy"]()
                for engine in (on, off):
                    seconds[engine is on].append((await timed(engine, requests))[1])
        counters = await on.counters()
    ratios = [plain / drafting for drafting, plain in zip(*seconds.values(), strict=True)][1:]
    print(
        f"{shape} worst case: {statistics.median(ratios):.3f}x ({min(ratios):.3f}-"
        f"{max(ratios):.3f}) of {256 * 256 / statistics.median(seconds[False][1:]):,.0f} tokens/s; "
        f"{counters['drafted_tokens']:,} tokens drafted, {counters['accepted_tokens']:,} accepted",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", metavar="TRACES")
    parser.add_argument("--shape", default="qwen2-1.5b", choices=shapes.CONFIGS)
    parser.add_argument("--worst-case", action="store_true")
    parser.add_argument("--rounds", type=int, default=5, help="of the worst case")
    options = parser.parse_args()
    if not (options.traces or options.worst_case):
        parser.error("give a file of traces, or --worst-case")
    print(f"{torch.cuda.get_device_name()}; {host.processor()}", flush=True)
    if options.traces:
        compare_replay(options.shape, options.traces)
    if options.worst_case:
        asyncio.run(compare_worst_case(options.shape, options.rounds))


if __name__ == "__main__":
    main()
