"""Loading the grader that a run.json names, without importing code that came with a run."""

import importlib
import logging
import shlex
import sys
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

from abreast.errors import UsageError
from abreast.graders import Grader, load_grader
from abreast.graders.grader import capabilities_of
from abreast.runs.folder.schema import JOURNAL, RECORD
from abreast.user_code import file_of

log = logging.getLogger(__name__)


def load_recorded_grader(name: str, folder: Path, out: Path | None) -> Grader:
    """The grader that the run in `folder` last used, unless it could run code from a run folder.

    `out` is only for the command that a refusal gives.
    """
    if ":" not in name:
        return load_grader(name)

    def refusal(problem: str) -> UsageError:
        command = ["abreast", "grade", folder, "--grader", name, *(["--out", out] if out else [])]
        return UsageError(
            f"{folder / RECORD} names the grader {name}, which {problem}. "
            f"If you trust it, name it yourself:\n  {shlex.join(map(str, command))}"
        )

    place = name.rpartition(":")[0]
    paths = [file] if (file := file_of(place)) else list(_module_paths(place))
    if any(_is_in_a_run(path, folder) for path in paths):
        raise refusal("is code inside a run folder")
    # A `__main__` module acts on abreast's own arguments. If it is a test runner, it would then
    # import code from the run folder that they name.
    if any(path.stem == "__main__" for path in paths) and place != "__main__":
        raise refusal("is a program")
    log.info("Importing the grader %s, which %s names.", name, folder / RECORD)
    grader = _imported(name, folder)
    if not capabilities_of(grader).reads_sample:
        raise refusal("takes nothing of a sample, and so may be a program")
    return grader


def _imported(name: str, folder: Path) -> Grader:
    place, _, attribute = name.rpartition(":")
    if file_of(place) or not _is_in_a_run(Path(), folder):
        return load_grader(name)
    try:  # load_grader would add the working folder to the path of every later import
        return load_grader(getattr(importlib.import_module(place), attribute))
    except Exception as error:  # the module's own code may raise anything
        raise UsageError(f"cannot load the grader {name}: {error}") from None


def _module_paths(module: str) -> Iterator[Path]:
    """Each file and folder that importing a module or its packages might read."""
    for entry in [*sys.path, "."]:
        path = Path(entry)
        for part in module.split("."):
            yield from filter(Path.exists, (path / (part + end) for end in ["", *all_suffixes()]))
            path /= part


def _is_in_a_run(path: Path, folder: Path) -> bool:
    """Whether a path leads into `folder`, or into another run's folder."""
    around = [path.resolve(), *path.resolve().parents]
    return folder.resolve() in around or any(
        (parent / RECORD).exists() and (parent / JOURNAL).exists() for parent in around
    )
