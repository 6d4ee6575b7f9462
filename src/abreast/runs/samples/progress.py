"""How far a run is: live bars on a terminal, and plain periodic lines anywhere else."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

from abreast.model import Chunk
from abreast.runs.results.wording import printable

_LINE_SECONDS = (2, 3, 5, 10)  # between plain lines; the last repeats


@dataclass(eq=False, slots=True)
class PendingReply:
    """A reply in progress. Inside `with`, it counts in the estimate of the time left."""

    progress: "Progress"
    budget: int
    started: float
    tokens: int = 0
    has_chunks: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def __enter__(self) -> Self:
        self.progress.pending.add(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.progress.pending.remove(self)
        if error is None and self.tokens >= self.progress.longest[0]:
            self.progress.longest = max(self.progress.longest, (self.tokens, self.seconds))


@dataclass
class Progress:
    """One run's counts of samples and tokens during this command."""

    name: str
    total: int
    reused: int
    generates: bool = True  # False: it only grades
    grades: bool = False
    generated: int = 0
    failed: int = 0
    tokens: int = 0
    steps: int = 0  # that replies of the builtin engine took, and the drafted tokens that they kept
    accepted: int = 0
    graded: int = 0
    kept: int = 0  # how many of `graded` were graded by an earlier command
    scored: int = 0
    score_sum: float = 0.0
    continued: int = 0  # episodes that an earlier command had begun
    rebuilt: int = 0  # how many of `continued` had state to rebuild
    restarted: int = 0  # episodes that could not be continued
    started: float = field(default_factory=time.monotonic)
    last_reply: float = 0.0
    pending: set[PendingReply] = field(default_factory=set)
    longest: tuple[int, float] = (0, 0.0)  # the tokens and seconds of a finished reply

    def track(self, budget: int) -> PendingReply:
        return PendingReply(self, budget, time.monotonic())

    def add_chunk(self, reply: PendingReply, chunk: Chunk) -> None:
        if not reply.has_chunks and chunk.finish_reason is None:
            reply.started = time.monotonic()  # until now it may have been in a queue
        # Some servers send only text, and a count at the end.
        tokens = max(reply.tokens + len(chunk.token_ids), chunk.completion_tokens or 0)
        self.tokens += tokens - reply.tokens
        reply.tokens, reply.has_chunks = tokens, True
        reply.budget = chunk.reduced_max_tokens or reply.budget
        if chunk.accepted_tokens is not None:
            self.steps += tokens - chunk.accepted_tokens
            self.accepted += chunk.accepted_tokens

    def add_reply(self, failed: bool) -> None:
        self.generated += not failed
        self.failed += failed
        self.last_reply = time.monotonic()

    def add_score(self, value: float | None, kept: bool = False) -> None:
        self.graded += 1
        self.kept += kept
        self.scored += value is not None
        self.score_sum += value or 0.0

    @property
    def done(self) -> int:
        return self.failed + (self.reused + self.generated if self.generates else self.graded)

    def tokens_per_second(self) -> float | None:
        end = self.last_reply if self.generates and self.done == self.total else time.monotonic()
        return self.tokens / (end - self.started) if self.tokens else None

    def tokens_per_step(self) -> float | None:
        return 1 + self.accepted / self.steps if self.steps else None

    def describe(self) -> str:
        parts = [f"{self.done:,}/{self.total:,} done"]
        if rate := round(self.tokens_per_second() or 0):
            parts.append(f"{rate:,} tokens/s")
        if self.done < self.total and (left := self._time_left()):
            parts.append(f"{left} left")
        ungraded = self.total - self.failed - self.graded
        if self.done == self.total and self.grades and ungraded:
            parts.append(f"{ungraded:,} to grade")
        if self.scored:
            parts.append(f"score {self.score_sum / self.scored:.3f}")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        return ", ".join(parts)

    def episode_notes(self) -> list[str]:
        """What this command did about the episodes that an earlier one left unfinished."""
        notes = []
        if self.continued:
            notes.append(f"{self.continued:,} unfinished episode(s) went on from their last step.")
        if self.rebuilt:
            notes.append(
                f"For {self.rebuilt:,} of them, the state of the environment or interpreter was "
                "rebuilt, by repeating the recorded steps on a new one."
            )
        if self.restarted:
            notes.append(
                f"{self.restarted:,} unfinished episode(s) began again, because a new environment "
                "or interpreter gave other results for the recorded steps."
            )
        return notes

    def _time_left(self) -> str | None:
        """The time left at the pace so far, or a range up to the slowest reply's token limit.

        Short replies finish first, so near the end the pace alone gives too little.
        """
        fresh = self.generated if self.generates else self.graded - self.kept
        if not fresh:
            return None
        waiting = self.total - self.done
        at_pace = (time.monotonic() - self.started) * waiting / fresh
        slowest = max(map(self._seconds_to_budget, self.pending), default=0.0)
        if slowest > 1.5 * at_pace + 1:
            return f"{_duration(at_pace)} to {_duration(slowest)}"
        return None if waiting == len(self.pending) and slowest <= 0 else _duration(at_pace)

    def _seconds_to_budget(self, reply: PendingReply) -> float:
        """Seconds until a reply would reach its token limit.

        One that has streamed no tokens is given the speed of the longest finished reply.
        """
        tokens, seconds = (reply.tokens, reply.seconds) if reply.tokens else self.longest
        return reply.budget * seconds / tokens - reply.seconds if tokens else 0.0


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@asynccontextmanager
async def show_progress(runs: Sequence[Progress]) -> AsyncIterator[None]:
    """Show progress on standard error while the block runs."""
    task = asyncio.create_task((_bars if runs and sys.stderr.isatty() else _lines)(runs))
    await asyncio.sleep(0)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _lines(runs: Sequence[Progress]) -> None:
    shown = [""] * len(runs)

    def show() -> None:
        """Print each run's line, unless the run has finished and said so already."""
        for index, run in enumerate(runs):
            line = f"{printable(run.name)}: {run.describe()}"
            if line != shown[index] or run.done < run.total:
                print(line, file=sys.stderr, flush=True)
            shown[index] = line

    waits = iter(_LINE_SECONDS)
    try:
        while True:
            await asyncio.sleep(next(waits, _LINE_SECONDS[-1]))
            show()
    finally:
        show()


async def _bars(runs: Sequence[Progress]) -> None:
    import rich.console
    import rich.progress

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[state]}", markup=False),
        console=rich.console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        transient=True,
    ) as display:
        bars = [display.add_task(printable(run.name), total=run.total, state="") for run in runs]
        while True:
            for bar, run in zip(bars, runs, strict=True):
                display.update(bar, completed=run.done, state=run.describe())
            display.refresh()
            await asyncio.sleep(0.25)
