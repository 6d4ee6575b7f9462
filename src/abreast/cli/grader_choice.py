"""Chooses each task's grader from the grading and judge flags of `eval` and `grade`."""

from collections.abc import Sequence
from contextlib import ExitStack

from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.groups import refuse_unused
from abreast.cli.judge_flags import JudgeFlags, JudgeModelFlags
from abreast.cli.run_flags import GradingFlags
from abreast.errors import UsageError
from abreast.graders import CodeGrader, GraderSpec, RewardModel
from abreast.graders.registry import JUDGES, WITH_MODEL


def choose_graders(
    task_graders: Sequence[str | None],
    grading: GradingFlags,
    judge_model: JudgeModelFlags,
    judge_fleet: FleetFlags,
    judging: JudgeFlags,
    closing: ExitStack,
) -> list[GraderSpec | None]:
    """A grader for each task, where None leaves the choice to the task.

    `task_graders` has each task's own grader, which `--grader` overrides. `closing` gets the
    judge's fleet and whatever else must be closed.
    """
    names = [(grading.grader or own or "").lower() for own in task_graders]
    made: dict[str, GraderSpec] = {}
    if judge_model.names_a_judge:
        if grading.grader and grading.grader.lower() not in WITH_MODEL:
            raise UsageError(
                f"the {grading.grader} grader uses no judge: "
                f"give --grader {' or '.join(WITH_MODEL)}"
            )
        names = _judged(names)
        if not JUDGES.keys() & names:
            refuse_unused("has no effect on a reward model", judging)
        fleet = judge_fleet.fleet(judge_model.judge_model)
        closing.callback(fleet.close)
        for name in WITH_MODEL.keys() & names:
            made[name] = judging.judge(name, fleet) if name in JUDGES else RewardModel(fleet)
    else:
        refuse_unused("needs a judge: give --judge-model or --judge-url", judge_model, judging)
    if grading.unsafe_code and "code" in names:
        made["code"] = unsafe = CodeGrader(unsafe=True)
        closing.callback(unsafe.close)
    return [made.get(name, grading.grader) for name in names]


def _judged(names: list[str]) -> list[str]:
    """The graders once a judge is named.

    If some task asks for a judge, the other tasks keep any grader of their own. If none does,
    the judge can only be meant for them all.
    """
    if WITH_MODEL.keys() & names:
        return [name or "judge" for name in names]
    return ["judge"] * len(names)
