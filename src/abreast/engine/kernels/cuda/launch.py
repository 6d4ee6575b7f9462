"""What the kernels use of the card they run on."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def is_hopper() -> bool:
    """Hopper brings the tensor copy engine, overlapping launches and 227 KB of shared memory."""
    return torch.cuda.get_device_capability()[0] == 9


@cache
def processors() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def overlapped() -> dict[str, Any]:
    """Launch options for a kernel that begins with `take_turn`."""
    return {"OVERLAP": is_hopper(), "launch_pdl": is_hopper()}


@triton.jit
def take_turn(OVERLAP: tl.constexpr):
    """Wait for the previous kernel's results, and let the next kernel be set up meanwhile."""
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
