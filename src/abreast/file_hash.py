"""Hashes of values, and of a model's files, which are computed in parallel and cached on disk."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

_PIECE = 256 << 20


def file_hash(path: Path, remember: bool = True) -> str:
    """A hash of the whole file, because a fine-tune may change only one tensor.

    With `remember`, the hash of a large file is cached under its path, size and times. Run folders
    record these hashes, so the method must not change.
    """
    stat = path.stat()
    if stat.st_size < _PIECE:
        return _piece_hash(path, 0)[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abreast", "hashes")
    key = [os.fsencode(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    known = cache / digest(key)
    with suppress(OSError):
        if found := known.read_text():
            return found
    with ThreadPoolExecutor() as threads:
        pieces = threads.map(lambda at: _piece_hash(path, at), range(0, stat.st_size, _PIECE))
        found = digest(list(pieces))
    if remember:
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            known.write_text(found)
    return found


def digest(value: object) -> str:
    """A short hash of a value that JSON can hold. The order of a dict's keys does not count."""
    return hashlib.sha256(sorted_json(value)).hexdigest()[:16]


def sorted_json(value: object) -> bytes:
    """JSON with each dict's keys in order. A key that is a number counts as its text."""
    try:
        return msgspec.json.encode(value, order="deterministic")
    except TypeError:  # the quick way takes only keys that are text
        return msgspec.json.encode(msgspec.to_builtins(value, order="deterministic", str_keys=True))


def _piece_hash(path: Path, start: int) -> str:
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        file.seek(start)
        while file.tell() < start + _PIECE and (block := file.read(1 << 20)):
            hashed.update(block)
    return hashed.hexdigest()
