"""Sending requests on a schedule, and noting when each piece of each reply arrives."""

import asyncio
import math
import random
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

from abreast.bench.targets import Send
from abreast.errors import AbreastError
from abreast.model import Chunk, fold


@dataclass(frozen=True)
class Schedule:
    concurrency: int | None = None
    rate: float = math.inf  # requests a second
    burstiness: float = 1.0  # 1 is a Poisson process, and more is steadier

    def arrivals(self, count: int, rng: random.Random) -> list[float]:
        """Seconds after the start. They are scaled to the very rate, whatever was drawn."""
        if math.isinf(self.rate):
            return [0.0] * count
        steady = math.isinf(self.burstiness)
        now, times = 0.0, []
        for _ in range(count):
            times.append(now := now + (1 if steady else rng.gammavariate(self.burstiness, 1)))
        return [time / (now or 1) * count / self.rate for time in times]


@dataclass
class Trial:
    """One request. Times are in seconds, on `perf_counter`'s clock."""

    due: float
    sent: float = 0.0
    pieces: list[float] = field(default_factory=list)  # when each chunk with output arrived
    ended: float = 0.0
    reply: Chunk = field(default_factory=Chunk)
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        """The ids that came, or else the server's count, or else the pieces of text."""
        return len(self.reply.token_ids) or self.reply.completion_tokens or len(self.pieces)


async def drive(
    sends: list[Send],
    schedule: Schedule,
    rng: random.Random,
    on_end: Callable[[Trial], object] = lambda _: None,
) -> tuple[list[Trial], float]:
    """The trials, and the seconds from the start until the last of them ended."""
    room = asyncio.Semaphore(schedule.concurrency or len(sends) or 1)

    async def one(send: Send, trial: Trial) -> None:
        async with room:
            await _attempt(send, trial)
        on_end(trial)

    arrivals = schedule.arrivals(len(sends), rng)
    start = perf_counter()
    trials = [Trial(start + arrival) for arrival in arrivals]
    async with asyncio.TaskGroup() as tasks:
        for send, trial in zip(sends, trials, strict=True):
            if (wait := trial.due - perf_counter()) > 0:
                await asyncio.sleep(wait)
            tasks.create_task(one(send, trial))
    return trials, perf_counter() - start


async def _attempt(send: Send, trial: Trial) -> None:
    chunks = []
    trial.sent = perf_counter()
    try:
        async with aclosing(send()) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if chunk.text or chunk.token_ids:
                    trial.pieces.append(perf_counter())
                if chunk.text or chunk.token_ids or chunk.finish_reason:
                    trial.ended = perf_counter()
    except AbreastError as error:
        trial.error = str(error)
        return
    trial.reply = fold(chunks)
    if trial.reply.finish_reason is None:
        trial.error = "the reply ended without a finish reason"
    elif not trial.pieces:
        trial.error = "the reply is empty"
