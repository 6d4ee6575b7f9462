"""Grading a run again, from its folder alone."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from abreast.data.columns import ABSENT, cell_at
from abreast.errors import UsageError
from abreast.graders import Grader, GraderSpec, load_grader
from abreast.graders.grader import capabilities_of
from abreast.graders.label_kinds import LabelKinds
from abreast.runs.folder.copy import copy_run
from abreast.runs.folder.identity import unchanging
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.run import Run
from abreast.runs.plan import check_gradable, check_pass_at, checked_grader
from abreast.runs.record import library_versions
from abreast.runs.recorded_grader import load_recorded_grader
from abreast.runs.samples.judges import grader_record
from abreast.runs.writer import RunWriter, finish_all


async def regrade(
    folder: Path, spec: GraderSpec | None, out: Path | None, settings: Mapping[str, Any], show: bool
) -> Run:
    """Grade a run in place, or a copy of it in `out`.

    The default grader is the run's last one, or one inferred from its labels.
    """
    async with AsyncExitStack() as stack:
        in_place = out is None or out.resolve() == folder.resolve()
        journal = stack.enter_context(closing(Journal(folder))) if in_place else None
        run = Run(folder)
        record, task = run.record, _changed_task(run, settings)
        last = record.grader
        recorded = last.name if last and not last.inferred else record.task["grader"]
        named = load_grader(spec) if spec else None
        if recorded and not spec:
            named = load_recorded_grader(recorded, folder, out)
        grader = checked_grader(named, _scan(run, task["by"], named), str(folder))
        if grader is not spec:
            stack.push_async_callback(grader.aclose)
        await stack.enter_async_context(unchanging(capabilities_of(grader).model))
        folder = out or folder
        if journal is None:
            await asyncio.to_thread(copy_run, run, folder)
            journal = stack.enter_context(closing(Journal(folder)))
        journal.load(record.data.rows, record.samples)
        writer = RunWriter(folder, journal, grader)
        graded_by = await grader_record(grader, inferred=named is None)
        writer.set_record(replace(record, task=task, grader=graded_by, versions=library_versions()))
        await finish_all([writer], None, 1, show)
    return Run(folder)


def _changed_task(run: Run, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The run's task with the given settings, which may change only how scores are summarized."""
    if run.record.task.get("pairwise"):
        raise UsageError(f"{run.path} measures one judge: for another, use `abreast eval`")
    given = {name: _listed(value) for name, value in settings.items() if value}
    for name in given.keys() - {"by", "pass_at"}:
        raise UsageError(f"a run is graded whole, so {name} cannot be given with it")
    check_pass_at(given.get("pass_at", []), run.record.samples)
    return run.record.task | given


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _scan(run: Run, by: list[str], grader: Grader | None) -> LabelKinds:
    """Count the kinds of the run's labels, and check the columns that `by` and `grader` need."""
    labels, unfound, columns = LabelKinds(bool(run.record.tools)), set(by), ""
    for row in run.stored_rows():
        labels.add(row)
        check_gradable(grader, row)
        columns = columns or ", ".join(row.columns)
        unfound = {name for name in unfound if cell_at(row.columns, name) is ABSENT}
    for name in unfound:
        raise UsageError(f"{run.path} has no column {name!r}; it has {columns}")
    return labels
