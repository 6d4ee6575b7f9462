"""The operations whose result for a row must not depend on the other rows of a batch.

`cpu` (Numba and oneDNN) and `cuda` (Triton) offer the same names.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch


@cache
def kernels_for(device: torch.device) -> Any:
    return import_module(f"{__name__}.{device.type}")
