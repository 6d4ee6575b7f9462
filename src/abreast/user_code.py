"""Importing a file or module that the user named: a grader, tools or an environment."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from abreast.errors import UsageError


def file_of(place: str) -> Path | None:
    """The file that `place` names, or None if it names a module."""
    return Path(os.path.expanduser(place)) if place.endswith(".py") else None


def import_module_of(place: str, purpose: str) -> ModuleType:
    """The module `path/to/file.py` or `package.module`.

    Any failure raises UsageError, with `purpose` in its message, such as "the grader a.py:f".
    """
    path = file_of(place)
    folder = str(path.resolve().parent) if path else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:  # the module's own code may raise anything
        raise UsageError(f"cannot load {purpose}: {type(error).__name__}: {error}") from None


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_abreast_{path.stem}", path)
    assert spec and spec.origin
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not `exec_module`, whose cached bytecode misses an edit of equal length in the same second.
    exec(compile(path.read_bytes(), spec.origin, "exec", dont_inherit=True), vars(module))
    return module
