"""Computes throughput and latency figures, under the JSON keys of `vllm bench`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from abreast.bench.load_generator import TimedRequest

Figures = dict[str, Any]

LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between chunks",
    "e2el": "latency",
}
_ERRORS_KEPT = 5
_NOTABLE_CACHE_SHARE = 0.05  # of the input tokens
_LATE_SECONDS = 0.1


@dataclass(frozen=True)
class FigureOptions:
    """Which latencies and percentiles to report, and the limits that define goodput."""

    latencies: tuple[str, ...] = tuple(LATENCIES)
    percentiles: tuple[float, ...] = (90, 99)
    goodput: dict[str, float] = field(default_factory=dict)  # a limit in ms, by latency


def figures(
    timings: list[TimedRequest], seconds: float, totals: dict[str, int], options: FigureOptions
) -> Figures:
    """The figures of one run. If no request completed, it has counts but no rates.

    `totals` has the growth of the target's own counters during the run.
    """
    done = [timed for timed in timings if timed.error is None]
    errors = Counter(timed.error for timed in timings if timed.error)
    read, cached = _total(done, "prompt_tokens"), _total(done, "cached_tokens")
    written = sum(timed.output_tokens for timed in done)
    result: Figures = {
        "num_prompts": len(timings),
        "completed": len(done),
        "failed": len(timings) - len(done),
        "retries": totals.get("retries", 0),
        "errors": dict(errors.most_common(_ERRORS_KEPT)),
        "duration": seconds,
        "total_input_tokens": read,
        "total_output_tokens": written,
        "cached_input_tokens": totals.get("cache_hits") if cached is None else cached,
        "accepted_draft_tokens": totals.get("accepted_tokens"),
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
        "request_goodput": sum(_meets_goodput(t, options) for t in done)
        if options.goodput
        else None,
    }
    result |= {key: None if n is None else n / seconds for key, n in amounts.items()}
    latencies = list(map(_latencies_ms, done))
    for name in options.latencies:
        result |= _statistics(name, [ms for each in latencies for ms in each[name]], options)
    return result | {
        "elapsed_time": seconds,
        "num_requests": len(done),
        "total_num_tokens": both,
        "requests_per_second": result["request_throughput"],
        "tokens_per_second": result["total_token_throughput"],
    }


def may_be_cached(result: Figures) -> bool:
    """Whether a cache held a notable share of the input tokens, or the server does not say."""
    read, cached = result["total_input_tokens"], result["cached_input_tokens"]
    return cached is None or cached > _NOTABLE_CACHE_SHARE * (read or 0)


def caveats(timings: list[TimedRequest], result: Figures, budget: int | None) -> Iterator[str]:
    """Notes on what may distort the figures. `budget` is the forced count of output tokens."""
    done = [timed for timed in timings if timed.error is None]
    if not done:
        return
    read, cached = result["total_input_tokens"], result["cached_input_tokens"]
    if cached is None:
        yield "The server does not report cache hits."
    elif read and may_be_cached(result):
        yield f"{cached / read:.0%} of the input tokens came from a cache, and cost no work."
    if (accepted := result["accepted_draft_tokens"]) and result["total_output_tokens"]:
        yield (
            f"{accepted / result['total_output_tokens']:.0%} of the output tokens came from "
            "accepted drafts. Forced output repeats itself, so real work may gain less."
        )
    if read is None:
        yield "The server does not count input tokens, so there is no input or total rate."
    uncounted = [timed for timed in done if not timed.reply.token_ids]
    if any(not timed.reply.completion_tokens for timed in uncounted):
        yield "The server does not count output tokens: each piece of text was counted as one."
    if sum(t.output_tokens for t in uncounted) > sum(len(t.reply.text.encode()) for t in uncounted):
        yield "The server claims more output tokens than it sent bytes of text."
    if budget and not result["failed"] and result["total_output_tokens"] != budget:
        yield f"{result['total_output_tokens']:,} output tokens came, of {budget:,} asked for."
    if any(t.output_tokens > 1 for t in done) and all(len(t.chunk_times) == 1 for t in done):
        yield "Every reply came in one piece, so the time to its first token is that to its last."
    if result["retries"]:
        yield f"The fleet retried {result['retries']:,} times; that time is in the figures."
    waits = [timed.sent - timed.due for timed in timings]
    if timings[0].due != timings[-1].due and max(waits) > _LATE_SECONDS:
        yield (
            f"Requests left up to {max(waits):.1f} s late, held by --max-concurrency or a busy "
            "client. Their latencies leave that wait out."
        )


def percentile_key(percentile: float, name: str) -> str:
    return f"p{percentile:g}_{name}_ms"


def _total(done: list[TimedRequest], name: str) -> int | None:
    counts = [getattr(timed.reply, name) for timed in done]
    return None if None in counts else sum(counts)


def _latencies_ms(timed: TimedRequest) -> dict[str, list[float]]:
    first, later = timed.chunk_times[0], timed.output_tokens - 1
    seconds = {
        "ttft": [first - timed.sent],
        "tpot": [(timed.ended - first) / later] if later and len(timed.chunk_times) > 1 else [],
        "itl": [after - before for before, after in pairwise(timed.chunk_times)],
        "e2el": [timed.ended - timed.sent],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}


def _meets_goodput(timed: TimedRequest, options: FigureOptions) -> bool:
    taken = _latencies_ms(timed)
    return all(max(taken[name], default=0) <= most for name, most in options.goodput.items())


def _statistics(name: str, values: list[float], options: FigureOptions) -> Figures:
    keys = [f"{kind}_{name}_ms" for kind in ("mean", "median", "std")]
    keys += [percentile_key(percentile, name) for percentile in options.percentiles]
    if not values:
        return dict.fromkeys(keys)
    found = [np.mean(values), np.median(values), np.std(values)]
    found += list(np.percentile(values, options.percentiles))
    return dict(zip(keys, map(float, found), strict=True))
