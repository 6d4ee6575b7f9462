"""One run folder through one command: claim it, fill it, and write what is read from it."""

import asyncio
import platform
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from abreast.errors import UsageError
from abreast.graders import Grader
from abreast.model import Model, ModelInfo
from abreast.runs import files
from abreast.runs.files import GraderRecord, RunRecord, Start
from abreast.runs.folder import Run, replacing, write_json, writing
from abreast.runs.identity import fleet_settings, identify
from abreast.runs.journal import Journal
from abreast.runs.outcomes import outcomes
from abreast.runs.plan import Plan
from abreast.runs.progress import Progress, showing
from abreast.runs.resume import claim_default, claim_named, slug, write_rows
from abreast.runs.summary import Tally
from abreast.runs.work import Work, together

_LIBRARIES = ("abreast", "math-verify", "sympy", "pillow", "pyarrow", "datasets")


class Job:
    """A run whose folder is locked."""

    def __init__(self, path: Path, journal: Journal, grader: Grader | None) -> None:
        self.run, self.journal, self.grader = Run(path), journal, grader

    def set_record(self, record: RunRecord) -> None:
        """Results go first, so that they never stand beside settings that are not theirs."""
        old = Run(self.run.path).record if (self.run.path / files.RECORD).exists() else None
        with writing(self.run.path):
            for name in (files.SUMMARY, files.RESULTS, files.REPORT) if old != record else ():
                (self.run.path / name).unlink(missing_ok=True)
        write_json(self.run.path / files.RECORD, record)
        self.run = Run(self.run.path)

    def write_outputs(self, progress: Progress) -> None:
        from abreast.runs.report import write_report

        run, tally = self.run, Tally(self.run.record)
        with replacing(run.path / files.RESULTS) as file:
            for row, samples in outcomes(run, self.journal):
                tally.add(row, samples)
                file.writelines(msgspec.json.encode(s.result(row)) + b"\n" for s in samples)
        summary = tally.summary()
        if progress.generates:
            summary.generated, summary.reused = progress.generated, progress.reused
            summary.tokens_per_second = progress.tokens_per_second()
        write_report(run, summary, outcomes(run, self.journal))
        write_json(run.path / files.SUMMARY, summary)  # last: it marks the run as finished


async def run_plans(
    model: Model | None, plans: Sequence[Plan], out: Path | None, show: bool
) -> list[Run]:
    """Run several tasks side by side on one model, which starts only if there is work for it."""
    async with AsyncExitStack() as stack:
        for plan in plans:
            stack.push_async_callback(plan.aclose)
        identity = await identify(model) if model else {"engine": "responses in the data"}
        settings = fleet_settings(model) if model else {}
        name = settings.get("model") or identity.get("model")
        graders = [await plan.grader_record() for plan in plans]
        if plans[0].task.pairwise and graders[0]:  # the judge is what such a run measures
            name, identity = graders[0].model, identity | {"judge": graders[0].fingerprint}
        jobs, earlier = [], []
        for plan, folder in zip(plans, _folders(plans, out), strict=True):
            basis = identity | plan.basis()
            if folder is None:
                claimed = await asyncio.to_thread(
                    claim_default, plan, basis, name, settings.get("url", [])
                )
            else:
                claimed = folder, await asyncio.to_thread(claim_named, folder, plan, basis)
            job = Job(*claimed, plan.grader)
            stack.callback(job.journal.close)
            earlier.append(await asyncio.to_thread(_load_journal, job, plan))
            jobs.append(job)
        unfinished = [
            j.journal.answered < len(p.keys) * p.samples for j, p in zip(jobs, plans, strict=True)
        ]
        info = await _start(model, identity) if model and any(unfinished) else None
        for job, plan, grader, old, generates in zip(
            jobs, plans, graders, earlier, unfinished, strict=True
        ):
            start = _describe_start(info, settings) if info and generates else None
            job.set_record(_record(plan, name, identity, grader, old, start))
            await asyncio.to_thread(write_rows, job.run, plan, old is not None)
        await finish(jobs, model, info.slots if info else 0, show)
        return [Run(job.run.path) for job in jobs]


async def finish(jobs: Sequence[Job], model: Model | None, slots: int, show: bool) -> None:
    """Do what each journal lacks, and write each run's outputs as soon as it is done."""

    async def one(job: Job, progress: Progress) -> None:
        await Work(job.run, job.journal, progress, model, max(slots, 1), job.grader).run()
        await asyncio.to_thread(job.write_outputs, progress)

    progresses = [
        Progress(
            name=job.run.record.task["name"],
            total=job.run.record.data.rows * job.run.record.samples,
            reused=job.journal.answered,
            generates=model is not None,
        )
        for job in jobs
    ]
    async with showing(progresses if show else []):
        await together(map(one, jobs, progresses))


def library_versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _folders(plans: Sequence[Plan], out: Path | None) -> list[Path | None]:
    if out is None or len(plans) == 1:
        return [out] * len(plans)
    names = [slug(plan.task.name) for plan in plans]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(
                f"two tasks are named {name}, and would share {out / name}; rename one"
            )
    return [out / name for name in names]


def _load_journal(job: Job, plan: Plan) -> RunRecord | None:
    """The record of the run that is being resumed, if there is one."""
    resumes = job.journal.has_answers()
    if not resumes:
        job.journal.clear()
    job.journal.load(len(plan.keys), plan.samples)
    return job.run.record if resumes else None


async def _start(model: Model, identity: dict[str, Any]) -> ModelInfo:
    info = await model.info()
    if await identify(model) != identity:
        raise UsageError(f"{info.name} was updated while it loaded; run the command again")
    return info


def _describe_start(info: ModelInfo, fleet: dict[str, Any]) -> Start:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Start(time=now, info=info, fleet=fleet, versions=library_versions())


def _record(
    plan: Plan,
    model: str | None,
    identity: dict[str, Any],
    grader: GraderRecord | None,
    old: RunRecord | None,
    start: Start | None,
) -> RunRecord:
    starts = [*(old.starts if old else ()), *([start] if start else ())]
    notes = [*plan.rows.notes, *(note for start in starts for note in start.info.notes)]
    notes += _differences(starts)
    if model and plan.samples > 1 and plan.sampling()["temperature"] == 0:
        notes.append("At temperature 0, the samples of a row are alike. Set --temperature.")
    if old and identity["engine"] == "attached":
        notes.append("Earlier answers were reused, but a server's weights cannot be checked.")
    record = RunRecord(
        model=model,
        basis=identity | plan.basis(),
        task=msgspec.to_builtins(plan.task, enc_hook=str),
        sampling=plan.sampling(),
        samples=plan.samples,
        data=plan.data_record(),
        grader=grader,
        versions=library_versions(),
        notes=list(dict.fromkeys(notes)),
        starts=starts,
    )
    # As it will be read back, with lists for tuples, so that it compares with the old one.
    return msgspec.json.decode(msgspec.json.encode(record), type=RunRecord)


def _differences(starts: list[Start]) -> list[str]:
    """A lost machine may be replaced by another kind. That moves rounding, so it is only noted."""
    notes = []
    for name in ("engine", "device", "dtype", "context", "versions"):
        values = list(dict.fromkeys(str(getattr(start.info, name)) for start in starts))
        if len(values) > 1:
            notes.append(f"Answers differ in {name}: {', then '.join(values)}.")
    return notes
