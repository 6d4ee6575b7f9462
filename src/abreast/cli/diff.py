"""`abreast diff`."""

import textwrap
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from abreast.cli.diff_sides import (
    check_fleet_flags,
    finished_run,
    fleet_for,
    given_settings,
    plan_for,
    run_side,
    unused_path,
)
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.run_flags import DataFlags, RequestFlags
from abreast.cli.terminal import print_json, print_line, print_table
from abreast.errors import UsageError
from abreast.runs import Run
from abreast.runs.folder.files import writing
from abreast.runs.results.wording import printable

if TYPE_CHECKING:
    from abreast.diff.result import Diff

_DTYPES = ("float32", "bfloat16")
_WIDTH = 100


def _side(letter: str) -> Any:
    return typer.Argument(metavar=letter, help="A run folder, a server's URL or an engine's name.")


def _side_option(letter: str) -> Any:
    text = f"A fleet flag, the model or an engine's option, for {letter} alone. Repeatable."
    return typer.Option(f"--{letter.lower()}", help=text, metavar="NAME=VALUE")


def diff(
    a: Annotated[str, _side("A")],
    b: Annotated[str, _side("B")],
    data_flags: DataFlags,
    request: RequestFlags,
    fleet_flags: FleetFlags,
    model: Annotated[str | None, typer.Option(help="The model of the live sides.")] = None,
    data: Annotated[
        str | None, typer.Option(help="What to run live sides on.", show_default="the other run's")
    ] = None,
    grader: Annotated[
        str | None, typer.Option(help="For live sides.", show_default="inferred from the labels")
    ] = None,
    unsafe_code: Annotated[
        bool,
        typer.Option(
            "--unsafe-code", help="With `code`: run it even where it cannot be sandboxed."
        ),
    ] = False,
    only_a: Annotated[list[str] | None, _side_option("A")] = None,
    only_b: Annotated[list[str] | None, _side_option("B")] = None,
    referee: Annotated[
        str | None, typer.Option(help="The reference weights.", show_default="the model")
    ] = None,
    referee_dtype: Annotated[str, typer.Option(help="float32 or bfloat16.")] = "float32",
    referee_rows: Annotated[int, typer.Option(help="Rows that the referee reads.", min=0)] = 64,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Say whether two engines differ by more than rounding, which one is off, and why.

    Example: abreast diff runs/before runs/after

    Example: abreast diff builtin vllm --model Qwen/Qwen3-8B --data gsm8k
    """
    from abreast.diff.compare import Comparison
    from abreast.diff.outputs import write_outputs
    from abreast.diff.refereeing.load import load_referee
    from abreast.diff.sides import Side, pair_up

    if referee_dtype not in _DTYPES:
        raise UsageError(f"--referee-dtype takes float32 or bfloat16, not {referee_dtype!r}")
    if data_flags.limit is not None and data_flags.limit < 1:
        raise UsageError(f"limit must be at least 1, not {data_flags.limit}")
    found = [finished_run(name) for name in (a, b)]
    old = next(filter(None, found), None)
    settings = request.settings() | data_flags.settings()
    if all(found) and (data or grader or unsafe_code or given_settings(settings)):
        raise UsageError("both sides are run folders, so flags for running a side have no effect")
    for run, own, flag in zip(found, (only_a, only_b), ("--a", "--b"), strict=True):
        if run and own:
            raise UsageError(f"{run.path} is a finished run, so {flag} has no effect")
    check_fleet_flags(fleet_flags, a, b)
    launched_model = model or (old.record.model if old else None)
    fleets = [
        run or fleet_for(name, other, launched_model, fleet_flags, own or [])
        for run, name, other, own in zip(found, (a, b), (b, a), (only_a, only_b), strict=True)
    ]
    folder = data_flags.out or unused_path(Path("runs", f"diff-{datetime.now():%Y%m%d-%H%M%S}"))
    with ExitStack() as closing:
        plan = partial(
            plan_for, data, old, settings, grader, data_flags.limit, unsafe_code, closing
        )
        runs = [
            side if isinstance(side, Run) else run_side(side, plan(), folder / letter)
            for side, letter in zip(fleets, "ab", strict=True)
        ]
    first, second = Side("A", a, runs[0]), Side("B", b, runs[1])
    left_out = pair_up(first, second, data_flags.limit)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    names = [referee] if referee else [model, *(run.record.model for run in runs)]
    loaded = referee_rows and load_referee(
        list(filter(None, names)), runs, referee_dtype, fleet_flags.trust_remote_code
    )
    comparison = Comparison(first, second, loaded or "--referee-rows is 0", referee_rows)
    comparison.diff.notes += left_out
    write_outputs(comparison, folder)
    (print_json if as_json else _print_diff)(comparison.diff)
    if comparison.diff.verdict in ("fault", "failures"):
        raise typer.Exit(1)


def _print_diff(result: "Diff") -> None:
    from abreast.diff import wording

    print_table([("A", result.a.name), ("B", result.b.name)], indent="")
    _paragraph(f"1. Is the gap real? {wording.gap_answer(result)}", first=True)
    print_table(wording.gap_table(result), indent="   ")
    for remark in wording.gap_remarks(result):
        _paragraph(remark)
    _paragraph(f"2. Which side is off? {wording.referee_answer(result)}", first=True)
    print_table(wording.referee_table(result), indent="   ")
    for number, finding in enumerate(result.findings):
        _paragraph(f"{'   And' if number else '3. Why?'} {wording.title(finding)}", first=True)
        for line in wording.finding_lines(finding):
            _paragraph(line)
    for note in result.notes:
        _paragraph(f"Note: {note}", first=True)
    _paragraph(wording.headline(result), first=True)
    print_line(printable(f"Page: {result.page}"))


def _paragraph(text: str, first: bool = False) -> None:
    lines = textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent="" if first else "   ",
        subsequent_indent="   ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    print_line("\n" * first + "\n".join(lines))
