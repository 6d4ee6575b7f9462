"""Paged attention, one query at a time. A page has as many tokens as a vector has lanes."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.rows import rms_norm
from abreast.engine.kernels.cpu.simd import (
    LANES,
    exp,
    flat,
    fma,
    function,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from abreast.engine.kernels.records import Attention, LayerCache, Layout, Norm
from abreast.engine.pages import PAGE

assert PAGE == LANES


def tile_tokens(group: int) -> int:
    return 1


def new_cache(rules: Attention, pages: int, like: Tensor) -> LayerCache:
    # Keys lie transposed, so that one vector holds one dimension of all a page's tokens.
    keys = like.new_empty(pages, rules.kv_heads, rules.key_size, PAGE).mT
    return LayerCache(rules, keys, like.new_empty(pages, rules.kv_heads, PAGE, rules.value_size))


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


def attend(queries: Tensor, cache: LayerCache, layout: Layout) -> Tensor:
    """[tokens, heads, key_size] to [tokens, heads, value_size]."""
    rules = cache.rules
    out = queries.new_empty(len(queries), rules.heads, rules.value_size)
    _attend(
        flat(queries.float().contiguous()) * rules.scale,
        flat(cache.keys.mT),
        flat(cache.values),
        layout.positions.numpy(),
        layout.reach.numpy(),
        layout.table_starts.numpy(),
        layout.table.numpy(),
        (rules.heads, rules.kv_heads, rules.key_size, rules.value_size, rules.window),
        rules.softcap,
        np.full(rules.heads, -np.inf, np.float32)
        if rules.sinks is None
        else flat(rules.sinks.float()),
        flat(out),
    )
    return out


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


@function
def _score(query: Any, keys: Any, pages: Any, stride: int, scores: Any) -> None:
    size = len(query)
    for index in range(len(pages)):
        block = pages[index] * stride
        a = b = c = d = splat(0)  # four sums hide the latency of a multiply-add
        for at in range(0, size - 3, 4):
            a = fma(splat(query[at]), load(keys, block + at * PAGE, LANES), a)
            b = fma(splat(query[at + 1]), load(keys, block + (at + 1) * PAGE, LANES), b)
            c = fma(splat(query[at + 2]), load(keys, block + (at + 2) * PAGE, LANES), c)
            d = fma(splat(query[at + 3]), load(keys, block + (at + 3) * PAGE, LANES), d)
        for at in range(size - size % 4, size):
            a = fma(splat(query[at]), load(keys, block + at * PAGE, LANES), a)
        store(scores, index * PAGE, LANES, (a + b) + (c + d))


@function
def _exponentiate(scores: Any, first: int, last: int, softcap: float, sink: float) -> Any:
    """Turn the visible scores into softmax weights, and give their sum."""
    if softcap:
        for at in range(first, last + 1):
            scores[at] = softcap * np.tanh(scores[at] / softcap)
    scores[:first] = -np.inf
    scores[last + 1 :] = -np.inf
    peaks = splat(sink)
    for at in range(0, len(scores), LANES):
        peaks = maximum(peaks, load(scores, at, LANES))
    peak, sums = lane_max(peaks), splat(0)
    for at in range(0, len(scores), LANES):
        weights = exp(load(scores, at, LANES) - splat(peak))
        store(scores, at, LANES, weights)
        sums = sums + weights
    return lane_sum(sums) + np.exp(sink - peak)


@function
def _mix(
    weights: Any, total: float, values: Any, pages: Any, stride: int, seen: Any, out: Any
) -> None:
    size = len(out)
    for at in range(0, size, 4 * LANES):
        left = size - at
        a = b = c = d = splat(0)
        for key in range(np.uint32(seen[0]), np.uint32(seen[1] + 1)):
            weight = splat(weights[key])
            row = pages[key // PAGE] * stride + key % PAGE * size + at
            a = fma(weight, load(values, row, left), a)
            b = fma(weight, load(values, row + LANES, left - LANES), b)
            c = fma(weight, load(values, row + 2 * LANES, left - 2 * LANES), c)
            d = fma(weight, load(values, row + 3 * LANES, left - 3 * LANES), d)
        for part, sums in enumerate((a, b, c, d)):
            store(out, at + part * LANES, left - part * LANES, sums / splat(total))


@kernel
def _attend(
    queries: Any,
    keys: Any,
    values: Any,
    positions: Any,
    reach: Any,
    table_starts: Any,
    table: Any,
    shape: Any,
    softcap: float,
    sinks: Any,
    out: Any,
) -> None:
    heads, kv_heads, key_size, value_size, window = shape
    tokens, group = len(positions), heads // kv_heads
    key_block, value_block = PAGE * key_size, PAGE * value_size
    # Heads come first, so that every thread gets both short and long rows.
    for item in prange(kv_heads * tokens):
        kv_head, token = np.intp(item) // tokens, np.intp(item) % tokens
        first = max(0, positions[token] - window + 1) if window else 0
        skipped = first // PAGE
        pages = table[table_starts[token] :][skipped : reach[token] // PAGE + 1]
        seen = first - skipped * PAGE, reach[token] - skipped * PAGE
        scores = np.empty(len(pages) * PAGE, np.float32)
        head_keys, head_values = keys[kv_head * key_block :], values[kv_head * value_block :]
        for head in range(kv_head * group, (kv_head + 1) * group):
            row = token * heads + head
            query = queries[row * key_size : (row + 1) * key_size]
            _score(query, head_keys, pages, kv_heads * key_block, scores)
            total = _exponentiate(scores, seen[0], seen[1], softcap, sinks[head])
            mixed = out[row * value_size : (row + 1) * value_size]
            _mix(scores, total, head_values, pages, kv_heads * value_block, seen, mixed)
