"""Finishes the samples of runs whose folders are locked, and writes their outputs."""

import asyncio
import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from abreast.graders import Grader
from abreast.model import Model
from abreast.runs.folder import schema
from abreast.runs.folder.files import atomic_write, write_json, writing
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import RunRecord
from abreast.runs.results.outcomes import outcomes
from abreast.runs.results.summary import SummaryBuilder
from abreast.runs.samples.pipeline import SamplePipeline
from abreast.runs.samples.progress import Progress, show_progress
from abreast.runs.samples.solvers import solver_for
from abreast.runs.samples.tasks import task_group
from abreast.tools import Toolkit

_GC_THRESHOLD = 50_000


class RunWriter:
    """Writes the files of a run whose folder this command has locked."""

    def __init__(
        self, path: Path, journal: Journal, grader: Grader | None, toolkit: Toolkit | None = None
    ) -> None:
        self.run, self.journal, self.grader, self.toolkit = Run(path), journal, grader, toolkit

    def set_record(self, record: RunRecord) -> None:
        """Write run.json. If it changes, first delete the outputs that the old one described."""
        old = Run(self.run.path).record if (self.run.path / schema.RECORD).exists() else None
        with writing(self.run.path):
            for name in (schema.SUMMARY, schema.RESULTS, schema.REPORT) if old != record else ():
                (self.run.path / name).unlink(missing_ok=True)
        write_json(self.run.path / schema.RECORD, record)
        self.run = Run(self.run.path)

    def add_model_notes(self, notes: tuple[str, ...]) -> None:
        """Record warnings that the model gained while it ran, such as of a field it left out."""
        record = Run(self.run.path).record
        if record.starts and (new := [note for note in notes if note not in record.notes]):
            record.starts[-1].info = replace(record.starts[-1].info, notes=notes)
            record.notes += new
            self.set_record(record)

    def write_outputs(self, progress: Progress) -> None:
        from abreast.runs.results.report import ReportWriter  # jinja2 is slow to import

        run, builder = self.run, SummaryBuilder(self.run.record)
        with writing(run.path / schema.REPORT), tempfile.TemporaryFile(dir=run.path) as spool:
            report = ReportWriter(run, spool)
            with atomic_write(run.path / schema.RESULTS) as file:
                for row, samples in outcomes(run, self.journal):
                    builder.add(row, samples)
                    report.add(row, samples)
                    for sample in samples:
                        file.write(msgspec.json.encode(sample.result(row)) + b"\n")
            summary = builder.summary()
            if progress.generates:
                summary.generated, summary.reused = progress.generated, progress.reused
                summary.tokens_per_second = progress.tokens_per_second()
                summary.tokens_per_step = progress.tokens_per_step()
                summary.notes += progress.episode_notes()
            report.write(summary)
        write_json(run.path / schema.SUMMARY, summary)  # last: it marks the run as finished


async def finish_all(writers: list[RunWriter], model: Model | None, slots: int, show: bool) -> None:
    """Generate and grade what each journal lacks. A run's outputs are written when it ends."""

    async def finish(writer: RunWriter, progress: Progress) -> None:
        run, journal, toolkit = writer.run, writer.journal, writer.toolkit
        solver = solver_for(run.record, model, toolkit, journal) if model and toolkit else None
        await SamplePipeline(run, journal, progress, solver, slots, writer.grader).run()
        if model and progress.generated:
            writer.add_model_notes((await model.info()).notes)
        await asyncio.to_thread(writer.write_outputs, progress)

    progresses = [
        Progress(
            name=writer.run.record.task["name"],
            total=writer.run.record.data.rows * writer.run.record.samples,
            reused=writer.journal.reply_count,
            generates=model is not None,
            grades=writer.grader is not None,
        )
        for writer in writers
    ]
    with _collecting_garbage_rarely():
        async with show_progress(progresses if show else []), task_group() as tasks:
            for writer, progress in zip(writers, progresses, strict=True):
                tasks.create_task(finish(writer, progress))


@contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """Raise the garbage collector's threshold for a while, unless it is already high, or off.

    Samples in flight hold many objects and leave no cycles. At Python's own threshold, scanning
    them took up to a fifth of a run's CPU time.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _GC_THRESHOLD:
        yield
        return
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*before)
