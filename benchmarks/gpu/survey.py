"""Times one model's workloads through `Fleet.generate`, and prints a line for each."""

import gc
import statistics
import time
from contextlib import nullcontext

from abreast import Fleet
from benchmarks.gpu import host, shapes, workloads
from benchmarks.gpu.roofline import Roofline

HEADING = (
    f"{'shape':14} {'workload':17} {'out/s':>7} {'range':>15} {'in/s':>8} "
    f"{'roofline':>8} {'share':>6} {'GPU idle':>8}"
)
# Random weights repeat themselves, so accepted drafts would flatter the engine.
_DEFAULTS = {"cache_tokens": 150_000, "speculate": False}
# Caches that hold each shape's workloads, and leave room for the peer.
_SETTINGS = {
    "qwen2-1.5b": {"cache_tokens": 600_000},
    "qwen3.5-4b": {"slots": 256},
    "qwen3.5-9b": {"cache_tokens": 600_000, "slots": 512, "memory_fraction": 0.96},
    "granite-h-micro": {"slots": 256},
}
_ONE_ROUND = {"reasoning", "serving"}  # long enough to need neither a warm-up nor a second round


class Survey:
    def __init__(self, shape, engine_args=None):
        self.shape = shape
        self.workloads = workloads.IMAGES if shapes.sees_images(shape) else workloads.TEXT
        self._roofline = Roofline(shapes.build(shape, "meta"))
        settings = _DEFAULTS | _SETTINGS.get(shape, {}) | (engine_args or {})
        self.fleet = Fleet(shapes.saved(shape), replicas=1, engine_args=settings)

    def time(self, workload, rounds=3):
        """Print the median of some rounds, after one to warm up."""
        make = self.workloads[workload]
        if workload in _ONE_ROUND:
            rounds = 1
        else:
            self.fleet.generate(make())
        batches = [make() for _ in range(rounds)]
        gc.freeze()  # or a collection of all that torch imported would pause a round
        load = host.busy_loops() if workload == "busy-host" else nullcontext()
        with load, host.IdleMeter() as idle:
            results = [self._round(requests) for requests in batches]
        rates, read, best = zip(*(self._rates(*result) for result in results), strict=True)
        rate, roofline = statistics.median(rates), statistics.median(best)
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        print(
            f"{self.shape:14} {workload:17} {rate:7,.0f} {spread:>15} "
            f"{statistics.median(read):8,.0f} {roofline:8,.0f} {rate / roofline:6.0%} "
            f"{idle.share:8.1%}",
            flush=True,
        )

    def _round(self, requests):
        began = time.perf_counter()
        replies = self.fleet.generate(requests)
        seconds = time.perf_counter() - began
        assert all(reply.finish_reason == "length" for reply in replies)
        return replies, seconds

    def _rates(self, replies, seconds):
        """Output and input tokens/s, and the roofline's output tokens/s."""
        prompts = [reply.prompt_tokens for reply in replies]
        outputs = [len(reply.token_ids) for reply in replies]
        images = [n - workloads.TEXT_TOKENS for n in prompts if shapes.sees_images(self.shape)]
        best = self._roofline.seconds(prompts, outputs, images)
        return sum(outputs) / seconds, sum(prompts) / seconds, sum(outputs) / best
