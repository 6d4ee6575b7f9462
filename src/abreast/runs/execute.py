"""The steps of a command: lock each run's folder, finish its samples, and write its outputs."""

import asyncio
import gc
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from abreast.errors import UsageError
from abreast.graders import Grader
from abreast.graders.grader import capabilities_of
from abreast.model import Model, ModelInfo
from abreast.runs.changes import RunSpec, model_changes
from abreast.runs.folder import schema
from abreast.runs.folder.files import atomic_write, write_json, writing
from abreast.runs.folder.identity import fleet_settings, identify, unchanging
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import RunRecord
from abreast.runs.plan import Plan
from abreast.runs.record import make_record, start_record
from abreast.runs.results.outcomes import outcomes
from abreast.runs.results.summary import SummaryBuilder
from abreast.runs.resume import lock_folder, slug, write_rows
from abreast.runs.samples.pipeline import SamplePipeline, task_group
from abreast.runs.samples.progress import Progress, show_progress
from abreast.runs.samples.solvers import solver_for
from abreast.tools import Toolkit

log = logging.getLogger(__name__)

_GC_THRESHOLD = 50_000

Folder = str | os.PathLike[str]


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


async def run_plans(
    model: Model | None, plans: Sequence[Plan], out: Folder | None, show: bool
) -> list[Run]:
    """Run several tasks side by side on one model, which starts only if there is work for it."""
    async with AsyncExitStack() as stack:
        for plan in plans:
            stack.push_async_callback(plan.aclose)
        judges = [capabilities_of(plan.grader).model for plan in plans if plan.grader]
        await stack.enter_async_context(unchanging(model, *judges))
        identity = await identify(model) if model else {"engine": "responses in the data"}
        settings = fleet_settings(model) if model else {}
        name = settings.get("model") or identity.get("model")
        graders = [await plan.grader_record() for plan in plans]
        if plans[0].task.pairwise and graders[0]:  # the judge is what such a run measures
            name, identity = graders[0].model, identity | {"judge": graders[0].fingerprint}
        urls, folders = settings.get("url", []), _folders(plans, out)
        locks = stack.enter_context(ExitStack())

        def lock_all(info: ModelInfo | None) -> list[RunWriter]:
            locks.close()
            specs = (RunSpec(plan, identity | plan.basis(), name, urls, info) for plan in plans)
            return [_open(*pair, locks) for pair in zip(specs, folders, strict=True)]

        writers, info = await asyncio.to_thread(lock_all, None), None
        # Without a hash of its files, only the started model can say what it is.
        if model and (not identity.get("weights") or any(map(_needs_model, writers))):
            info = await _start_model(model, identity)
            if await asyncio.to_thread(_any_model_changes, writers, plans, info, warn=not out):
                writers = await asyncio.to_thread(lock_all, info)
        for writer, plan, grader in zip(writers, plans, graders, strict=True):
            old = writer.run.record if writer.journal.has_replies() else None
            generates = not writer.journal.is_complete
            plan = plan.as_read_by(old) if old else plan
            start = start_record(info, settings) if info and generates else None
            writer.set_record(make_record(plan, name, identity, grader, old, start))
            await asyncio.to_thread(write_rows, writer.run, plan, old is not None)
        await finish_all(writers, model, max(info.slots, 1) if info else 1, show)
        return [Run(writer.run.path) for writer in writers]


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


def _folders(plans: Sequence[Plan], out: Folder | None) -> list[Path | None]:
    """The folder of each plan: `out`, or with several plans one inside it for each."""
    top = Path(out).expanduser() if out else None
    if top is None or len(plans) == 1:
        return [top] * len(plans)
    names = [slug(plan.task.name) for plan in plans]
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"two tasks are named {name}, and would share {top / name}; rename one")
    return [top / name for name in names]


def _open(spec: RunSpec, folder: Path | None, locks: ExitStack) -> RunWriter:
    path, journal = lock_folder(folder, spec)
    locks.callback(journal.close)
    journal.load(len(spec.plan.keys), spec.plan.samples)
    return RunWriter(path, journal, spec.plan.grader, spec.plan.toolkit)


def _needs_model(writer: RunWriter) -> bool:
    """Whether there are replies to generate, or ones of an older version of abreast to check."""
    return not writer.journal.is_complete or writer.run.record.reply_rules < schema.REPLY_RULES


def _any_model_changes(
    writers: list[RunWriter], plans: Sequence[Plan], info: ModelInfo, warn: bool
) -> bool:
    """Whether the started model rules out resuming any of the locked folders."""
    changes = {
        writer.run.path: change
        for writer, plan in zip(writers, plans, strict=True)
        if writer.journal.has_replies() and (change := model_changes(writer.run, info, plan))
    }
    for path, change in changes.items() if warn else ():
        log.warning("%s is left as it is, and a new run begins, because %s", path, change)
    return bool(changes)


async def _start_model(model: Model, identity: dict[str, Any]) -> ModelInfo:
    info = await model.info()
    if info.labels:
        raise UsageError(
            f"{info.name} is a reward model or classifier, so it cannot generate text: "
            "give it as --judge-model, with --grader reward-model"
        )
    if await identify(model) != identity:
        raise UsageError(
            f"{info.name} was updated while it loaded, or its replicas read another copy of it; "
            "run the command again"
        )
    return info
