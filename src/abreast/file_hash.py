"""Hashes of values, and of a model's files, which are computed in parallel and cached on disk."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

_PIECE = 256 << 20
_BLOCK = 512 << 10  # it stays in a core's cache between the read and its use


class Span(NamedTuple):
    """Some of the bytes of a file."""

    path: Path
    offsets: range

    @classmethod
    def whole(cls, path: Path) -> "Span":
        return cls(path, range(path.stat().st_size))

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offsets.start)
            for at in self.offsets[::_BLOCK]:
                yield file.read(min(_BLOCK, self.offsets.stop - at))


def file_hash(path: Path) -> str:
    """A hash of the whole file, because a fine-tune may change only one tensor.

    The hash of a large file is cached under its path, size and times.
    """
    stat = path.stat()
    whole = [Span(path, range(stat.st_size))]
    if stat.st_size < _PIECE:
        return joined_hash(whole)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abreast", "hashes")
    key = [os.fsencode(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    known = cache / digest(key)
    with suppress(OSError):
        if found := known.read_text():
            return found
    found = joined_hash(whole)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        known.write_text(found)
    return found


def joined_hash(spans: list[Span]) -> str:
    """The hash of the file that these spans would make. Runs record it, so it must not change."""
    size = sum(len(span.offsets) for span in spans)
    if size < _PIECE:
        return _piece_hash(spans, 0)[:16]
    with ThreadPoolExecutor() as threads:
        return digest(list(threads.map(partial(_piece_hash, spans), range(0, size, _PIECE))))


def digest(value: object) -> str:
    """A short hash of a value that JSON can hold. The order of a dict's keys does not count."""
    return hashlib.sha256(sorted_json(value)).hexdigest()[:16]


def sorted_json(value: object) -> bytes:
    """JSON with each dict's keys in order. A key that is a number counts as its text."""
    try:
        return msgspec.json.encode(value, order="deterministic")
    except TypeError:  # the quick way takes only keys that are text
        return msgspec.json.encode(msgspec.to_builtins(value, order="deterministic", str_keys=True))


def _piece_hash(spans: list[Span], start: int) -> str:
    hashed = hashlib.sha256()
    for path, offsets in spans:
        if inside := offsets[max(0, start) : max(0, start + _PIECE)]:
            for block in Span(path, inside).blocks():
                hashed.update(block)
        start -= len(offsets)
    return hashed.hexdigest()
