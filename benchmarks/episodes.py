"""256 episodes of five turns, whose tool sleeps 100 ms: the time that they take, and the cache.

    python benchmarks/episodes.py            fake replicas: the makespan beside the ideal
    python benchmarks/episodes.py MODEL      two builtin replicas: the share of cached tokens

MODEL's chat template must take tools. A fake replica is abreast's own server over a model that
sleeps. No schedule can beat the ideal: the longer of one episode alone, and of all turns packed
into the slots with no gap.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import tempfile
import time
from collections import Counter

from msgspec.structs import replace

import abreast
from abreast.server.app import listening
from abreast.server.service import Service
from abreast.server.settings import ServerSettings

EPISODES, TURNS, TOOL_SECONDS = 256, 5, 0.1
SHAPES = [(2, 8, 0.05), (2, 32, 0.1), (8, 8, 0.2), (2, 128, 0.5)]  # replicas, slots, s for a turn
ROWS = [f"Order {1000 + 37 * n} has not arrived. Find out where it is." for n in range(EPISODES)]


def track() -> str:
    """Look up where the order is now."""
    time.sleep(TOOL_SECONDS)
    return "It is on its way."


class Counting(abreast.Fleet):
    """Forces a call in every turn, and counts what became of the turns after the first."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.counts, self.homes = Counter(), {}

    async def stream(self, request):
        counts, row = self.counts, request.messages[0]["content"]
        facts = {}
        forced = replace(request, tool_choice="required", parallel_tool_calls=False)
        async for chunk in super().stream(forced):
            for name in ("prompt_tokens", "cached_tokens", "replica"):
                if (value := getattr(chunk, name)) is not None:
                    facts[name] = value
            yield chunk
        if row in self.homes:
            counts.update(turns=1, stayed=facts["replica"] == self.homes[row])
            counts.update(prompt=facts["prompt_tokens"], cached=facts.get("cached_tokens", 0))
        self.homes[row] = facts["replica"]


class Sleeping:
    def __init__(self, slots, seconds):
        self.slots, self.seconds = slots, seconds

    async def info(self):
        return abreast.ModelInfo(name="fake", context=8192, slots=self.slots, engine="builtin")

    async def stream(self, request):
        await asyncio.sleep(self.seconds)
        calls = [abreast.ToolCall("track")] if request.tools else []
        yield abreast.Chunk(tool_calls=calls, prompt_tokens=1, finish_reason="stop")

    async def tokenize(self, request):
        return [0]

    async def counters(self):
        return {"tokens": time.monotonic_ns()}

    async def aclose(self):
        pass


def serve_fakes(replicas, slots, seconds, urls):
    async def serve():
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(replicas):
                service = Service(Sleeping(slots, seconds), ServerSettings(port=0))
                url = await stack.enter_async_context(listening(service))
                await service.load()
                urls.put(url)
            await asyncio.Event().wait()

    asyncio.run(serve())


def play(fleet):
    """The seconds for a whole run, from reading its rows to writing its report."""
    fleet.counts.clear()
    fleet.homes.clear()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        settings = {"grader": False, "max_turns": TURNS, "max_tokens": 64}
        summary = abreast.evaluate(fleet, ROWS, tools=[track], out=folder, **settings).summary
        seconds = time.perf_counter() - started
    assert summary.turns == EPISODES * TURNS, summary
    return seconds


def makespan(replicas, slots, seconds, rounds):
    spawn = multiprocessing.get_context("spawn")
    urls = spawn.Queue()
    server = spawn.Process(target=serve_fakes, args=(replicas, slots, seconds, urls), daemon=True)
    server.start()
    alone = TURNS * seconds + (TURNS - 1) * TOOL_SECONDS
    ideal = max(alone, EPISODES * TURNS * seconds / (replicas * slots))
    try:
        with Counting(url=[urls.get(timeout=60) for _ in range(replicas)]) as fleet:
            ratios = [play(fleet) / ideal for _ in range(rounds)]
    finally:
        server.kill()
    print(
        f"{replicas} x {slots} slots, {seconds * 1000:.0f} ms a turn: ideal {ideal:.2f} s, "
        f"took {min(ratios):.2f} to {max(ratios):.2f} times that; "
        f"{fleet.counts['stayed'] / fleet.counts['turns']:.0%} of later turns kept their replica"
    )


def cache(model):
    with Counting(model, replicas=2, engine_args={"speculate": False}) as fleet:
        seconds, counts = play(fleet), fleet.counts
    print(
        f"{counts['cached'] / counts['prompt']:.1%} of the {counts['prompt']:,} prompt tokens of "
        f"later turns came from the cache; {counts['stayed'] / counts['turns']:.0%} of those "
        f"turns kept their replica; {seconds:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.model:
        cache(arguments.model)
    for shape in () if arguments.model else SHAPES:
        makespan(*shape, arguments.rounds)
