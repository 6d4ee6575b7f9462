"""Rotary embeddings, applied as keys and values go into the cache."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.rows import rms_norm
from abreast.engine.kernels.cpu.simd import LANES, flat, function, kernel, load, store
from abreast.engine.kernels.records import LayerCache, Layout, Norm
from abreast.engine.pages import PAGE


def rotate_and_store(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Norm, Norm] | None,
    cache: LayerCache,
    layout: Layout,
) -> Tensor:
    """Norm and rotate [tokens, all heads, size] in place, cache keys and values, give queries."""
    heads, kv_heads, size = cache.rules.heads, cache.rules.kv_heads, cache.rules.key_size
    queries, keys = qkv[:, :heads], qkv[:, heads : heads + kv_heads]
    if norms:
        queries.copy_(rms_norm(queries, norms[0]))
        keys.copy_(rms_norm(keys, norms[1]))
    _rotate_and_store(
        flat(qkv),
        flat(cos.contiguous()),
        flat(sin.contiguous()),
        layout.cells.numpy(),
        (heads, kv_heads, size),
        flat(cache.keys.mT),
        flat(cache.values),
    )
    return queries


@function
def _rotate(head: Any, cos: Any, sin: Any, half: int) -> None:
    for at in range(0, half, LANES):
        left, far = half - at, half + at
        low, high = load(head, at, left), load(head, far, left)
        store(head, at, left, low * load(cos, at, left) - high * load(sin, at, left))
        store(head, far, left, high * load(cos, far, left) + low * load(sin, far, left))


@function
def _scatter(source: Any, target: Any, stride: int) -> None:
    for at in range(len(source)):
        target[np.uintp(at * stride)] = source[at]  # unsigned, to spare the test for a negative


@kernel
def _rotate_and_store(
    qkv: Any, cos: Any, sin: Any, cells: Any, shape: Any, keys: Any, values: Any
) -> None:
    heads, kv_heads, size = shape
    rotary = len(cos) // len(cells)
    for token in prange(len(cells)):
        row = qkv[token * (heads + 2 * kv_heads) * size :]
        for head in range(heads + kv_heads):
            _rotate(row[head * size :], cos[token * rotary :], sin[token * rotary :], rotary // 2)
        page, offset = cells[token] // PAGE, cells[token] % PAGE
        for head in range(kv_heads):
            block = (page * kv_heads + head) * PAGE * size
            key, value = row[(heads + head) * size :], row[(heads + kv_heads + head) * size :]
            _scatter(key[:size], keys[block + offset :], PAGE)
            _scatter(value[:size], values[block + offset * size :], 1)
