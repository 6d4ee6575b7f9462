"""`abreast eval`, `generate`, `grade` and `tasks`."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import typer

from abreast import blocking, runs
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.run_flags import DataFlags, GradingFlags, RequestFlags
from abreast.data import builtin_tasks
from abreast.runs import Run, wording
from abreast.runs.files import REPORT, RESULTS
from abreast.runs.job import run_plans
from abreast.runs.plan import Plan

_GROUPS_SHOWN = 40

ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A hub name or a folder; with --url, the served name."),
]
DataNames = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA...",
        help="Files, tasks or hub data sets. TASK=PATH runs a task on a local copy of its data.",
    ),
]


def evaluate(
    model: ModelName,
    data: DataNames,
    data_flags: DataFlags,
    grading: GradingFlags,
    request: RequestFlags,
    fleet_flags: FleetFlags,
) -> None:
    """Answer every row and grade the answers. Run it again to resume."""
    settings = request.settings() | {"by": grading.by or None}
    _run(model, data, data_flags, fleet_flags, settings, grading.grader)


def generate(
    model: ModelName,
    data: DataNames,
    data_flags: DataFlags,
    request: RequestFlags,
    fleet_flags: FleetFlags,
) -> None:
    """Answer every row, without grading. Run it again to resume."""
    _run(model, data, data_flags, fleet_flags, request.settings(), False)


def grade(
    source: Annotated[
        str, typer.Argument(metavar="RUN|DATA", help="A run folder, or data with responses.")
    ],
    data_flags: DataFlags,
    grading: GradingFlags,
) -> None:
    """Score a run again without its model, or score responses that a file holds."""
    run = runs.grade(
        source,
        grader=grading.grader,
        out=data_flags.out,
        limit=data_flags.limit,
        by=grading.by or None,
        progress=True,
        **data_flags.settings(),
    )
    _conclude([run])


def tasks() -> None:
    """List the tasks that come with abreast."""
    rows = [(t.name, t.grader or "", t.source or "", t.description) for t in builtin_tasks()]
    _print_table([("TASK", "GRADER", "SOURCE", "DESCRIPTION"), *rows], indent="")
    _print("\nTo use a local copy of a task's data: abreast eval MODEL TASK=PATH")


def _run(
    model: str,
    data: list[str],
    data_flags: DataFlags,
    fleet_flags: FleetFlags,
    settings: dict[str, Any],
    grader: str | Literal[False] | None,
) -> None:
    fleet = fleet_flags.fleet(model)
    settings = settings | data_flags.settings()
    plans = [Plan(name, settings, grader=grader, limit=data_flags.limit) for name in data]
    try:
        finished = blocking.run(run_plans(fleet, plans, data_flags.out, show=True))
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    finally:
        fleet.close()
    _conclude(finished)


def _conclude(finished: Sequence[Run]) -> None:
    for run in finished:
        _print_summary(run)
    summaries = [run.summary for run in finished]
    if any(s.failed or s.grader_errors or (s.grader and not s.scored) for s in summaries):
        raise typer.Exit(1)


def _print_summary(run: Run) -> None:
    summary = run.summary
    _print("\n" + wording.printable(wording.title(summary)))
    _print_table(wording.facts(summary))
    for column, groups in summary.by.items():
        _print(f"\nBy {wording.printable(column)}")
        rows = [
            (value[:40] or "(empty)", wording.estimate(estimate, summary), f"n={estimate.rows}")
            for value, estimate in groups.items()
        ]
        _print_table(rows[:_GROUPS_SHOWN])
        if len(rows) > _GROUPS_SHOWN:
            _print(f"  and {len(rows) - _GROUPS_SHOWN:,} more in the report")
    _print("")
    for remark in wording.remarks(summary):
        _print(wording.printable(remark[:500]))
    if summary.failed and summary.generated + summary.reused:
        _print("Run the same command again to retry the failed samples.")
    _print_table([("Results", str(run.path / RESULTS)), ("Report", str(run.path / REPORT))], "")


def _print_table(rows: Sequence[Sequence[str]], indent: str = "  ") -> None:
    cells = [[wording.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        _print((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def _print(text: str) -> None:
    """An ASCII locale must not cost the user the summary of a finished run."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text if encoding.lower().startswith("utf") else text.replace("±", "+/-")
    print(text.encode(encoding, "backslashreplace").decode(encoding))
