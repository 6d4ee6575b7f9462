"""The temporary folders in which a process keeps its copies of weights."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from abreast.fleet.launch import remover
from abreast.memory import available_memory

_PREFIX = "abreast-weights-"
_IN_MEMORY = Path("/dev/shm")
_ROOM_IN_COPIES = 4  # two copies may take half of the room


class Copies:
    """Holds a folder for each copy, in memory or under TMPDIR.

    Memory is faster for a large model: Linux makes a writer wait for the disk once a fifth of the
    memory is waiting to be written. A lock on each root tells other processes that its owner is
    alive.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        self._roots: dict[Path, Path] = {}  # by the folder that each is in
        self._held = contextlib.ExitStack()

    def new_folder(self, size: int | None = None) -> Path:
        """A folder for a copy. It is in memory only if `size` is given and TMPDIR is not set."""
        in_memory = size and not os.environ.get("TMPDIR") and self._fits_in_memory(size)
        place = _IN_MEMORY if in_memory else Path(tempfile.gettempdir())
        if not (place in self._roots and self._roots[place].exists()):  # a cleaner may remove it
            self._roots[place] = self._new_root(place)
        return Path(tempfile.mkdtemp(prefix="", dir=self._roots[place]))

    def others(self, needed: Collection[Path]) -> list[Path]:
        return [one for root in self._roots.values() for one in root.glob("*") if one not in needed]

    def close(self) -> None:
        remove(self._roots.values())
        self._held.close()

    def _new_root(self, place: Path) -> Path:
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
        fcntl.flock(_opened(root, self._held), fcntl.LOCK_SH)
        if place == _IN_MEMORY:  # or a killed process's copies would keep their memory
            self._held.callback(self._held.enter_context(remover.start(root)).kill)
        return root

    def _fits_in_memory(self, size: int) -> bool:
        """The copies that are there count as room, so that later updates choose as the first."""
        if not os.access(_IN_MEMORY, os.W_OK):
            return False
        root = self._roots.get(_IN_MEMORY)
        held = sum(file.stat().st_size for file in root.glob("*/*")) if root else 0
        free = min(shutil.disk_usage(_IN_MEMORY).free, available_memory())
        return _ROOM_IN_COPIES * size <= free + held


def remove(folders: Collection[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _opened(folder: Path, stack: contextlib.ExitStack) -> int:
    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return descriptor


def _remove_abandoned() -> None:
    """Remove the copies of processes that were killed. They are large."""
    for place in (Path(tempfile.gettempdir()), _IN_MEMORY):
        for root in place.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                lock = _opened(root, stack)
                if os.listdir(lock):  # an empty one may be new, and not locked yet
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove([root])
