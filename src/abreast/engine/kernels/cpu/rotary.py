"""Rotary embeddings, applied as keys and values go into the cache."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.attention import FlatCache, flat_cache
from abreast.engine.kernels.cpu.rows import FlatNorm, flat_norm, norm_row
from abreast.engine.kernels.cpu.simd import LANES, Array, flat, function, kernel, load, store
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
    flat_norms = [flat_norm(norm) for norm in norms or ()]
    rotate_rows(flat(qkv), cos, sin, flat_norms, flat_cache(cache), layout)
    return qkv[:, : cache.rules.heads]


def rotate_rows(
    qkv: Array, cos: Tensor, sin: Tensor, norms: list[FlatNorm], cache: FlatCache, layout: Layout
) -> None:
    """`norms` has that of the queries and that of the keys, or none."""
    query_norm, key_norm = norms or [(qkv[:0], 0.0, 0.0)] * 2
    _rotate_and_store(
        qkv,
        flat(cos.contiguous()),
        flat(sin.contiguous()),
        *query_norm,
        key_norm[0],
        layout.cells.numpy(),
        (cache.rules.heads, cache.rules.kv_heads, cache.rules.key_size),
        cache.keys,
        cache.values,
    )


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
    qkv: Any,
    cos: Any,
    sin: Any,
    query_gain: Any,
    eps: float,
    offset: float,
    key_gain: Any,
    cells: Any,
    shape: Any,
    keys: Any,
    values: Any,
) -> None:
    heads, kv_heads, size = shape
    rotary = len(cos) // len(cells)
    for token in prange(len(cells)):
        row = qkv[token * (heads + 2 * kv_heads) * size :]
        for head in range(heads + kv_heads):
            numbers = row[head * size :]
            if len(query_gain):
                norm_row(numbers, query_gain if head < heads else key_gain, eps, offset, numbers)
            _rotate(numbers, cos[token * rotary :], sin[token * rotary :], rotary // 2)
        page, place = cells[token] // PAGE, cells[token] % PAGE
        for head in range(kv_heads):
            block = (page * kv_heads + head) * PAGE * size
            key, value = row[(heads + head) * size :], row[(heads + kv_heads + head) * size :]
            _scatter(key[:size], keys[block + place :], PAGE)
            _scatter(value[:size], values[block + place * size :], 1)
