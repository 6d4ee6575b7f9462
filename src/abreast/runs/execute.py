"""Runs a command's plans: locks each run's folder, and starts the model if there is work for it."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

from abreast.errors import UsageError
from abreast.graders.grader import capabilities_of
from abreast.model import Model, ModelInfo
from abreast.runs.changes import RunSpec, model_changes
from abreast.runs.folder import schema
from abreast.runs.folder.identity import fleet_settings, identify, unchanging
from abreast.runs.folder.run import Run
from abreast.runs.plan import Plan
from abreast.runs.record import make_record, start_record
from abreast.runs.resume import lock_folder, slug, write_rows
from abreast.runs.writer import RunWriter, finish_all

log = logging.getLogger(__name__)

Folder = str | os.PathLike[str]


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
