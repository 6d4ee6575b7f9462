"""Reading a run's files, and writing them so that a crash never leaves half of one."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from abreast.errors import AbreastError, UsageError
from abreast.runs.folder import schema


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Open a run's file. If it cannot be read or decoded, the UsageError names it."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device might never end
            raise UsageError(f"{path} is not a file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a message that says how to go on."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from None


def write_error(path: Path, error: OSError) -> AbreastError:
    return AbreastError(
        f"cannot write {path}: {error.strerror}. Finished samples are kept: "
        "mend this, then run the same command again"
    )


def create(path: Path) -> IO[bytes]:
    """Open a new, empty file. A link in its place is removed, and never written through."""
    path.unlink(missing_ok=True)
    return open(path, "xb")


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a run's file for writing. A crash or an error leaves the old one whole."""
    with writing(path), _replacing(path) as file:
        yield file


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file, which replaces `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with create(partial) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def output_file(path: Path, runs: Iterable[Path]) -> Iterator[IO[bytes]]:
    """Open a file that the user named for what is made from `runs`. It is written atomically."""
    target = path.parent.resolve() / path.name
    if any(target == run.resolve() / name for run in runs for name in schema.FILES):
        raise UsageError(f"{path} is part of a run that is being read; name another file")
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_image(path: Path, image: bytes) -> None:
    """Write a file of the images folder, unless it is there. One that a crash cut is replaced."""
    with writing(path):
        if path.is_file() and not path.is_symlink() and path.stat().st_size == len(image):
            return
        refuse_link(path.parent)
        path.parent.mkdir(exist_ok=True)
        with create(path) as file:
            file.write(image)


def check_unused(folder: Path) -> None:
    """A new run may begin in a folder only if it would overwrite none of the user's files."""
    for name in schema.FILES:
        if (folder / name).exists() and (folder / name).stat().st_size:
            raise UsageError(f"{folder} has {name} but is not a run; choose another --out")


def refuse_link(path: Path) -> None:
    """Call this before writing to, or into, a part of a run folder that may be someone else's."""
    if path.is_symlink():
        raise UsageError(
            f"{path} is a link, and abreast does not write through links in a run. Replace it "
            "with a copy, or grade into another folder with `abreast grade RUN --out DIR`"
        )


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
