"""Mamba-2 and the gated delta rule, a page of tokens at a time, on tensor cores.

Within a page, with S the state before it and one row for each token:

    U = solve @ (V - recall * (K @ S))    what each token writes; in Mamba-2, just V
    O = mix @ U + read * (Q @ S)          the outputs
    S = fade * S + K.T @ (write * U)      the state after it

The coefficients do not depend on S, so a first kernel computes them for all pages at once. A second
goes through each sequence's pages in order. `solve` and `mix` are lower triangular, so a token's
output has the same bits whether or not the later tokens of its page are there yet.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.engine.kernels.cuda.attention import PRECISION
from abreast.engine.kernels.cuda.convolution import PAGE, convolve, page_of, part_of
from abreast.engine.kernels.cuda.launch import pdl_options, pdl_wait
from abreast.engine.kernels.state_records import (
    L2_EPSILON,
    Convolution,
    LayerState,
    Parts,
    Recurrence,
)

EPSILON = tl.constexpr(L2_EPSILON)
# The matrices and the vectors that a page has for each head.
MIX, SOLVE, MATRICES = map(tl.constexpr, range(3))
READ, WRITE, FADE, RECALL, VECTORS = map(tl.constexpr, range(5))


class ScanTile(NamedTuple):
    values: int  # of a head's value_size, in one program
    warps: int
    stages: int


def choose_tile(recurrence: Recurrence, dtype: torch.dtype) -> ScanTile:
    """It may depend on the layer, but never on the batch."""
    return ScanTile(32, 4, 1) if dtype == torch.float32 else ScanTile(64, 4, 3)


def recur(
    x: Tensor,
    convolution: Convolution,
    recurrence: Recurrence,
    state: LayerState,
    parts: Parts,
    tile: ScanTile | None = None,
) -> Tensor:
    """Convolve `x` [tokens, channels], and run the recurrence to [tokens, heads * value_size]."""
    rows = convolve(x, convolution, state, parts, by_page=True)
    heads, key_heads, key_size, value_size, starts, delta, limits, *weights = recurrence
    pages, tile = len(parts.owners), tile or choose_tile(recurrence, x.dtype)
    matrices = x.new_empty(pages, heads, MATRICES.value, PAGE.value, PAGE.value)
    vectors = x.new_empty(pages, heads, VECTORS.value, PAGE.value, dtype=torch.float32)
    out = x.new_empty(len(x), heads * value_size)
    where = parts.first_pages, parts.first_tokens, parts.sizes, parts.slots, parts.positions
    sizes = rows.shape[1], heads, key_heads, key_size, *starts, delta
    options = {"enable_fp_fusion": False, **pdl_options()}
    _coefficients[(heads, pages)](
        rows, matrices, vectors, parts.owners, *where, *weights, *limits, *sizes,
        num_warps=1, **options,
    )  # fmt: skip
    _scan[(-(-value_size // tile.values), heads, len(parts.sizes))](
        rows, matrices, vectors, state.matrices, out, *where, value_size, tile.values,
        parts.one_page, *sizes, num_warps=tile.warps, num_stages=tile.stages, **options,
    )  # fmt: skip
    return out


@triton.jit
def _product(a, b):
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    # log(1 + small), by its series where the sum would lose the digits of `small`.
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _inverse_length(x):
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + EPSILON)


@triton.jit
def _unit_lower_inverse(lower, EXACT: tl.constexpr):
    """The inverse of I + `lower`, from those of its diagonal blocks of 2, then 4, then 8."""
    row, column = tl.arange(0, PAGE)[:, None], tl.arange(0, PAGE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((row ^ column) >> level == 1, lower, 0.0)
        if EXACT:
            inverse -= _product(_product(inverse, corner), inverse)
        else:  # the result is rounded to 16 bits, so one pass of the tensor cores is enough
            inverse -= tl.dot(tl.dot(inverse, corner), inverse)
    return inverse


@triton.jit
def _coefficients(
    rows, matrices, vectors, owners, first_pages, first_tokens, sizes, slots, positions,
    rates, step_biases, skips, shortest, longest,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, STEPS: tl.constexpr,
    DELTA: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, page = tl.program_id(0), tl.program_id(1)
    _, _, _, end, base = page_of(page, owners, first_pages, first_tokens, sizes, slots, positions)
    pdl_wait(PDL)
    if base >= end:
        return
    at = tl.arange(0, PAGE)
    live, rows = base + at < end, rows + (page.to(tl.int64) * PAGE + at) * WIDTH
    key_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + tl.arange(0, KEY_SIZE)[None, :]
    q = tl.load(rows[:, None] + QUERIES + key_at, live[:, None], 0.0)
    k = tl.load(rows[:, None] + KEYS + key_at, live[:, None], 0.0)
    steps = tl.load(rows + STEPS + head, live, 0.0).to(tl.float32) + tl.load(step_biases + head)
    steps = tl.clamp(_softplus(steps), shortest, longest)
    decay = tl.cumsum(steps * tl.load(rates + head), 0)  # its logarithm, since the page's start
    whole = tl.sum(tl.where(at == PAGE - 1, decay, 0.0))
    between = tl.where(at[:, None] >= at[None, :], tl.exp(decay[:, None] - decay[None, :]), 0.0)

    cell = page.to(tl.int64) * HEADS + head
    matrices += (cell * MATRICES * PAGE + at[:, None]) * PAGE + at[None, :]
    vectors += cell * VECTORS * PAGE + at
    if DELTA:
        query_scale, key_scale = _inverse_length(q) * KEY_SIZE**-0.5, _inverse_length(k)
        gate = tl.sigmoid(tl.load(rows + STEPS + HEADS + head, live, 0.0).to(tl.float32))
        overlap = _product(k, tl.trans(k)) * between * key_scale[None, :]
        lower = tl.where(at[:, None] > at[None, :], overlap * (gate * key_scale)[:, None], 0.0)
        solve = _unit_lower_inverse(lower, k.dtype == tl.float32) * gate[None, :]
        tl.store(matrices + SOLVE * PAGE * PAGE, solve)
        tl.store(vectors + RECALL * PAGE, tl.exp(decay) * key_scale)
    else:
        query_scale, key_scale = tl.full((PAGE,), 1.0, tl.float32), steps
    mix = _product(q, tl.trans(k)) * between * key_scale[None, :] * query_scale[:, None]
    if not DELTA:
        mix += tl.where(at[:, None] == at[None, :], tl.load(skips + head), 0.0)
    tl.store(matrices + MIX * PAGE * PAGE, mix)
    tl.store(vectors + READ * PAGE, tl.exp(decay) * query_scale)
    tl.store(vectors + WRITE * PAGE, tl.exp(whole - decay) * key_scale)
    tl.store(vectors + FADE * PAGE, tl.exp(whole) + tl.zeros((PAGE,), tl.float32))


@triton.jit
def _page_outputs(
    state, rows, matrices, vectors, out, low, high, columns, value_at,
    WIDTH, HEADS, VALUE_SIZE, DELTA,
):  # fmt: skip
    """Store the outputs of a page's tokens from `low` to `high`, and return its K and U.

    The state, U and O are transposed here, so that the state stays in registers.
    """
    at, exists = tl.arange(0, PAGE), value_at < VALUE_SIZE
    key_at, square = tl.arange(0, state.shape[1])[None, :], at[:, None] * PAGE + at[None, :]
    live, new = at < high, (at >= low) & (at < high)
    rows += at[:, None] * WIDTH
    q = tl.load(rows + columns[0] + key_at, new[:, None], 0.0)
    k = tl.load(rows + columns[1] + key_at, live[:, None], 0.0)
    u = tl.trans(
        tl.load(rows + columns[2] + value_at[None, :], live[:, None] & exists[None, :], 0.0)
    )
    rounded = state.to(k.dtype)
    if DELTA:
        recalled = _product(rounded, tl.trans(k)) * tl.load(vectors + RECALL * PAGE + at)[None, :]
        solve = tl.load(matrices + SOLVE * PAGE * PAGE + square)
        u = _product((u - recalled).to(k.dtype), tl.trans(solve))
    o = _product(rounded, tl.trans(q)) * tl.load(vectors + READ * PAGE + at)[None, :]
    mix = tl.load(matrices + MIX * PAGE * PAGE + square)
    o = tl.dot(u.to(k.dtype), tl.trans(mix), o, input_precision=PRECISION)
    cells = at[None, :] * (HEADS * VALUE_SIZE) + value_at[:, None]
    tl.store(out + cells, o, new[None, :] & exists[:, None])
    return k, u


@triton.jit
def _after_page(state, k, u, vectors, full):
    """The state after a page. One that is not full leaves it as it is."""
    write = tl.where(full, tl.load(vectors + WRITE * PAGE + tl.arange(0, PAGE)), 0.0)
    fade = tl.where(full, tl.load(vectors + FADE * PAGE), 1.0)
    return tl.dot((u * write[None, :]).to(k.dtype), k, state * fade, input_precision=PRECISION)


@triton.jit
def _scan(
    rows, matrices, vectors, states, out, first_pages, first_tokens, sizes, slots, positions,
    VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr, ONE_PAGE: tl.constexpr,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, STEPS: tl.constexpr,
    DELTA: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, part = tl.program_id(1), tl.program_id(2)
    first, slot, start, end = part_of(part, first_tokens, sizes, slots, positions)
    page = tl.load(first_pages + part).to(tl.int64)
    pdl_wait(PDL)
    if start == end:
        return
    value_at, key_at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, KEY_SIZE)
    states += (slot * HEADS + head) * VALUE_SIZE * KEY_SIZE
    cells, exists = value_at[:, None] * KEY_SIZE + key_at[None, :], value_at[:, None] < VALUE_SIZE
    state = tl.load(states + cells, exists & (start >= PAGE), 0.0)
    rows += page * PAGE * WIDTH
    matrices += (page * HEADS + head) * MATRICES * PAGE * PAGE
    vectors += (page * HEADS + head) * VECTORS * PAGE
    skipped = start % PAGE  # tokens of the first page that earlier steps computed
    count = end - start + skipped
    out += ((first - skipped).to(tl.int64) * HEADS + head) * VALUE_SIZE
    key_head = head // (HEADS // KEY_HEADS) * KEY_SIZE
    columns = QUERIES + key_head, KEYS + key_head, VALUES + head * VALUE_SIZE
    if ONE_PAGE:  # the state is read again if it changes, which leaves registers for more programs
        k, u = _page_outputs(
            state, rows, matrices, vectors, out, skipped, count, columns, value_at,
            WIDTH, HEADS, VALUE_SIZE, DELTA,
        )  # fmt: skip
        if count == PAGE:
            state = tl.load(states + cells, exists & (start >= PAGE), 0.0, cache_modifier=".cg")
            tl.store(states + cells, _after_page(state, k, u, vectors, count == PAGE), exists)
    else:
        for done in range(0, count, PAGE):
            k, u = _page_outputs(
                state, rows, matrices, vectors, out, skipped - done, count - done, columns,
                value_at, WIDTH, HEADS, VALUE_SIZE, DELTA,
            )  # fmt: skip
            state = _after_page(state, k, u, vectors, count - done >= PAGE)
            rows += PAGE * WIDTH
            matrices += HEADS * MATRICES * PAGE * PAGE
            vectors += HEADS * VECTORS * PAGE
            out += PAGE * HEADS * VALUE_SIZE
        if count >= PAGE:
            tl.store(states + cells, state, exists)
