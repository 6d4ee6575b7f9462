"""Choosing a run's folder, and making sure that the replies in it belong to the same run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec

from abreast.errors import UsageError
from abreast.file_hash import digest
from abreast.runs.changes import RunSpec
from abreast.runs.folder import schema
from abreast.runs.folder.files import atomic_write, check_unused, write_image
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.rows import edited_images, to_stored_row
from abreast.runs.folder.run import Run
from abreast.runs.plan import Plan


def lock_folder(folder: Path | None, spec: RunSpec) -> tuple[Path, Journal]:
    """The run's folder and its locked journal. Without a `folder`, one is chosen under runs/.

    A folder that the user named must be new, or hold replies of the same run.
    """
    for candidate in _default_folders(spec) if folder is None else [folder]:
        journal, change = _lock(candidate, spec)
        if not change:
            return candidate, journal
        journal.close()
    raise UsageError(
        f"{folder} holds answers from a different run: {change}.\n"
        "Nothing was overwritten. Undo the change to resume, or name another folder with --out."
    )


def _default_folders(spec: RunSpec) -> Iterator[Path]:
    """The folders under runs/ that hold this run, and then an endless series of names to try.

    The first name hashes the settings and the first row, so that a second command for the same
    run meets the first one's lock. Folders are also found by what they hold, because another
    version of abreast may have hashed other settings.
    """
    stem = "-".join(slug(name) for name in (spec.model, spec.plan.task.name) if name)
    key = digest([spec.basis, spec.plan.keys[0]])
    same = []
    for run in map(Run, Path("runs").glob(f"{stem}-{'[0-9a-f]' * 8}")):
        with suppress(UsageError):  # it is no run, or a damaged one
            if not (spec.has_other_servers(run) or spec.changes(run)):
                same.append((-run.record.reply_rules, run.path.name[-8:] != key[:8], run.path))
    yield from (path for *_, path in sorted(same))
    while True:
        folder = Path("runs", f"{stem}-{key[:8]}")
        if not ((folder / schema.RECORD).exists() and spec.has_other_servers(Run(folder))):
            yield folder
        key = digest(key)


def slug(name: str) -> str:
    """A model's or task's name as part of a folder's name."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", Path(name).name).strip("-.")[:60] or "run"


def write_rows(run: Run, plan: Plan, keep_rest: bool) -> None:
    """Write rows.jsonl and the images. `keep_rest` keeps earlier rows that are past the limit."""
    with atomic_write(run.path / schema.ROWS) as file:
        if not plan.spool.copy_to(file):
            _write_from_data(run, plan, file)
        for line in islice(run.every_stored_row(), len(plan.keys), None) if keep_rest else ():
            file.write(msgspec.json.encode(line) + b"\n")


def _write_from_data(run: Run, plan: Plan, file: IO[bytes]) -> None:
    """Read the data a second time, and check that it is still what the plan read."""
    rows = iter(plan.rows)
    for key in plan.keys:
        if (row := next(rows, None)) is None or plan.row_key(line := to_stored_row(row)) != key:
            raise UsageError(f"{plan.task.source or 'the data'} changed while it was being read")
        images = (*row.request.images, *edited_images(row))
        for name, image in zip((*line.image_files, *line.edited_files), images, strict=False):
            if name and image is not None:
                write_image(run.path / schema.IMAGES / name, image)
        file.write(msgspec.json.encode(line) + b"\n")


def _lock(folder: Path, spec: RunSpec) -> tuple[Journal, str]:
    """The locked journal, and what has changed since its replies were generated."""
    if not (folder / schema.RECORD).exists():
        check_unused(folder)
    journal = Journal(folder)
    try:
        run = Run(folder)
        if not ((folder / schema.RECORD).exists() and run.record and journal.has_replies()):
            journal.clear()  # it holds at most failures, perhaps of another run
            return journal, ""
        return journal, spec.changes(run)
    except BaseException:
        journal.close()
        raise
