"""Trials as figures, under the JSON keys of `vllm bench serve` and `vllm bench throughput`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from abreast.bench.load import Trial

Figures = dict[str, Any]

LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between chunks",
    "e2el": "latency",
}
_ERRORS_KEPT = 5
_NOTABLE = 0.05  # of the input tokens, from a cache
_LATE_SECONDS = 0.1


@dataclass(frozen=True)
class Wanted:
    latencies: tuple[str, ...] = tuple(LATENCIES)
    percentiles: tuple[float, ...] = (90, 99)
    goodput: dict[str, float] = field(default_factory=dict)  # the most ms for some latencies


def figures(trials: list[Trial], seconds: float, totals: dict[str, int], wanted: Wanted) -> Figures:
    """`totals` is what the target counted meanwhile. With no reply, there is no rate at all."""
    done = [trial for trial in trials if trial.error is None]
    errors = Counter(trial.error for trial in trials if trial.error)
    read, cached = _total(done, "prompt_tokens"), _total(done, "cached_tokens")
    written = sum(trial.output_tokens for trial in done)
    result: Figures = {
        "num_prompts": len(trials),
        "completed": len(done),
        "failed": len(trials) - len(done),
        "retries": totals.get("retries", 0),
        "errors": dict(errors.most_common(_ERRORS_KEPT)),
        "duration": seconds,
        "total_input_tokens": read,
        "total_output_tokens": written,
        "cached_input_tokens": totals.get("cache_hits") if cached is None else cached,
    }
    if not done:
        return result
    cached = result["cached_input_tokens"]
    both = None if read is None else read + written
    amounts = {
        "request_throughput": len(done),
        "input_throughput": read,
        "uncached_input_throughput": None if None in (read, cached) else max(0, read - cached),
        "output_throughput": written,
        "total_token_throughput": both,
        "request_goodput": sum(_is_good(t, wanted) for t in done) if wanted.goodput else None,
    }
    result |= {key: None if n is None else n / seconds for key, n in amounts.items()}
    for name in wanted.latencies:
        result |= _spread(name, [ms for trial in done for ms in _ms(trial)[name]], wanted)
    return result | {
        "elapsed_time": seconds,
        "num_requests": len(done),
        "total_num_tokens": both,
        "requests_per_second": result["request_throughput"],
        "tokens_per_second": result["total_token_throughput"],
    }


def cautions(trials: list[Trial], result: Figures, budget: int | None) -> Iterator[str]:
    """What a reader must know to trust the figures. `budget` is the output that was forced."""
    done = [trial for trial in trials if trial.error is None]
    if not done:
        return
    read, cached = result["total_input_tokens"], result["cached_input_tokens"]
    if cached is None:
        yield "The server does not report cache hits."
    elif read and cached > _NOTABLE * read:
        yield f"{cached / read:.0%} of the input tokens came from a cache, and cost no work."
    if read is None:
        yield "The server does not count input tokens, so there is no input or total rate."
    uncounted = [trial for trial in done if not trial.reply.token_ids]
    if any(not trial.reply.completion_tokens for trial in uncounted):
        yield "The server does not count output tokens: each piece of text was counted as one."
    if sum(t.output_tokens for t in uncounted) > sum(len(t.reply.text.encode()) for t in uncounted):
        yield "The server claims more output tokens than it sent bytes of text."
    if budget and not result["failed"] and result["total_output_tokens"] != budget:
        yield f"{result['total_output_tokens']:,} output tokens came, of {budget:,} asked for."
    if any(trial.output_tokens > 1 for trial in done) and all(len(t.pieces) == 1 for t in done):
        yield "Every reply came in one piece, so the time to its first token is that to its last."
    if result["retries"]:
        yield f"The fleet retried {result['retries']:,} times; that time is in the figures."
    waits = [trial.sent - trial.due for trial in trials]
    if trials[0].due != trials[-1].due and max(waits) > _LATE_SECONDS:
        yield (
            f"Requests left up to {max(waits):.1f} s late, held by --max-concurrency or a busy "
            "client. Their latencies leave that wait out."
        )


def percentile_key(percentile: float, name: str) -> str:
    return f"p{percentile:g}_{name}_ms"


def _total(done: list[Trial], name: str) -> int | None:
    counts = [getattr(trial.reply, name) for trial in done]
    return None if None in counts else sum(counts)


def _ms(trial: Trial) -> dict[str, list[float]]:
    first, later = trial.pieces[0], trial.output_tokens - 1
    seconds = {
        "ttft": [first - trial.sent],
        "tpot": [(trial.ended - first) / later] if later and len(trial.pieces) > 1 else [],
        "itl": [after - before for before, after in pairwise(trial.pieces)],
        "e2el": [trial.ended - trial.sent],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}


def _is_good(trial: Trial, wanted: Wanted) -> bool:
    taken = _ms(trial)
    return all(max(taken[name], default=0) <= most for name, most in wanted.goodput.items())


def _spread(name: str, values: list[float], wanted: Wanted) -> Figures:
    keys = [f"{kind}_{name}_ms" for kind in ("mean", "median", "std")]
    keys += [percentile_key(percentile, name) for percentile in wanted.percentiles]
    if not values:
        return dict.fromkeys(keys)
    found = [np.mean(values), np.median(values), np.std(values)]
    found += list(np.percentile(values, wanted.percentiles))
    return dict(zip(keys, map(float, found), strict=True))
