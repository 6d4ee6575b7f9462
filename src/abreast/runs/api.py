"""`abreast.evaluate` and `abreast.grade`, and their async forms."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from abreast import blocking
from abreast.data.task import Data, resolve_task
from abreast.errors import UsageError
from abreast.graders import EditJudge, GraderSpec
from abreast.model import Model
from abreast.runs.execute import Folder, run_plans
from abreast.runs.folder.run import Run, refuse_folder_of_runs
from abreast.runs.folder.schema import RECORD
from abreast.runs.plan import Plan
from abreast.runs.regrade import regrade
from abreast.tools import EnvironmentSpec, ToolSpec


async def aevaluate(
    model: Model,
    data: Data,
    *,
    grader: GraderSpec | Literal[False] | None = None,
    out: Folder | None = None,
    limit: int | None = None,
    progress: bool = False,
    tools: ToolSpec | Sequence[ToolSpec] | None = None,
    environment: EnvironmentSpec | None = None,
    **settings: Any,
) -> Run:
    """Generate a reply to every row of `data`, and grade it.

    If the run's folder already holds replies of the same run, only the rest are generated.

    Args:
        model: A `Fleet`, or any other `Model`. It is left open.
        data: A file, a task's name or file, a hub data set's name, a list of rows or a
            `datasets.Dataset`.
        grader: A grader's name, `file.py:function`, a function or a `Grader`. By default the
            task's, or else one inferred from the labels. False only generates.
        out: The run's folder. By default one under `runs/`, named after the model and task.
        limit: Use only the first `limit` rows.
        progress: Show progress on standard error.
        tools: What the model may call: functions, `file.py` for its public ones, or `python`.
        environment: A class, or `file.py:Class`, of which each sample gets an object
            (docs/episodes.md).
        **settings: Keys of a task file (`samples`, `system`, `by`, `max_turns` and so on) and
            fields of `Sampling` (`temperature`, `max_tokens` and so on).

    Returns:
        The finished run. A sample that fails raises nothing: see `run.summary.failed`.

    Raises:
        UsageError: The data or a setting is wrong, or `out` is in use or holds a different run.
        ReplicaError: The model or a judge did not start.
        AbreastError: The folder cannot be written. Finished samples are kept.

    Example:
        run = await abreast.aevaluate(fleet, "gsm8k", limit=100, max_tokens=512)
    """
    if isinstance(model, str | os.PathLike):
        raise UsageError(f"the model must be a Fleet, such as abreast.Fleet({os.fspath(model)!r})")
    if pairwise := resolve_task(data, settings).pairwise:  # the model is the judge
        grader = grader or EditJudge(model)
    settings |= {"tools": tools, "environment": environment}
    plan = await asyncio.to_thread(Plan, data, settings, grader=grader, limit=limit)
    (run,) = await run_plans(None if pairwise else model, [plan], out, progress)
    return run


def evaluate(model: Model, data: Data, **options: Any) -> Run:
    """Generate a reply to every row of `data`, grade it, and return the finished `Run`.

    This is the blocking form of `aevaluate`, which lists the arguments and errors.

    Example:
        with abreast.Fleet("HuggingFaceTB/SmolLM2-135M-Instruct") as fleet:
            run = abreast.evaluate(fleet, "gsm8k", limit=100, max_tokens=512)
        print(run.score, run.summary.interval)
    """
    return blocking.run(aevaluate(model, data, **options))


async def agrade(
    data: Run | Data,
    *,
    grader: GraderSpec | None = None,
    out: Folder | None = None,
    limit: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Grade a run again, or make a run of data that already holds responses.

    Args:
        data: A `Run` or its folder, or any data that `aevaluate` takes, with a response column.
        grader: As for `aevaluate`. For a run, the default is the grader that it last used,
            unless that is code inside a run folder.
        out: The folder of the result. For a run, it gets a copy, and the run is left as it is.
        limit: Use only the first `limit` rows of data.
        progress: Show progress on standard error.
        **settings: Keys of a task file. With a run, only `by` and `pass_at`.

    Returns:
        The graded run. A grader's error on one sample is counted in `run.summary.grader_errors`.

    Raises:
        UsageError: The data, folder or grader is wrong, or another command is using the folder.
        ReplicaError: A judge did not start.
        AbreastError: The folder cannot be written.

    Example:
        strict = await abreast.agrade("runs/RUN", grader="math-strict")
    """
    data = data.path if isinstance(data, Run) else data
    if isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir():
        if (folder / RECORD).exists():
            copy = Path(out).expanduser() if out else None
            return await regrade(folder, grader, copy, {"limit": limit} | settings, progress)
        refuse_folder_of_runs(folder)
    plan = await asyncio.to_thread(
        Plan, data, settings, grader=grader, limit=limit, with_responses=True
    )
    (run,) = await run_plans(None, [plan], out, progress)
    return run


def grade(data: Run | Data, **options: Any) -> Run:
    """Grade a run again, or grade data that holds responses, and return the finished `Run`.

    This is the blocking form of `agrade`, which lists the arguments and errors.

    Example:
        run = abreast.grade([{"response": "It is 0.5", "answer": "1/2"}], grader="math")
        assert run.score == 1
    """
    return blocking.run(agrade(data, **options))
