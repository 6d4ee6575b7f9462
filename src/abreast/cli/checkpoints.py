"""`--checkpoints`: the same tasks for each of several checkpoints, on one fleet."""

import glob
import logging
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from abreast import blocking
from abreast.cli.groups import panel
from abreast.cli.summary import print_and_exit
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.fleet.settings import FleetSettings
from abreast.fleet.updates.snapshot import settings_after_update
from abreast.model import ModelInfo
from abreast.runs import Run
from abreast.runs.execute import run_plans
from abreast.runs.plan import Plan
from abreast.runs.results.summary import natural_order
from abreast.runs.resume import slug

log = logging.getLogger(__name__)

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
            inner = os.path.join(folder, "checkpoint-*")
            hint = f": try --checkpoints {shlex.quote(inner)}" if glob.glob(inner) else ""
            raise UsageError(
                f"--checkpoints matches {folder}, which holds no safetensors files{hint}"
            )
    return sorted(set(folders), key=natural_order)


def run_checkpoints(
    fleet: Fleet, folders: list[str], make_plans: Callable[[], list[Plan]], out: Path | None
) -> list[Run]:
    """The runs of the fleet's own model, and then those of each other checkpoint."""
    if not folders:
        return _run(fleet, make_plans, out)
    model = str(fleet.settings.model)
    folders = [one for one in folders if Path(one).resolve() != Path(model).expanduser().resolve()]
    first, *outs = _out_folders([model, *folders], out)
    finished, left_out = _run(fleet, make_plans, first), []
    for number, (folder, own_out) in enumerate(zip(folders, outs, strict=True), 1):
        log.info("checkpoint %d of %d: %s", number, len(folders), folder)
        with suppress(UsageError):  # it has work left, or a fault that the fleet will report
            finished += _run(_Unloaded(fleet.settings, folder), make_plans, own_out)
            continue
        try:
            fleet.update_weights(folder)
        except UsageError as refusal:  # a trainer may be writing it, or may have removed it
            log.warning("%s is left out: %s", folder, refusal)
            left_out.append(folder)
        else:
            finished += _run(fleet, make_plans, own_out)
    if left_out:
        print_and_exit(finished)
        raise UsageError(f"the fleet refused {', '.join(left_out)}, as the warnings above explain")
    return finished


def _run(fleet: Fleet, make_plans: Callable[[], list[Plan]], out: Path | None) -> list[Run]:
    return blocking.run(run_plans(fleet, make_plans(), out, show=True))


class _Unloaded(Fleet):
    """A fleet of a checkpoint that refuses to start, and so serves only runs that are finished."""

    def __init__(self, settings: FleetSettings, folder: str) -> None:
        super().__init__(folder)
        if settings.url:
            raise UsageError("only a server can say which weights it has")
        self.settings = settings_after_update(settings, folder)

    async def info(self) -> ModelInfo:
        raise UsageError("the checkpoint must be loaded")


def _out_folders(models: list[str], out: Path | None) -> list[Path | None]:
    """A folder in `out` for each model, named with as much of its path as tells it apart."""
    for parts in range(1, 1 + max(len(Path(model).parts) for model in models)):
        names = [slug("-".join(Path(model).parts[-parts:])) for model in models]
        if out is None or len(set(names)) == len(names):
            return [out and Path(out, name) for name in names]
    raise UsageError("the checkpoints' names are too alike for folders in --out: rename them")
