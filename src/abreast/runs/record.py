"""Making run.json from a plan, and from what earlier commands left in it."""

import platform
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec

from abreast.dates import TODAY
from abreast.fleet.engines.dialect import is_reported
from abreast.model import ModelInfo
from abreast.runs.folder.schema import REPLY_RULES, DataRecord, GraderRecord, RunRecord, StartRecord
from abreast.runs.plan import Plan

_LIBRARIES = ("abreast", "math-verify", "sympy", "pillow", "pyarrow", "datasets")


@cache  # reading them takes several milliseconds
def library_versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def start_record(info: ModelInfo, fleet: dict[str, Any]) -> StartRecord:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return StartRecord(time=now, info=info, fleet=fleet, versions=library_versions())


def make_record(
    plan: Plan,
    model: str | None,
    identity: dict[str, Any],
    grader: GraderRecord | None,
    old: RunRecord | None,
    start: StartRecord | None,
) -> RunRecord:
    """`old` is the record of the run being resumed. `start` is None if nothing is generated."""
    starts = [*(old.starts if old else ()), *([start] if start else ())]
    notes = [*plan.rows.notes, *(note for start in starts for note in start.info.notes)]
    notes += _differences(starts)
    if model and plan.samples > 1 and plan.sampling()["temperature"] == 0:
        notes.append("At temperature 0, the samples of a row are alike. Set --temperature.")
    is_hashed = all(s.info.fingerprint and not is_reported(s.info.fingerprint) for s in starts)
    if old and identity["engine"] == "attached" and not is_hashed:
        notes.append("Earlier answers were reused, but a server's weights cannot be checked.")
    record = RunRecord(
        model=model,
        basis=identity | plan.basis(),
        task=msgspec.to_builtins(plan.task, enc_hook=str),
        sampling=plan.sampling(),
        samples=plan.samples,
        data=DataRecord(
            source=plan.task.source,
            rows=len(plan.keys),
            limit=plan.rows.limit,
            fingerprint=plan.fingerprint,
            columns=plan.rows.columns,
        ),
        grader=grader,
        versions=library_versions(),
        notes=list(dict.fromkeys(notes)),
        starts=starts,
        reply_rules=REPLY_RULES,
        date=old.date if old else _first_date(plan, start),
        tools=plan.toolkit.schemas,
        with_episodes=plan.rows.with_episodes,
    )
    # A round trip turns tuples into lists, so that the record can equal one read from the file.
    return msgspec.json.decode(msgspec.json.encode(record), type=RunRecord)


def _first_date(plan: Plan, start: StartRecord | None) -> str | None:
    """The date for a new run: the one that the user set, or else the model's."""
    if not (start and start.info.date):
        return None
    return str(plan.task.chat_template_kwargs.get(TODAY, start.info.date))


def _differences(starts: list[StartRecord]) -> list[str]:
    """Notes on hardware and versions that differ between the commands of one run.

    They change only rounding, and a run must be able to resume on another machine.
    """
    notes = []
    for name in ("engine", "device", "dtype", "context", "versions"):
        values = list(dict.fromkeys(str(getattr(start.info, name)) for start in starts))
        if len(values) > 1:
            notes.append(f"Answers differ in {name}: {', then '.join(values)}.")
    return notes
