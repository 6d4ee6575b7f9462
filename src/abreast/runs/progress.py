"""How far a run is: live bars on a terminal, and plain periodic lines anywhere else."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from abreast.runs.wording import printable

_LINE_SECONDS = (2, 3, 5, 10)  # between plain lines; the last repeats


@dataclass
class Progress:
    name: str
    total: int
    reused: int
    generates: bool = True  # False: it only grades
    generated: int = 0
    failed: int = 0
    tokens: int = 0
    graded: int = 0
    scored: int = 0
    score_sum: float = 0.0
    started: float = field(default_factory=time.monotonic)
    last_answer: float = 0.0

    def add_answer(self, failed: bool) -> None:
        self.generated += not failed
        self.failed += failed
        self.last_answer = time.monotonic()

    def add_score(self, value: float | None) -> None:
        self.graded += 1
        self.scored += value is not None
        self.score_sum += value or 0.0

    @property
    def done(self) -> int:
        return self.reused + self.generated + self.failed if self.generates else self.graded

    def tokens_per_second(self) -> float | None:
        end = self.last_answer if self.generates and self.done == self.total else time.monotonic()
        return self.tokens / (end - self.started) if self.tokens else None

    def describe(self) -> str:
        parts = [f"{self.done:,}/{self.total:,} done"]
        if rate := self.tokens_per_second():
            parts.append(f"{rate:,.0f} tokens/s")
        fresh = self.generated + self.failed if self.generates else self.graded
        if fresh and self.done < self.total:
            left = (time.monotonic() - self.started) * (self.total - self.done) / fresh
            parts.append(f"{timedelta(seconds=round(left))} left")
        if self.scored:
            parts.append(f"score {self.score_sum / self.scored:.3f}")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        return ", ".join(parts)


@asynccontextmanager
async def showing(runs: Sequence[Progress]) -> AsyncIterator[None]:
    """Show progress on standard error while the block runs."""
    if not runs:
        yield
        return
    task = asyncio.create_task((_bars if sys.stderr.isatty() else _lines)(runs))
    await asyncio.sleep(0)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _lines(runs: Sequence[Progress]) -> None:
    def show() -> None:
        for run in runs:
            print(f"{printable(run.name)}: {run.describe()}", file=sys.stderr, flush=True)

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
