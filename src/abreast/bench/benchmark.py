"""A whole benchmark on one target: the warm-up, and then one run for each concurrency."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from time import monotonic
from typing import Any

from msgspec.structs import replace

from abreast.bench.figures import FigureOptions, Figures, caveats, figures, may_be_cached
from abreast.bench.load_generator import Schedule, TimedRequest, send_all
from abreast.bench.memory import check_memory
from abreast.bench.targets import ServerTarget, Target
from abreast.bench.workloads import RandomPrompts, ShareGPT, TokenCounter, chat, data_requests
from abreast.errors import AbreastError, RequestError, UsageError
from abreast.file_hash import digest
from abreast.model import Request, Sampling, sample_seed
from abreast.plurals import counted

_WARM_UP_TOKENS = 16
_PROGRESS_SECONDS = 10
_WARM_CACHE = (
    "Each command with this data or --seed sends the same prompts. If the server has had them "
    "before, its cache inflates these figures: restart it, or use random prompts without --seed."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What to send. `kind` is random, sharegpt or data."""

    kind: str
    path: str | None
    num_prompts: int
    samples: int
    seed: int
    is_repeatable: bool  # whether the same command would send the same prompts again
    sampling: Sampling
    output_len: int | None  # None: that of ShareGPT's answers, or of the data's task
    processor_kwargs: dict[str, Any]
    random: dict[str, Any]  # the fields of RandomPrompts
    data: dict[str, Any]  # task keys and sampling settings, which override the data's own


class Benchmark:
    """Runs a workload on a target, once for each schedule.

    The data is read on construction, so that a bad file is found before any model loads.
    """

    def __init__(
        self, workload: Workload, schedules: list[Schedule], options: FigureOptions
    ) -> None:
        self._workload, self._schedules, self._options = workload, schedules, options
        self._rng = random.Random(workload.seed)
        self._count = workload.num_prompts * len(schedules)  # each run has prompts of its own
        self._sent: set[str] = set()
        self._notes: list[str] = []
        self._requests = self._count * workload.samples
        self._source = self._read()

    async def run(self, target: Target, warm_ups: int | None, show: bool) -> list[Figures]:
        pool = self._source
        if isinstance(pool, ShareGPT):
            pool = await pool.requests(self._count, await self._token_counter(target))
        warm_ups = target.replicas if warm_ups is None else warm_ups
        self._check_memory(pool, warm_ups)
        if kwargs := self._workload.processor_kwargs:
            pool = [replace(r, processor_kwargs=kwargs) if r.images else r for r in pool]
        prompts, size = cycle(pool), self._workload.num_prompts
        runs = [(list(islice(prompts, size)), schedule) for schedule in self._schedules]
        try:
            await self._warm_up(target, pool, warm_ups)
            return [await self._measure(target, *run, show) for run in runs]
        except RequestError as error:  # from building a request, not from sending it
            raise UsageError(str(error)) from None

    def _read(self) -> list[Request] | ShareGPT:
        workload = self._workload
        check_memory(self._requests, 0)
        if workload.kind == "sharegpt":
            return ShareGPT(str(workload.path), self._rng, workload.sampling, workload.output_len)
        if workload.kind == "data":
            return data_requests(str(workload.path), workload.data, self._count)
        prompts = RandomPrompts(self._rng, workload.sampling, **workload.random)
        check_memory(self._requests, prompts.mean_bytes())
        return list(islice(prompts, self._count))

    def _check_memory(self, pool: list[Request], warm_ups: int) -> None:
        sizes = (len(str(r.messages or r.prompt)) + sum(map(len, r.images)) for r in pool)
        forced_lengths = (r.sampling.max_tokens * r.sampling.ignore_eos for r in pool)
        check_memory(self._requests + warm_ups, fmean(sizes), fmean(forced_lengths))

    async def _token_counter(self, target: Target) -> TokenCounter:
        """Count tokens with the target's tokenizer, or by an estimate if it has none."""

        async def exact(text: str) -> int:
            return len(await target.tokenize(Request(prompt=text))) if text else 0

        async def estimate(text: str) -> int:
            return round(len(text) / 4)

        try:
            await exact("Hello")
        except AbreastError:
            self._notes.append("The server cannot tokenize: ShareGPT's lengths are estimates.")
            return estimate
        return exact

    async def _warm_up(self, target: Target, pool: list[Request], count: int) -> None:
        """Send `count` requests with prompts of their own, so that no measured prompt is cached."""
        rng = random.Random(f"warm-up {self._workload.seed}")
        example = next((request for request in pool if request.images), pool[0])
        budget = min(example.sampling.max_tokens, _WARM_UP_TOKENS)
        sampling = replace(example.sampling, max_tokens=budget, min_tokens=0)
        size = min(self._workload.random["input_len"], 64)
        prompts = RandomPrompts(rng, sampling, size, images=min(1, len(example.images)))
        kwargs = example.processor_kwargs
        requests = [replace(request, processor_kwargs=kwargs) for request in islice(prompts, count)]
        if requests and example.images:  # the text alone, to see how many tokens the image adds
            text = (requests[0].messages or [])[0]["content"][-1]["text"]
            requests.append(chat(text, (), sampling))
        timings, _ = await send_all(list(map(target.prepare, requests)), Schedule(), rng)
        counts = {timed.reply.prompt_tokens for timed in timings[:1] + timings[-1:]}
        if example.images and len(counts) == 1 and None not in counts:
            self._notes.append("An image adds no input tokens: the server may be ignoring images.")

    async def _measure(
        self, target: Target, prompts: list[Request], schedule: Schedule, show: bool
    ) -> Figures:
        workload = self._workload
        requests = [
            replace(p, sampling=replace(p.sampling, seed=sample_seed(workload.seed, row, sample)))
            for row, p in enumerate(prompts)
            for sample in range(workload.samples)
        ]
        repeats = self._count_repeats(requests)
        sends = await asyncio.to_thread(lambda: list(map(target.prepare, requests)))
        before = await target.totals()
        timings, seconds = await send_all(sends, schedule, self._rng, _progress(len(sends), show))
        after = await target.totals()
        totals = {name: after[name] - before[name] for name in after.keys() & before.keys()}
        result = figures(timings, seconds, totals, self._options)
        forced = all(request.sampling.ignore_eos for request in requests)
        budget = sum(request.sampling.max_tokens for request in requests) if forced else None
        notes = [*target.info.notes, *self._notes, *caveats(timings, result, budget)]
        if repeats:
            repeated = counted(repeats, "prompt repeats", "prompts repeat")
            notes.append(f"{repeated} earlier ones, which a cache may remember.")
        may_repeat = workload.is_repeatable and isinstance(target, ServerTarget)
        if may_repeat and result["completed"] and may_be_cached(result):
            notes.append(_WARM_CACHE)
        return {
            "model_id": target.info.name,
            "engine": target.info.engine,
            "dataset": workload.path or workload.kind,
            "seed": workload.seed,
            "max_concurrency": schedule.concurrency,
            "request_rate": "inf" if math.isinf(schedule.rate) else schedule.rate,
            "burstiness": "inf" if math.isinf(schedule.burstiness) else schedule.burstiness,
            "total_images": sum(len(request.images) for request in requests),
            "repeated_prompts": repeats,
            **result,
            "notes": notes,
        }

    def _count_repeats(self, requests: list[Request]) -> int:
        """Remember these prompts, and return how many of them had been sent before."""
        known = len(self._sent)
        self._sent.update(
            digest([r.messages, r.prompt, list(map(hash, r.images))]) for r in requests
        )
        return len(requests) - (len(self._sent) - known)


def _progress(total: int, show: bool) -> Callable[[TimedRequest], None]:
    ended, logged = 0, monotonic()

    def on_end(_: TimedRequest) -> None:
        nonlocal ended, logged
        ended += 1
        if show and monotonic() - logged > _PROGRESS_SECONDS:
            log.info("%d of %d requests have ended.", ended, total)
            logged = monotonic()

    return on_end
