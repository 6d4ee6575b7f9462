"""Paged attention: one kernel for prefill and decode alike.

The context is cut into segments at fixed positions. Each segment gets its own online softmax, and
the segments are merged in order. Usually one program does all of that. For a few long sequences,
many programs compute the segments and a second kernel merges them (split-KV). Both ways do the
same arithmetic, so they give the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.engine.kernels.cuda.launch import card, is_hopper, pdl_options, pdl_wait
from abreast.engine.kernels.cuda.rowwise import padded
from abreast.engine.kernels.records import AttentionSpec, LayerCache, Layout
from abreast.engine.scheduling.page_allocator import PAGE

SEGMENT = 1024
_SPLITS = 16  # programs that share a long row. Those without a segment cost almost nothing.
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # the maximum of no scores; with -inf, differences are NaN
UNITS = tl.constexpr(2.0**40)  # in a weight of 1
# float32 uses three TF32 products on tensor cores. "ieee" would take 20 seconds to compile.
PRECISION = tl.constexpr("tf32x3")


class AttentionTile(NamedTuple):
    rows: int  # queries in a tile: a few tokens, times the heads that share their keys
    keys: int
    warps: int
    stages: int


_ROWS = 64
# For a large step of single tokens. It is small enough for all of them to run in one wave.
_DECODING = AttentionTile(16, 64, 4, 2)
# For large heads, float32 and small cards. With fewer rows, several programs share the tokens.
_SMALLER_TILES: tuple[AttentionTile, ...] = (
    AttentionTile(_ROWS, 32, 4, 2),
    AttentionTile(_ROWS, 16, 4, 1),
    AttentionTile(32, 32, 8, 2),
    AttentionTile(32, 16, 8, 1),
    AttentionTile(16, 16, 4, 1),
)
_MOST_SUMS = 64 * 256  # in a tile's output
_MANY_KV_HEADS = 4  # from which a deeper pipeline is faster on an H100


def choose_tile(cache: LayerCache, decoding: bool) -> AttentionTile:
    """Its keys may depend on the layer and the GPU, but never on the batch. Its rows may."""
    key_bytes = cache.spec.key_size * cache.keys.element_size()
    if decoding and _is_tuned(cache) and cache.spec.heads <= _DECODING.rows * cache.spec.kv_heads:
        return _DECODING
    tiles = _SMALLER_TILES if key_bytes <= 512 else _SMALLER_TILES[1:]
    if key_bytes <= 256:
        stages = 5 if cache.spec.kv_heads >= _MANY_KV_HEADS else 3
        tiles = AttentionTile(_ROWS, 64, 4, stages if is_hopper() else 2), *tiles
    return next((tile for tile in tiles if _fits(tile, cache)), tiles[-1])


def _is_tuned(cache: LayerCache) -> bool:
    """Whether it is what the tiles were measured on: a Hopper card, and small heads in 16 bits."""
    return is_hopper() and cache.keys.element_size() == 2 and cache.spec.key_size <= 128


def _fits(tile: AttentionTile, cache: LayerCache) -> bool:
    """Whether the card has the registers and the shared memory for a tile."""
    size: int = triton.next_power_of_2(max(cache.spec.key_size, cache.spec.value_size))
    # Triton holds float32 queries as two TF32 parts. Before Ampere it widens every input.
    width = cache.keys.element_size() if card().generation >= 8 else 4
    rows = tile.rows * width // 2 + 2 * tile.keys * tile.stages
    return tile.rows * size <= _MOST_SUMS and rows * size * width <= card().shared_bytes


def tile_tokens(group: int) -> int:
    """How many query tokens one tile holds, when `group` heads share a KV head."""
    return _ROWS // group


def new_cache(spec: AttentionSpec, pages: int, like: Tensor) -> LayerCache:
    keys = like.new_empty(pages, spec.kv_heads, PAGE, spec.key_size)
    return LayerCache(spec, keys, like.new_empty(pages, spec.kv_heads, PAGE, spec.value_size))


def attend(
    queries: Tensor, cache: LayerCache, layout: Layout, tile: AttentionTile | None = None
) -> Tensor:
    """[tokens, heads, key_size] to [tokens, heads, value_size]."""
    spec, tokens = cache.spec, len(queries)
    tile = tile or choose_tile(cache, layout.decoding)
    out = queries.new_empty(tokens, spec.heads, spec.value_size)
    segments = -(-layout.split_context // SEGMENT)
    sums = stats = None
    if segments:
        sums = out.new_empty(tokens * spec.heads, segments, spec.value_size, dtype=torch.float32)
        stats = sums.new_empty(tokens * spec.heads, segments, 2)
    shared = (layout.positions, layout.reach, spec.sinks, sums, stats, out, segments)
    sizes = (spec.heads, spec.value_size, spec.window, SEGMENT)
    options = {"enable_fp_fusion": False, **pdl_options()}
    splits = min(segments, _SPLITS) or 1
    parts = -(-(spec.heads // spec.kv_heads if layout.decoding else _ROWS) // tile.rows)
    _attend[(len(layout.tile_sizes) * parts, spec.kv_heads, splits)](
        queries.contiguous(),
        cache.keys,
        cache.values,
        layout.tile_starts,
        layout.tile_sizes,
        layout.table_starts,
        layout.table,
        *shared,
        *sizes,
        spec.kv_heads,
        spec.key_size,
        spec.scale,
        spec.softcap,
        PAGE,
        parts,
        tile.rows,
        tile.keys,
        _is_tuned(cache) and spec.kv_heads < _MANY_KV_HEADS,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **options,
    )
    if segments:
        _merge_segments[(tokens, spec.heads)](*shared, *sizes, num_warps=1, **options)
    return out


@triton.jit
def _first_visible(positions, WINDOW):
    return tl.maximum(positions - WINDOW + 1, 0) if WINDOW else positions * 0


@triton.jit
def _initial_softmax(sinks, heads, WIDTH):
    """The online softmax before any key: highest score, sum of weights and sum of values."""
    total = tl.zeros((heads.shape[0], WIDTH), tl.float32)
    if sinks is None:
        row_max = tl.full(heads.shape, NO_SCORE, tl.float32)
        mass = tl.zeros(heads.shape, tl.float32)
    else:
        row_max = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        mass = tl.full(heads.shape, 1, tl.float32)
    return row_max, mass, total


@triton.jit
def _merge(row_max, mass, total, next_max, next_mass, next_total):
    top = tl.maximum(row_max, next_max)
    old, new = tl.exp2(row_max - top), tl.exp2(next_max - top)
    return top, mass * old + next_mass * new, total * old[:, None] + next_total * new[:, None]


@triton.jit
def _fold_columns(x):
    """Add the right half of each row to the left, until 8 columns remain."""
    for _ in tl.static_range(3):
        if x.shape[1] > 8:
            left, right = tl.split(
                tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 0, 2, 1)
            )
            x = left + right
    return x


@triton.jit
def _segment(
    q, keys, values, table, kv_head, start, end, firsts, lasts,
    KV_HEADS, KEY_SIZE, VALUE_SIZE, SCALE, SOFTCAP, PAGE, BLOCK, MASS_BY_DOT,
):  # fmt: skip
    """A segment's highest score, sum of weights and sum of values.

    The order of `tl.sum` would follow the shape of the tile, so the weights are summed in two
    other ways. A product with ones is faster, but needs shared memory that a deep pipeline lacks.
    """
    key_at, value_at = tl.arange(0, q.shape[1])[None, :], tl.arange(0, _width(VALUE_SIZE))[None, :]
    row_max, _, total = _initial_softmax(None, lasts, _width(VALUE_SIZE))
    masses = tl.zeros((q.shape[0], 16 if MASS_BY_DOT else 8), tl.float32)
    ones = tl.full((BLOCK, 16), 1, q.dtype)
    for block in range(start, end, BLOCK):
        at = block + tl.arange(0, BLOCK)
        # Positions past the end read the last key again, since the rest of a page is garbage.
        read = tl.minimum(at, end - 1)
        page = tl.load(table + read // PAGE).to(tl.int64)
        cell = ((page * KV_HEADS + kv_head) * PAGE + read % PAGE)[:, None]
        k = tl.load(keys + cell * KEY_SIZE + key_at, key_at < KEY_SIZE, 0.0)
        v = tl.load(values + cell * VALUE_SIZE + value_at, value_at < VALUE_SIZE, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
        else:
            scores *= SCALE * LOG2_E
        visible = (at[None, :] >= firsts[:, None]) & (at[None, :] <= lasts[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        top = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - top[:, None]), tl.exp2(row_max - top)
        if MASS_BY_DOT:
            masses = tl.dot(weights.to(v.dtype), ones, masses * rescale[:, None])
        else:
            masses = tl.fma(masses, rescale[:, None], _fold_columns(weights))
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None], input_precision=PRECISION)
        row_max = top
    if MASS_BY_DOT:
        mass = tl.max(masses, 1)  # the columns are equal
    else:  # integers add up the same in any order
        mass = tl.sum((masses * UNITS).to(tl.int64), 1).to(tl.float32) * (1 / UNITS)
    return row_max, mass, total


@triton.constexpr_function
def _width(size):
    return max(16, padded(size))


@triton.jit(do_not_specialize=["segments"])
def _attend(
    queries, keys, values, tile_starts, tile_sizes, table_starts, table,
    positions, reach, sinks, sums, stats, out, segments,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, WINDOW: tl.constexpr, SEGMENT: tl.constexpr,
    KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    MASS_BY_DOT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # The layout is written before the step starts, so it can be read before `pdl_wait`.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, first_row = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS
    size = tl.load(tile_sizes + tile)
    if size * GROUP <= first_row:
        pdl_wait(PDL)
        return
    first_token, kv_head = tl.load(tile_starts + tile), tl.program_id(1)
    places = first_row + tl.arange(0, ROWS)
    valid = places // GROUP < size
    tokens = first_token + tl.minimum(places // GROUP, size - 1)
    heads = kv_head * GROUP + places % GROUP
    rows = tokens.to(tl.int64) * HEADS + heads
    firsts, lasts = _first_visible(tl.load(positions + tokens), WINDOW), tl.load(reach + tokens)
    start = _first_visible(tl.load(positions + first_token), WINDOW) // BLOCK * BLOCK
    end = tl.load(reach + first_token + size - 1) + 1
    table += tl.load(table_starts + first_token)
    pdl_wait(PDL)

    key_at = tl.arange(0, _width(KEY_SIZE))[None, :]
    value_at = tl.arange(0, _width(VALUE_SIZE))[None, :]
    mask = valid[:, None] & (value_at < VALUE_SIZE)
    q = tl.load(queries + rows[:, None] * KEY_SIZE + key_at, key_at < KEY_SIZE, 0.0)
    row_max, mass, total = _initial_softmax(sinks, heads, _width(VALUE_SIZE))
    split, splits = tl.program_id(2), tl.num_programs(2)
    for segment in range(start // SEGMENT + split, tl.cdiv(end, SEGMENT), splits):
        low, high = max(start, segment * SEGMENT), min(end, (segment + 1) * SEGMENT)
        next_max, next_mass, next_total = _segment(
            q, keys, values, table, kv_head, low, high, firsts, lasts,
            KV_HEADS, KEY_SIZE, VALUE_SIZE, SCALE, SOFTCAP, PAGE, BLOCK, MASS_BY_DOT,
        )  # fmt: skip
        if sums is None:
            row_max, mass, total = _merge(row_max, mass, total, next_max, next_mass, next_total)
        else:
            part = rows * segments + segment
            tl.store(stats + 2 * part, next_max, valid)
            tl.store(stats + 2 * part + 1, next_mass, valid)
            tl.store(sums + part[:, None] * VALUE_SIZE + value_at, next_total, mask)
    if sums is None:
        tl.store(out + rows[:, None] * VALUE_SIZE + value_at, total / mass[:, None], mask)


@triton.jit(do_not_specialize=["segments"])
def _merge_segments(
    positions, reach, sinks, sums, stats, out, segments,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, WINDOW: tl.constexpr, SEGMENT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token, heads = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    rows = token.to(tl.int64) * HEADS + heads
    at = tl.arange(0, _width(VALUE_SIZE))[None, :]
    row_max, mass, total = _initial_softmax(sinks, heads, _width(VALUE_SIZE))
    first, last = _first_visible(tl.load(positions + token), WINDOW), tl.load(reach + token)
    for segment in tl.range(first // SEGMENT, last // SEGMENT + 1, loop_unroll_factor=4):
        part = rows * segments + segment
        next_max, next_mass = tl.load(stats + 2 * part), tl.load(stats + 2 * part + 1)
        next_total = tl.load(sums + part[:, None] * VALUE_SIZE + at, at < VALUE_SIZE, 0.0)
        row_max, mass, total = _merge(row_max, mass, total, next_max, next_mass, next_total)
    tl.store(out + rows[:, None] * VALUE_SIZE + at, total / mass[:, None], at < VALUE_SIZE)
