"""Prints what `eval`, `generate` and `grade` end with."""

from collections.abc import Sequence

import typer

from abreast.cli.terminal import print_line, print_table, terminal_width
from abreast.runs import Run, compare
from abreast.runs.folder.schema import REPORT, RESULTS
from abreast.runs.results import wording

_GROUPS_SHOWN = 40


def print_and_exit(finished: Sequence[Run]) -> None:
    """Print each summary, and exit with 1 if a sample or a grader failed."""
    for run in finished:
        _print_summary(run)
    summaries = [run.summary for run in finished]
    if len(finished) > 1 and any(summary.score is not None for summary in summaries):
        print_line("\n" + compare(finished).format(width=terminal_width()))
    if any(s.failed or s.grader_errors or (s.grader and not s.scored) for s in summaries):
        raise typer.Exit(1)


def _print_summary(run: Run) -> None:
    summary, in_percent = run.summary, wording.is_percent(run.summary)
    print_line("\n" + wording.printable(wording.title(summary)))
    print_table(wording.facts(summary))
    for column, groups in summary.by.items():
        print_line(f"\nBy {wording.printable(column)}")
        rows = [
            (value[:40] or "(empty)", wording.estimate(estimate, in_percent), f"n={estimate.rows}")
            for value, estimate in groups.items()
        ]
        print_table(rows[:_GROUPS_SHOWN])
        if len(rows) > _GROUPS_SHOWN:
            print_line(f"  and {len(rows) - _GROUPS_SHOWN:,} more in the report")
    print_line("")
    for remark in wording.remarks(summary):
        print_line(wording.printable(remark[:500]))
    if summary.failed:
        print_line("Run the same command again to retry the failed samples.")
    print_table([("Results", str(run.path / RESULTS)), ("Report", str(run.path / REPORT))], "")
