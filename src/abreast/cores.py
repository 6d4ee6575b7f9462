"""How many processor cores this process may use."""

import os


def usable_cores() -> int:
    """The logical cores that its affinity allows, or all of them where there is no affinity."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
