"""Plans the copy of a checkpoint's files, in which large weight files become many small shards.

Threads that write to one file wait for each other. With 16 cores, many small files are written
several times as fast as one large one.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from abreast.checkpoint_files import Source
from abreast.file_hash import Span
from abreast.safetensors_format import INDEX, Entries, header_bytes, index_bytes

_SHARD_BYTES = 128 << 20


class Part(NamedTuple):
    """One file of the copy: a new header, and then a span of one of the source's files."""

    path: Path
    header: bytes
    origin: Span

    @property
    def size(self) -> int:
        return len(self.header) + len(self.origin.offsets)

    @property
    def copied(self) -> Span:
        """Where the origin's bytes are in the copy."""
        return Span(self.path, range(len(self.header), self.size))

    def write(self) -> None:
        """Fill the file, which must exist."""
        with self.path.open("r+b") as file:
            file.write(self.header)
            _append(file, self.origin)
            if file.tell() < self.size:
                raise OSError(f"{self.origin.path} was copied only in part")


def _append(file: BinaryIO, span: Span) -> None:
    """Write a span's bytes. Where the system can copy them itself, that is 1.5 times as fast."""
    file.flush()
    left = span.offsets
    with span.path.open("rb") as origin, suppress(OSError):
        while left and (sent := os.sendfile(file.fileno(), origin.fileno(), left.start, len(left))):
            left = left[sent:]
    file.writelines(Span(span.path, left).blocks())


def plan_copy(source: Source, folder: Path, may_split: bool) -> list[Part]:
    """The files of a copy in `folder`. They hold every byte of the source's files, in order."""
    to_split = _files_to_split(source) if may_split else []
    parts = [
        Part(folder / file.relative_to(source.folder), b"", Span.whole(file))
        for file in source.files()
        if file not in to_split
    ]
    return [*parts, *_shards(to_split, folder)] if to_split else parts


def _files_to_split(source: Source) -> list[Path]:
    """All of the model's weight files if one is large, unless a loader would miss their names."""
    files = [file for file in source.weight_files() if not file.name.startswith("adapter_")]
    is_large = any(file.stat().st_size > 2 * _SHARD_BYTES for file in files)
    is_usual = source.first_of("model.safetensors", INDEX)
    is_named = "transformers_weights" in source.read_json("config.json")
    return files if is_large and is_usual and not is_named else []


def _shards(files: list[Path], folder: Path) -> Iterator[Part]:
    """The files' tensors as shards, with a new index. The old headers are kept for hashing."""
    weight_map: dict[str, str] = {}
    for number, file in enumerate(files):
        runs = [] if file.name == INDEX else list(_runs_of_tensors(file))
        header_end = runs[0][1].start if runs else file.stat().st_size
        yield Part(folder / f"{file.name}.header", b"", Span(file, range(header_end)))
        for place, (entries, offsets) in enumerate(runs):
            weight_map |= dict.fromkeys(entries, name := f"model-{number}-{place:04}.safetensors")
            yield Part(folder / name, header_bytes(entries), Span(file, offsets))
    yield Part(folder / INDEX, index_bytes(weight_map), Span(files[0], range(0)))


def _runs_of_tensors(file: Path) -> Iterator[tuple[Entries, range]]:
    """Neighbouring tensors, with offsets from the first of them, and their bytes in the file."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        data = opened.tell()
    header.pop("__metadata__", None)
    entries: Entries = {}
    start = 0
    ordered = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    for count, (name, entry) in enumerate(ordered, 1):
        begin, end = entry["data_offsets"]
        entries[name] = entry | {"data_offsets": [begin - start, end - start]}
        if end - start >= _SHARD_BYTES or count == len(ordered):
            yield entries, range(data + start, data + end)
            entries, start = {}, end
