"""`--checkpoints`: the same tasks for each of several checkpoints, on one fleet."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from abreast import blocking
from abreast.cli.groups import panel
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.runs import Run
from abreast.runs.execute import run_plans
from abreast.runs.plan import Plan
from abreast.runs.resume import slug

CheckpointsFlag = Annotated[
    list[str] | None,
    panel("Fleet")(
        "Run these folders too, after MODEL and on its fleet. Repeatable.", metavar="GLOB"
    ),
]


def split_checkpoints(data: list[str], patterns: list[str] | None) -> tuple[list[str], list[str]]:
    """The DATA arguments, and the checkpoints' folders.

    A shell expands a pattern without quotes, and all its matches but the first arrive as DATA.
    """
    if not patterns:
        return data, []
    folders = _find_checkpoints([*patterns, *filter(_is_checkpoint, data)])
    if not (rest := [name for name in data if not _is_checkpoint(name)]):
        raise UsageError("every DATA argument is a checkpoint: name a file or a task too")
    return rest, folders


def _is_checkpoint(name: str) -> bool:
    return os.path.isdir(name) and any(Path(name).glob("*.safetensors"))


def _find_checkpoints(patterns: list[str]) -> list[str]:
    """The folders that the patterns match, with checkpoint-20 before checkpoint-100."""
    folders = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.isdir(pattern) else glob.glob(pattern)
        if not (found := [os.path.normpath(one) for one in matches if os.path.isdir(one)]):
            raise UsageError(f"--checkpoints {pattern} matches no folder")
        folders += found
    for folder in folders:
        if not _is_checkpoint(folder):
            raise UsageError(f"--checkpoints matches {folder}, which holds no safetensors files")
    return sorted(set(folders), key=_with_numbers)


def _with_numbers(name: str) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def run_checkpoints(
    fleet: Fleet, folders: list[str], make_plans: Callable[[], list[Plan]], out: Path | None
) -> list[Run]:
    """The runs of the fleet's own model, and then those of each other checkpoint."""
    if not folders:
        return blocking.run(run_plans(fleet, make_plans(), out, show=True))
    model = str(fleet.settings.model)
    folders = [one for one in folders if Path(one).resolve() != Path(model).expanduser().resolve()]
    outs, finished = _out_folders([model, *folders], out), []
    for folder, own_out in zip([None, *folders], outs, strict=True):
        plans = make_plans()
        if folder:
            fleet.update_weights(folder)
        finished += blocking.run(run_plans(fleet, plans, own_out, show=True))
    return finished


def _out_folders(models: list[str], out: Path | None) -> list[Path | None]:
    """A folder in `out` for each model, named with as much of its path as tells it apart."""
    for parts in range(1, 1 + max(len(Path(model).parts) for model in models)):
        names = [slug("-".join(Path(model).parts[-parts:])) for model in models]
        if out is None or len(set(names)) == len(names):
            return [out and Path(out, name) for name in names]
    raise UsageError("the checkpoints' names are too alike for folders in --out: rename them")
