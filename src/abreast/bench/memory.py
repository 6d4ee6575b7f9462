"""Refuses a benchmark that would not fit in memory.

Every request is built before the clock starts and every timing is kept, so memory grows with the
number of requests.
"""

import resource

import psutil

from abreast.errors import UsageError
from abreast.memory import available_memory

_REQUEST_BYTES = 8000  # a request's objects, its task and its reply, apart from their contents
_TOKEN_BYTES = 80  # an output token's id, text and arrival time


def check_memory(requests: int, prompt_bytes: float, output_tokens: float = 0) -> None:
    """Raise unless this many requests of this mean size take under half of the free memory."""
    # A prompt is held twice: as a Request, and encoded, with its images in base64.
    needed = requests * int(_REQUEST_BYTES + 2.5 * prompt_bytes + _TOKEN_BYTES * output_tokens)
    if needed > (limit := _free_bytes() // 2):
        raise UsageError(
            f"{requests:,} requests of this size need about {needed >> 20:,} MB, and the limit is "
            f"half of the free memory, {limit >> 20:,} MB: lower --num-prompts, --n or the lengths"
        )


def _free_bytes() -> int:
    free = available_memory()
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    if cap == resource.RLIM_INFINITY:
        return free
    return min(free, cap - psutil.Process().memory_info().vms)
