"""`abreast eval`, `generate` and `grade`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from abreast import blocking, runs
from abreast.cli.checkpoints import CheckpointsFlag, run_checkpoints, split_checkpoints
from abreast.cli.fleet_flags import FleetFlags, RayFlag
from abreast.cli.grader_choice import choose_graders
from abreast.cli.groups import refuse_unused
from abreast.cli.judge_flags import JudgeFlags, JudgeModelFlags, share_devices
from abreast.cli.model_args import MODEL_HELP
from abreast.cli.run_flags import DataFlags, EpisodeFlags, GradingFlags, RequestFlags
from abreast.cli.summary import print_and_exit
from abreast.data import resolve_task
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.graders import GraderSpec
from abreast.runs import Run
from abreast.runs.execute import run_plans
from abreast.runs.folder.schema import RECORD
from abreast.runs.plan import Plan

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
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
    judge_model: JudgeModelFlags,
    judging: JudgeFlags,
    request: RequestFlags,
    episodes: EpisodeFlags,
    fleet_flags: FleetFlags,
    checkpoints: CheckpointsFlag = None,
) -> None:
    """Answer every row and grade the answers. Run it again to resume.

    Example: abreast eval Qwen/Qwen3-8B gsm8k --samples 4 --temperature 0.6
    """
    settings = request.settings() | episodes.settings() | grading.settings()
    data, folders = split_checkpoints(data, checkpoints)
    tasks = [resolve_task(name, {}) for name in data]
    with _resumable() as closing:
        if any(task.pairwise for task in tasks):
            if folders:
                raise UsageError("--checkpoints cannot be used for a task that MODEL judges")
            refuse_unused("is not used here, as MODEL is the judge", judge_model)
            sampling = _judge_sampling(data, settings, grading.grader)
            judge = judging.judge("edit", _fleet(model, fleet_flags, closing), **sampling)
            plans = _plans(data, data_flags, settings, [judge])
            finished = blocking.run(run_plans(None, plans, data_flags.out, show=True))
        else:
            judge_fleet = judge_model.fleet_flags(beside=fleet_flags)
            if judge_model.names_a_judge:
                share_devices(fleet_flags, judge_fleet)
            fleet, own = _fleet(model, fleet_flags, closing), [task.grader for task in tasks]
            graders = choose_graders(own, grading, judge_model, judge_fleet, judging, closing)
            make_plans = partial(_plans, data, data_flags, settings, graders)
            finished = run_checkpoints(fleet, folders, make_plans, data_flags.out)
    print_and_exit(finished)


def generate(
    model: ModelName,
    data: DataNames,
    data_flags: DataFlags,
    request: RequestFlags,
    episodes: EpisodeFlags,
    fleet_flags: FleetFlags,
    checkpoints: CheckpointsFlag = None,
) -> None:
    """Answer every row, without grading. Run it again to resume.

    Example: abreast generate Qwen/Qwen3-8B prompts.csv --out answers
    """
    data, folders = split_checkpoints(data, checkpoints)
    if any(resolve_task(name, {}).pairwise for name in data):
        raise UsageError("a task of pairs has nothing to generate: use `abreast eval`")
    settings = request.settings() | episodes.settings()
    make_plans = partial(_plans, data, data_flags, settings, [False] * len(data))
    with _resumable() as closing:
        fleet = _fleet(model, fleet_flags, closing)
        finished = run_checkpoints(fleet, folders, make_plans, data_flags.out)
    print_and_exit(finished)


def grade(
    source: Annotated[
        str, typer.Argument(metavar="RUN|DATA", help="A run folder, or data with responses.")
    ],
    data_flags: DataFlags,
    grading: GradingFlags,
    judge_model: JudgeModelFlags,
    judging: JudgeFlags,
    ray: RayFlag = None,
    more: Annotated[
        list[str] | None,
        typer.Argument(metavar="MORE", help="More of them. A judge is loaded once for all."),
    ] = None,
) -> None:
    """Score runs again without their model, or score responses that files hold.

    A run is graded in place, or with --out into a copy.

    Example: abreast grade runs/first --grader math-strict --by topic
    """
    sources = [source, *(more or ())]
    if more and data_flags.out:
        raise UsageError("--out names one run's folder: leave it out, or grade one at a time")
    if ray and not judge_model.judge_model:
        raise UsageError("--ray places a judge, and there is none to launch: give --judge-model")
    own, judge_fleet = list(map(_own_grader, sources)), judge_model.fleet_flags(FleetFlags(ray=ray))
    options = {"out": data_flags.out, "limit": data_flags.limit, "progress": True}
    options |= grading.settings() | data_flags.settings()
    with _resumable() as closing:
        graders = choose_graders(own, grading, judge_model, judge_fleet, judging, closing)
        finished = [
            runs.grade(one, grader=grader, **options)
            for one, grader in zip(sources, graders, strict=True)
        ]
    print_and_exit(finished)


def _own_grader(source: str) -> str | None:
    """The grader that a run last used, or that a task names."""
    if Path(source, RECORD).exists():
        return last.name if (last := Run(source).record.grader) else None
    return resolve_task(source, {}).grader


def _judge_sampling(
    data: list[str], settings: dict[str, Any], grader: str | None
) -> dict[str, Any]:
    """The sampling settings of a MODEL that judges pairs of edits. Other settings are refused."""
    if grader not in (None, "edit"):
        raise UsageError(f"pairs of edits are scored by the edit grader, not {grader}")
    if len(data) > 1:
        raise UsageError("a task in which MODEL is the judge must be run alone")
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() - {"temperature", "seed", "max_tokens", "processor_kwargs"}:
        raise UsageError(f"{name} cannot be set for {data[0]}, in which MODEL is the judge")
    return {name: value for name, value in given.items() if name != "processor_kwargs"}


def _plans(
    data: list[str],
    data_flags: DataFlags,
    settings: dict[str, Any],
    graders: Sequence[GraderSpec | Literal[False] | None],
) -> list[Plan]:
    return [
        Plan(name, settings | data_flags.settings(), grader=grader, limit=data_flags.limit)
        for name, grader in zip(data, graders, strict=True)
    ]


def _fleet(model: str, flags: FleetFlags, closing: ExitStack) -> Fleet:
    """A fleet that `closing` ends. It is not entered, as a finished run never starts it."""
    fleet = flags.fleet(model)
    closing.callback(fleet.close)
    return fleet


@contextmanager
def _resumable() -> Iterator[ExitStack]:
    """A stack of what to close. On Ctrl-C it first says how to resume."""
    with ExitStack() as closing:
        try:
            yield closing
        except KeyboardInterrupt:
            print("Interrupted. Run the same command again to resume.", file=sys.stderr)
            raise
