"""How much more of the host's memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the file of the limit, the file of what is used, and the
# entries of memory.stat for the page cache, which is given up when memory is needed.
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory() -> int:
    """The bytes that are free, within the limit of a container or a Slurm job too.

    psutil gives only the whole machine's.
    """
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _FILES:
            own = PurePath(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                    yield _room(_GROUPS / controller / group, *_FILES[controller])


def _room(group: Path, limit: str, used: str, cached: tuple[str, ...]) -> int:
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    free = int((group / limit).read_text()) - int((group / used).read_text())
    return free + sum(int(stat.get(name, 0)) for name in cached)
