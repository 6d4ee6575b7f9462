"""Plans the copy of a checkpoint's files, in which large weight files become many small ones.

Linux adds pages to one file on little more than one thread at a time. With 16 cores, many small
files are written seven times as fast as one large one.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from abreast.checkpoint_files import Source

INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 128 << 20
_BLOCK_BYTES = 512 << 10  # it stays in a core's cache between the read and the write

_Entries = dict[str, dict[str, Any]]  # of a safetensors header, by the tensor's name


class Part(NamedTuple):
    """One file of the copy: `head`, and then a range of the bytes of `origin`."""

    name: Path  # relative to the copy's folder
    head: bytes
    origin: Path
    span: range

    @property
    def size(self) -> int:
        return len(self.head) + len(self.span)

    def write(self, folder: Path) -> None:
        """Fill the file, which must exist."""
        with self.origin.open("rb") as reading, (folder / self.name).open("r+b") as writing:
            writing.write(self.head)
            reading.seek(self.span.start)
            for at in self.span[::_BLOCK_BYTES]:
                writing.write(reading.read(min(_BLOCK_BYTES, self.span.stop - at)))
            if writing.tell() < self.size:
                raise OSError(f"{self.origin} was copied only in part")


def parts_of(source: Source) -> list[Part]:
    """The files of a copy, the largest first, so that the threads that write them end together."""
    weights = [file for file in source.weight_files() if not file.name.startswith("adapter_")]
    is_large = any(file.stat().st_size > 2 * _SHARD_BYTES for file in weights)
    split = weights if is_large and source.first_of("model.safetensors", INDEX) else []
    parts = [
        Part(file.relative_to(source.folder), b"", file, range(file.stat().st_size))
        for file in source.files()
        if file not in split
    ]
    return sorted([*parts, *_shards(split)], key=lambda part: -part.size)


def _shards(files: list[Path]) -> Iterator[Part]:
    """The files' tensors as shards, and their index."""
    found = [(file, *one) for file in files if file.name != INDEX for one in _runs_of_tensors(file)]
    weight_map: dict[str, str] = {}
    for number, (file, entries, span) in enumerate(found):
        weight_map |= dict.fromkeys(entries, name := f"model-{number:05}.safetensors")
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        yield Part(Path(name), len(header).to_bytes(8, "little") + header, file, span)
    if files:
        index = json.dumps({"metadata": {}, "weight_map": weight_map}).encode()
        yield Part(Path(INDEX), index, files[0], range(0))


def _runs_of_tensors(file: Path) -> Iterator[tuple[_Entries, range]]:
    """Neighbouring tensors, with offsets from the first of them, and their bytes in the file."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        data = opened.tell()
    header.pop("__metadata__", None)
    entries: _Entries = {}
    start = 0
    ordered = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    for count, (name, entry) in enumerate(ordered, 1):
        begin, end = entry["data_offsets"]
        entries[name] = entry | {"data_offsets": [begin - start, end - start]}
        if end - start >= _SHARD_BYTES or count == len(ordered):
            yield entries, range(data + start, data + end)
            entries, start = {}, end
