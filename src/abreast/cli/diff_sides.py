"""Resolves the sides of `abreast diff`, and runs a live side: an engine or a server's URL."""

import logging
import re
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from abreast import blocking
from abreast.capabilities import capabilities
from abreast.cli.fleet_flags import ENGINES, FleetFlags
from abreast.cli.groups import flag_name, given
from abreast.data import resolve_task
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.fleet.settings import server_root
from abreast.graders import CodeGrader
from abreast.graders.registry import WITH_MODEL
from abreast.runs import Run
from abreast.runs.folder.schema import RECORD
from abreast.runs.plan import Plan

_FOR_SERVERS = ("url_key", "concurrency", "start_timeout", "stall_timeout")

_log = logging.getLogger(__name__)


def finished_run(name: str) -> Run | None:
    """The run folder that a side names, or None if it names an engine or a URL."""
    if name in ENGINES:
        return None
    if (Path(name) / RECORD).exists():
        return Run(name)
    if "://" in name or re.fullmatch(r"[^/]+:\d+(/.*)?", name):
        return None
    problem = f"has no {RECORD}" if Path(name).is_dir() else "is no run folder"
    raise UsageError(f"{name} {problem}, and is not a URL or one of {', '.join(ENGINES)}")


def check_fleet_flags(flags: FleetFlags, a: str, b: str) -> None:
    """Refuse a fleet flag that applies to neither side, which would otherwise be ignored."""
    names = given(flags)
    if "engine" in names or "url" in names:
        raise UsageError("give an engine or a URL as A or B, and not with --engine or --url")
    unusable = [name for name in names if name not in (*_FOR_SERVERS, "trust_remote_code")]
    if unusable and a not in ENGINES and b not in ENGINES:
        flag = flag_name(unusable[0])
        raise UsageError(f"{flag} has no effect, as neither side is an engine to launch")


def given_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value not in (None, {})}


def fleet_for(name: str, other: str, model: str | None, flags: FleetFlags, own: list[str]) -> Fleet:
    """A live side's Fleet, not yet started. `own` holds the side's `--a` or `--b` settings."""
    if name not in ENGINES:
        kept = {setting: getattr(flags, setting) for setting in _FOR_SERVERS}
        flags = FleetFlags(url=[name], **kept)
    elif capabilities(name).native and other in ENGINES and other != name:
        # These two flags are meant for the outside engine on the other side.
        flags = replace(flags, engine_command=None, engine_arg=None)
    else:
        flags = replace(flags, engine=name, dtype="auto" if name == "llamacpp" else flags.dtype)
    for text in own:
        setting, _, value = text.partition("=")
        if setting.lstrip("-") == "model":
            model = value
        else:
            flags = flags.with_setting(text)
    if flags.url:
        from abreast.diff.live import served_name

        model = blocking.run(served_name(server_root(name), flags.url_key, model))
    elif not model:
        raise UsageError(f"name the model that {name} should load, with --model")
    return flags.fleet(model)


def plan_for(
    data: str | None,
    old: Run | None,
    flags: dict[str, Any],
    grader: str | None,
    limit: int | None,
    unsafe_code: bool,
    closing: ExitStack,
) -> Plan:
    """A live side's Plan. Without --data, it repeats the task of the other side's run.

    `closing` gets a grader that the plan does not close itself.
    """
    if data is None and old and old.record.data.source:
        record = old.record
        data, limit = record.data.source, limit or record.data.limit
        flags = record.task | given_settings(flags)
        # Do not reuse a recorded grader function: only the command line may name code to run.
        recorded = record.grader and ":" not in record.grader.name and record.grader.name
        grader, flags["grader"] = grader or recorded or None, None
        if resolve_task(str(data), {}).source != data:  # a task file may name code too
            raise UsageError(f"{old.path / RECORD} names a task as its data: give --data")
    if data is None:
        raise UsageError("a live side needs something to answer: give --data")
    if (task := resolve_task(data, flags)).tools or task.environment:
        raise UsageError("diff compares single replies, and so cannot run tools or an environment")
    if (name := (grader or task.grader or "").lower()) in WITH_MODEL:
        raise UsageError(
            f"diff cannot run the {name} grader, which needs a model: give another --grader, or "
            "run each side with `abreast eval` and give the two folders"
        )
    plain = Plan(data, flags, grader=False, limit=limit)
    if any(row.later_turns for row in plain.rows):
        raise UsageError("diff compares single replies, and so cannot run rows with `turns`")
    if unsafe_code and name == "code":
        unsafe = CodeGrader(unsafe=True)
        closing.callback(unsafe.close)
        return Plan(data, flags, grader=unsafe, limit=limit)
    if grader or plain.task.grader or any(row.labels for row in plain.rows):
        return Plan(data, flags, grader=grader, limit=limit)
    return plain


def run_side(fleet: Fleet, plan: Plan, folder: Path) -> Run:
    """Run a live side into a new folder. It never resumes, as the engine may have changed."""
    from abreast.diff.live import run_live

    folder = unused_path(folder)
    _log.info("Running %s into %s.", " ".join(fleet.settings.url) or fleet.settings.engine, folder)
    try:
        return blocking.run(run_live(fleet, plan, folder, show=True))
    finally:
        fleet.close()  # the other side, and then the referee, need its memory


def unused_path(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3`... that does not exist."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(name for name in names if not name.exists())
