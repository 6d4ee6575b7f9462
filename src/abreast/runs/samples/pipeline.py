"""Generates and grades the samples that the journal lacks. Grading overlaps generation."""

import asyncio

from abreast.errors import ReplicaError, RequestError
from abreast.graders import Grader
from abreast.model import Chunk, FinishReason
from abreast.row import Row
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import ReplyEntry
from abreast.runs.samples.grading import grade_reply, score_key
from abreast.runs.samples.progress import Progress
from abreast.runs.samples.sample import LazyRow, Sample
from abreast.runs.samples.solvers import Solver
from abreast.runs.samples.tasks import task_group
from abreast.runs.samples.window import Window

_GRADING_BACKLOG = 256  # samples that may wait for the grader before generation pauses
_SYNC_SECONDS = 2
_WAITING_EPISODES = 1024  # that may wait for tools, unless `max_episodes` is set


class SamplePipeline:
    """Takes each sample through the solver and then the grader, and journals both results.

    Without a solver, only replies that exist are graded. `slots` is how many requests the model
    works on at once.
    """

    def __init__(
        self,
        run: Run,
        journal: Journal,
        progress: Progress,
        solver: Solver | None,
        slots: int,
        grader: Grader | None,
    ) -> None:
        self._run, self._journal, self._progress = run, journal, progress
        self._solver, self._grader = solver, grader
        self._is_pairwise = bool(run.record.task.get("pairwise"))
        has_tools = run.record.tools or run.record.basis.get("environment")
        window = slots + _queue_length(slots, run.record.samples, bool(has_tools))
        asked = run.record.task.get("max_episodes") if solver else None
        most = asked or window + (_WAITING_EPISODES if has_tools else 0)
        self._window = Window(window, most, progress.total - progress.reused)
        at_once = grader.slots if grader else 1
        self._grading = asyncio.Semaphore(at_once)
        self._unfinished = asyncio.Semaphore(most + max(_GRADING_BACKLOG, at_once))

    async def run(self) -> None:
        async with task_group() as background:
            syncing = background.create_task(self._keep_synced())
            async with task_group() as tasks:
                for position, stored in enumerate(self._run.stored_rows()):
                    await self._start_row(tasks, LazyRow(self._run, position, stored))
            syncing.cancel()
        self._journal.sync()

    async def _keep_synced(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await asyncio.to_thread(self._journal.sync)

    async def _start_row(self, tasks: asyncio.TaskGroup, row: LazyRow) -> None:
        """Start a task for each of the row's samples that lacks a reply or a score."""
        if row.position % 64 == 0:
            await asyncio.sleep(0)  # a long stretch of finished rows must not block the loop
        key = score_key(self._run.record, row.stored)
        for number in range(self._run.record.samples):
            sample = Sample(row, number, self._progress, self._window)
            reply = self._existing_reply(sample)
            if reply is None and self._solver is None:
                self._progress.failed += 1
            elif reply is None or not self._keeps_score(reply, key):
                await self._unfinished.acquire()
                if reply is None:
                    await self._window.enter()
                tasks.create_task(self._finish(sample, reply, key))

    def _existing_reply(self, sample: Sample) -> ReplyEntry | None:
        """The reply in the journal, or the one that came with the data. None if it failed."""
        reply = self._journal.reply(sample.row.position, sample.number)
        if reply is None and sample.row.stored.responses:
            reply = _reply_from_data(sample)
            self._journal.append(reply)
        return reply if reply and reply.error is None else None

    def _keeps_score(self, reply: ReplyEntry, key: str | None) -> bool:
        """Whether the reply needs no grading. A score that is kept is added to the progress."""
        if self._grader is None:
            return True
        graded = self._journal.score(reply.row, reply.sample)
        if not (graded and self._grader.fingerprint and graded.key == key):
            return False
        if graded.score.value is not None:
            self._progress.add_score(graded.score.value, kept=True)
        return graded.score.value is not None

    async def _finish(self, sample: Sample, reply: ReplyEntry | None, key: str | None) -> None:
        if reply is None:
            reply = await self._solve(sample)
            self._journal.append(reply)
            self._window.leave()
            self._progress.add_reply(failed=reply.error is not None)
        if self._grader and key and reply.error is None:
            async with self._grading:
                row = sample.row.loaded
                graded = await grade_reply(self._grader, row, reply, key, self._is_pairwise)
            if graded != self._journal.score(reply.row, reply.sample):
                self._journal.append(graded)
            self._progress.add_score(graded.score.value)
        self._unfinished.release()

    async def _solve(self, sample: Sample) -> ReplyEntry:
        assert self._solver
        try:
            return await self._solver.solve(sample)
        except RequestError as error:
            return sample.entry(error=f"{error}{_image_sizes(sample.row.loaded)}")
        except ReplicaError as error:
            return sample.entry(error=str(error))


def _queue_length(slots: int, samples: int, has_tools: bool) -> int:
    """How many samples wait for a slot. Each takes about 10 KB of memory, and its images.

    The fleet needs a long queue to start the rows with long replies early, and to give an episode's
    turn to the replica that had its last. Otherwise a short one keeps every slot busy.
    """
    if samples > 1 or has_tools:
        return min(samples, 16) * slots
    return min(slots, 128 + slots // 8)


def _reply_from_data(sample: Sample) -> ReplyEntry:
    if (given := sample.row.stored.responses[sample.number]) is None:
        return sample.entry(error="the data has no response")
    finish: FinishReason = "length" if given.cut else "stop"
    return sample.entry(
        Chunk(text=given.text, tool_calls=[*given.tool_calls], finish_reason=finish)
    )


def _image_sizes(row: Row) -> str:
    """The sizes of a row's images, for an error: processors refuse a size without naming it."""
    if not row.request.images:
        return ""
    from abreast.images import image_size  # Pillow is slow to import

    try:
        sizes = list(map(image_size, row.request.images))
    except RequestError:
        return ""
    return f" (image size {', '.join(f'{width}x{height}' for width, height in sizes)})"
