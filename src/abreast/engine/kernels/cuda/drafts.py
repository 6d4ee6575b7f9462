"""Puts drafts into a step's batch, and accepts them as far as the drawn tokens agree.

The functions are described in `cpu/drafts.py`.
"""

import triton
import triton.language as tl
from torch import Tensor

from abreast.engine.kernels.cuda.convolution import PAGE
from abreast.engine.kernels.cuda.sampling import LONGEST
from abreast.engine.kernels.draft_records import CHANCE_LEVELS, DraftRules, Drafts, Placement
from abreast.engine.kernels.records import Field, SlotTokens

LEVELS = tl.constexpr(CHANCE_LEVELS)
SLOTS, KNOWN, COUNTED, LASTS, SHIFTS, FIRSTS, SIZES, OWNERS, OFFSETS, DEPTHS = (
    tl.constexpr(row.value) for row in Placement
)
IDS, TOKEN_SLOTS, POSITIONS, REACH, TABLE_STARTS, CELLS, ROPE = (
    tl.constexpr(Field[name].value)
    for name in ("IDS", "SLOTS", "POSITIONS", "REACH", "TABLE_STARTS", "CELLS", "ROPE")
)
TILE_STARTS, TILE_SIZES, PART_TOKENS, PART_SIZES = (
    tl.constexpr(Field[name].value)
    for name in ("TILE_STARTS", "TILE_SIZES", "PART_TOKENS", "PART_SIZES")
)


def place_drafts(
    batch: Tensor,
    placement: Tensor,
    drafts: Drafts,
    accepted: Tensor,
    table: Tensor,
    rules: DraftRules,
) -> None:
    source, block = (placement, placement.stride(0), accepted), triton.next_power_of_2(len(table))
    _choose_sizes[(1,)](*source, drafts.chances, *rules, block, num_warps=8)
    _place[(rules.sequences,)](
        *source, drafts.tokens, table, batch, batch.stride(0), table.shape[1], block, num_warps=1
    )


def accept_drafts(
    drawn: Tensor, placement: Tensor, count: int, state: SlotTokens, accepted: Tensor
) -> tuple[Tensor, Tensor]:
    rows, sizes = drawn.new_empty(1 + LONGEST.value, count), drawn.new_empty(2, count)
    _accept[(count,)](
        drawn, placement, placement.stride(0), state.drafts, state.latest, state.seen, accepted,
        rows, sizes, 0 if state.seen is None else state.seen.shape[1], num_warps=1,
    )  # fmt: skip
    return rows, sizes


@triton.jit
def _lengths(chances, budget):
    """How many of the `budget` likeliest tokens lie in each row. Those of chance 0 never count."""
    BLOCK: tl.constexpr = chances.shape[0]
    order = tl.arange(0, 1 + LONGEST)[None, :] * BLOCK + tl.arange(0, BLOCK)[:, None]
    levels = (chances * (LEVELS - 1)).to(tl.int32)
    ranks = tl.where(chances > 0, (levels + 1) * chances.numel - order, 0)  # all different
    low, high = tl.full((), 0, tl.int32), tl.full((), LEVELS * chances.numel, tl.int32)
    if tl.sum((ranks > 0).to(tl.int32)) <= budget:
        high = low
    while low < high:  # find a rank that at most `budget` tokens exceed, and no fewer
        middle = (low + high) >> 1
        above = tl.sum((ranks > middle).to(tl.int32))
        low = tl.where(above > budget, middle + 1, tl.where(above == budget, middle, low))
        high = tl.where(above > budget, high, middle)
    return tl.sum((ranks > high).to(tl.int32), 1)


@triton.jit
def _where(own, stride, accepted, exists):
    """A sequence's slot, the position that the host knows, and that of its latest token."""
    slot, known = tl.load(own + SLOTS * stride, exists, 0), tl.load(own + KNOWN * stride, exists, 0)
    return (
        slot,
        known,
        known + tl.load(accepted + slot) - tl.load(own + COUNTED * stride, exists, 0),
    )


@triton.jit(do_not_specialize=["stride", "count", "budget"])
def _choose_sizes(
    placement, stride, accepted, chances, count, budget, longest,
    WITHIN_PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    owners, depths = tl.arange(0, BLOCK), tl.arange(0, 1 + LONGEST)[None, :]
    exists, own = owners < count, placement + owners
    slots, _, starts = _where(own, stride, accepted, exists)
    room = tl.where(exists, tl.minimum(tl.load(own + LASTS * stride, exists) - starts, longest), -1)
    if WITHIN_PAGE:
        room = tl.minimum(room, tl.maximum((starts // PAGE + 1) * PAGE - 2 - starts, 0))
    usable = (depths > 0) & (depths <= room[:, None])
    likely = tl.load(chances + slots[:, None] * LONGEST + depths - 1, usable, 0.0)
    tl.store(own + SIZES * stride, (room >= 0) + _lengths(likely, budget), exists)


@triton.jit(do_not_specialize=["stride", "width"])
def _place(
    placement, stride, accepted, tokens, table, batch, width,
    PAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    owner, others, depths = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 1 + LONGEST)
    own = placement + owner
    slot, known, start = _where(own, stride, accepted, owner >= 0)
    size = tl.load(own + SIZES * stride)
    first = tl.sum(tl.load(placement + SIZES * stride + others, others < owner, 0))
    tl.store(own + FIRSTS * stride, first)
    tl.store(batch + TILE_STARTS * width + owner, first)
    tl.store(batch + TILE_SIZES * width + owner, size)
    tl.store(batch + PART_TOKENS * width + owner, first)
    tl.store(batch + PART_SIZES * width + owner, size)

    live, positions = depths < size, start + depths
    row, column = placement + first + depths, batch + first + depths
    ids = tl.load(tokens + slot * LONGEST + depths - 1, depths > 0, -1)
    pages = tl.load(table + slot * PAGES + positions // PAGE, live)
    rope = positions + tl.load(own + SHIFTS * stride)
    tl.store(row + OWNERS * stride, owner, live)
    tl.store(row + OFFSETS * stride, positions - known, live)
    tl.store(row + DEPTHS * stride, depths, live)
    tl.store(column + IDS * width, ids, live)
    tl.store(column + TOKEN_SLOTS * width, slot, live)
    tl.store(column + TABLE_STARTS * width, slot * PAGES, live)
    tl.store(column + POSITIONS * width, positions, live)
    tl.store(column + REACH * width, positions, live)
    tl.store(column + CELLS * width, pages * PAGE + positions % PAGE, live)
    for axis in tl.static_range(3):
        tl.store(column + (ROPE + axis) * width, rope, live)


@triton.jit(do_not_specialize=["stride"])
def _accept(
    drawn, placement, stride, drafts, latest, seen, accepted, rows, sizes, SIZE: tl.constexpr
):
    owner, count, depths = tl.program_id(0), tl.num_programs(0), tl.arange(0, 1 + LONGEST)
    own = placement + owner
    slot, size = tl.load(own + SLOTS * stride), tl.load(own + SIZES * stride)
    at = tl.load(own + FIRSTS * stride) + tl.minimum(depths, tl.maximum(size - 1, 0))
    tokens = tl.load(drawn + at)
    draft = tl.load(drafts + slot * LONGEST + depths, depths < LONGEST, 0)
    kept = tl.minimum(1 + tl.min(tl.where(tokens == draft, LONGEST, depths)), size)
    tokens = tl.maximum(tokens, 0)
    tl.store(rows + depths * count + owner, at)
    tl.store(sizes + owner, kept)
    tl.store(sizes + count + owner, size)
    if kept > 0:
        tl.store(latest + slot, tl.sum(tl.where(depths == kept - 1, tokens, 0)))
        tl.atomic_add(accepted + slot, kept - 1, sem="relaxed")
    if seen is not None:
        tl.atomic_add(seen + slot.to(tl.int64) * SIZE + tokens, 2, depths < kept, sem="relaxed")
