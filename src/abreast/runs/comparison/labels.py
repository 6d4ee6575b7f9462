"""The line and the column of each run in the table, and notes on how runs of one task differ."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from abreast.file_hash import digest
from abreast.plurals import counted
from abreast.runs.comparison.scores import ScoredRun, same_rows, same_scale
from abreast.runs.folder.schema import Summary

# Settings that make another model of the same name, whichever tasks its runs are of.
_OF_THE_MODEL = ("weights", "lora", "engine", "dtype")
# Settings that any two models differ in, so that a note would say nothing.
_NOT_NOTED = ("weights", "lora", "url", "limit")


def label_runs(runs: list[ScoredRun]) -> None:
    """Set each run's `task` and `model`, so that no two runs have the same pair."""
    _label_tasks(runs)
    for name, of_model in grouped(runs, _model_name).items():
        tasks = list(grouped(of_model, lambda run: run.task).values())
        differing = [names for of_task in tasks if (names := _differing(of_task))]
        # Settings that differ in every such task are preferred, so that tasks share their lines.
        shared = [key for names in differing for key in names if all(key in n for n in differing)]
        shared = _differing(of_model, _OF_THE_MODEL) + shared
        for of_task in tasks:
            is_enough = len({_label(name, run, shared) for run in of_task}) == len(of_task)
            for run in of_task:
                run.model = _label(name, run, shared if is_enough else shared + _differing(of_task))
    for same_cell in grouped(runs, lambda run: repr((run.model, run.task))).values():
        for run in same_cell[1:]:
            run.model += f" [{run.run.path}]"


def _label(name: str, run: ScoredRun, keys: list[str]) -> str:
    values = settings(run)
    shown = [f"{key}={_short(values.get(key))}" for key in dict.fromkeys(keys)]
    return f"{name} ({', '.join(shown)})" if shown else name


def _label_tasks(runs: list[ScoredRun]) -> None:
    firsts: list[ScoredRun] = []  # the first run of each task
    for run in runs:
        if same := next((first for first in firsts if _is_same_task(first, run)), None):
            run.task = same.task
            continue
        task, source = run.record.task, run.record.data.source
        parts = [str(task[key]) for key in ("subset", "split") if task.get(key)] + [
            source or "rows"
        ]
        names = [task["name"], *(f"{task['name']} ({part})" for part in [*parts, run.run.path])]
        run.task = next(name for name in names if name not in {first.task for first in firsts})
        firsts.append(run)


def _is_same_task(first: ScoredRun, run: ScoredRun) -> bool:
    """Whether two runs belong in one column: they have one source, or share most of their rows.

    A name is not enough, because tasks of one name may read different files. Nor is it needed for
    responses that came in a file, whose task is named after that file.
    """
    a, b = first.record, run.record
    if a.model and b.model and a.task["name"] != b.task["name"]:
        return False
    if a.model and all(a.task.get(key) == b.task.get(key) for key in ("source", "subset", "split")):
        return True
    return 2 * len(same_rows(first, run)) > min(a.data.rows, b.data.rows)


def _model_name(run: ScoredRun) -> str:
    return run.record.model or run.record.data.source or str(run.run.path)


def settings(run: ScoredRun) -> dict[str, Any]:
    """What decides a run's score apart from its rows, under the names that users know."""
    record, grader = run.record, run.record.grader
    fleet = record.starts[-1].fleet if record.starts else {}
    values = {name: value for name, value in record.basis.items() if name not in ("model", "judge")}
    values |= values.pop("engine_args", None) or {}
    if values.get("lora"):
        values["lora"] = f"{fleet.get('lora')}@{str(values['lora'])[-6:]}"
    if record.starts:
        values |= record.starts[-1].info.corrections
        values.pop("developer_role", None)  # most models have it, and few rows need it
    values |= {"samples": record.samples, "limit": record.data.limit, "date": record.date}
    values["url"] = " ".join(map(str, fleet.get("url", ()))) or None
    if grader:
        values |= {"grader": grader.name, "judge": grader.model}
        judged = grader.settings if isinstance(grader.settings, dict) else {}
        values |= {f"grader {name}": value for name, value in judged.items()}
    return values


def _differing(runs: list[ScoredRun], among: Iterable[str] | None = None) -> list[str]:
    """The names of the settings that are not the same in all of the runs."""
    values = list(map(settings, runs))
    names = among or dict.fromkeys(name for one in values for name in one)
    return [name for name in names if any(one.get(name) != values[0].get(name) for one in values)]


def _short(value: Any) -> str:
    """A value in at most 40 characters. A hash keeps two long ones apart."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = "none" if value is None else text
    return text if len(text) <= 40 else f"{text[:32]}...{digest(text)[:5]}"


def task_notes(runs: list[ScoredRun]) -> Iterator[str]:
    """How the runs of one task differ in settings and rows, and what their scores leave out."""
    first = runs[0]
    generated = [run for run in runs if run.record.starts] or runs
    names = dict.fromkeys(_differing(generated) + _differing(runs, ["grader", "samples"]))
    if labelled := [name for name in names if all(f"{name}=" in run.model for run in runs)]:
        yield f"the runs differ in {', '.join(labelled)}"
    for name in names:
        if name not in (*labelled, *_NOT_NOTED):
            models = grouped(runs, lambda run, name=name: _short(settings(run).get(name)))
            each = (f"{value} for {_listed(of)}" for value, of in models.items())
            yield f"the runs differ in {name}: {'; '.join(each)}"
    for run in runs[1:]:
        yield from _row_notes(first, run)
    if all(run.record.data.limit == run.summary.rows == first.summary.rows for run in runs):
        yield f"--limit kept the first {counted(first.summary.rows, 'row', 'rows')}"
    counts: dict[str, Callable[[Summary], int]] = {
        "failed or unscored samples are left out": lambda found: found.samples - found.scored,
        "replies were cut off": lambda found: found.cut,
    }
    for what, count in counts.items():
        affected = [(run.model, run.summary) for run in runs if count(run.summary)]
        if shares := [f"{count(s):,} of {s.samples:,} for {model}" for model, s in affected]:
            yield f"{what}: {'; '.join(shares)}"


def _row_notes(first: ScoredRun, run: ScoredRun) -> Iterator[str]:
    if first.record.data.fingerprint != run.record.data.fingerprint:
        pairs = same_rows(first, run)
        if len(pairs) < max(len(first.rows), len(run.rows)):
            yield (
                f"the runs differ in rows: {first.model} has {len(first.rows):,} and {run.model} "
                f"has {len(run.rows):,}, and the difference is over the {len(pairs):,} that "
                "they share"
            )
        if relabelled := sum(a.label != b.label for a, b in pairs):
            rows = counted(relabelled, "row has", "rows have")
            yield f"{rows} other labels for {run.model} than for {first.model}"
    if not same_scale(first, run):
        yield f"{first.model} and {run.model} are scored on different scales"


def _listed(runs: list[ScoredRun]) -> str:
    return ", ".join(run.model for run in runs)


def grouped(runs: list[ScoredRun], key: Callable[..., str]) -> dict[str, list[ScoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
