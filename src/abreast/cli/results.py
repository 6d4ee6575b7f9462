"""`abreast compare` and `export`: the commands that only read finished runs."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from abreast import runs
from abreast.cli.terminal import print_line, terminal_width
from abreast.plurals import counted
from abreast.runs.results.wording import printable

log = logging.getLogger(__name__)


class TableFormat(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


def compare(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="Runs or folders of runs. The first is the baseline."
        ),
    ],
    kind: Annotated[
        TableFormat, typer.Option("--format", help="How the table is printed.")
    ] = TableFormat.TEXT,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also write a page with a plot and the rows that flipped."
        ),
    ] = None,
) -> None:
    """Print a table of models by tasks, with paired differences from the first model.

    Example: abreast compare runs/* --format markdown --html compare.html
    """
    table = runs.compare(folders, html=html)
    print_line(table.format(kind.value, terminal_width()))
    for note in table.notes if kind is TableFormat.CSV else ():  # a CSV file has no place for them
        log.warning("%s", printable(note))
    if html:
        log.info("Wrote %s", html)


def export(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run.")],
    to: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl or .parquet file to write.")],
    min_score: Annotated[
        float | None, typer.Option(help="Keep only replies with at least this score.")
    ] = None,
    best: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep each row's N best replies.")
    ] = None,
    drop_cut: Annotated[
        bool, typer.Option("--drop-cut", help="Leave out replies that ran out of tokens or turns.")
    ] = False,
) -> None:
    """Write a run's prompts and replies as chat messages, for fine-tuning.

    Example: abreast export runs/first --to sft.jsonl --min-score 1 --best 2
    """
    run = runs.Run(folder)
    count = runs.export(run, to, min_score=min_score, best=best, drop_cut=drop_cut)
    print_line(printable(f"Wrote {count:,} of {counted(run.summary.samples, 'sample')} to {to}"))
