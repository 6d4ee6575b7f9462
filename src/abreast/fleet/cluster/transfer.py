"""Takes the files of an update to Ray's nodes, which need share no file system with the fleet.

Each node is sent them once. Its other actors make hard links to that copy.
"""

import asyncio
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray

from abreast.fleet.launch.copies import Copies, remove
from abreast.fleet.state.weights import Weights

_PIECE = 32 << 20
_PIECES_UNDER_WAY = 4  # to each node


class Receiver:
    """An actor's side. It keeps only its latest copy: a restart makes a new actor."""

    _copies: Copies | None = None

    async def new_copy(self, nearby: str | None, files: list[str]) -> tuple[str, bool]:
        """A new folder, and whether the files could be linked into it from the folder `nearby`."""
        self._copies = self._copies or Copies()
        await asyncio.to_thread(remove, self._copies.others(()))
        folder = self._copies.new_folder()
        try:
            for name in files if nearby else ():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(Path(str(nearby), name), folder / name)
        except OSError:  # its owner has ended, and the links made so far must not be written to
            return await self.new_copy(None, files)
        return str(folder), bool(nearby)

    async def write_piece(self, path: str, start: int, piece: bytes) -> None:
        await asyncio.to_thread(_write, Path(path), start, piece)

    def remove_copies(self) -> None:
        if self._copies:
            self._copies.close()
        self._copies = None


class NodeCopies:
    """The fleet's side. It remembers where each node has its latest copy."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Weights, str]] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def send(self, weights: Weights, actor: Any, node: str) -> str:
        """Give the actor a copy of its own, and return that copy's path."""
        async with self._turns[node]:
            held, nearby = self._latest.get(node, (None, None))
            if node == ray.get_runtime_context().get_node_id():
                held, nearby = weights, str(weights.folder)
            files = weights.files()
            folder, linked = await actor.new_copy.remote(nearby if held is weights else None, files)
            if not linked:
                await _send_files(actor, weights.folder, files, folder)
            self._latest[node] = weights, folder
            return str(folder)


async def _send_files(actor: Any, source: Path, files: list[str], folder: str) -> None:
    pieces = (
        (name, start)
        for name in files
        for start in range(0, max(1, (source / name).stat().st_size), _PIECE)
    )

    def submit(name: str, start: int) -> Any:
        with (source / name).open("rb") as file:
            file.seek(start)
            return actor.write_piece.remote(f"{folder}/{name}", start, file.read(_PIECE))

    async def send_pieces() -> None:
        for piece in pieces:
            await (await asyncio.to_thread(submit, *piece))

    await asyncio.gather(*(send_pieces() for _ in range(_PIECES_UNDER_WAY)))


def _write(path: Path, start: int, piece: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(start)
        file.write(piece)
