"""Numba's decorators, with a cache on disk that follows every file of these kernels."""

from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numba

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = blake2b(_SOURCES, digest_size=4).hexdigest()


def function(source: Callable[..., Any], parallel: bool = False) -> Any:
    # Numba watches only a function's own file, though it caches its callees' code with it.
    source.__qualname__ += f"_{_DIGEST}"
    return numba.njit(source, parallel=parallel, nogil=True, cache=True, error_model="numpy")


def kernel(source: Callable[..., Any]) -> Any:
    return function(source, parallel=True)
