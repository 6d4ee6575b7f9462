"""Packs a step's plan into one array of integers, so that one copy takes it to the device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.draft_records import Placement
from abreast.engine.kernels.records import Field, Layout
from abreast.engine.kernels.state_records import Parts
from abreast.engine.layers.attention import KVCache
from abreast.engine.runners.page_table import PageTable
from abreast.engine.scheduling.page_allocator import PAGE
from abreast.engine.scheduling.plan import DraftPlan, Piece, StepPlan

_FIELDS = Field.ROPE + 3


@dataclass(frozen=True)
class BatchShape:
    """The shapes of a step's tensors. A CUDA graph serves one of these."""

    tokens: int
    logit_rows: int
    tiles: int
    split_context: int = 0  # these two are as in `Layout`
    decoding: bool = False
    parts: int = 0  # these three are as in `Parts`
    pages: int = 0
    one_page: bool = False


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    slots: Tensor
    is_image: Tensor
    logit_rows: Tensor
    rope: Tensor  # [3, tokens]
    layout: Layout
    cache: KVCache


def packed_length(tokens: int) -> int:
    """Rows are multiples of 16 bytes. Triton compiles again for a pointer not so aligned."""
    return _FIELDS * (-(-tokens // 4) * 4)


def unpack(packed: Tensor, shape: BatchShape, table: PageTable, cache: KVCache) -> Batch:
    rows = _rows(packed, shape)
    layout = Layout(
        rows[Field.POSITIONS],
        rows[Field.REACH],
        rows[Field.TABLE_STARTS],
        rows[Field.CELLS],
        rows[Field.TILE_STARTS, : shape.tiles],
        rows[Field.TILE_SIZES, : shape.tiles],
        table.on_device,
        shape.split_context,
        shape.decoding,
    )
    logit_rows = rows[Field.LOGIT_ROWS, : shape.logit_rows]
    ids, slots, is_image = rows[Field.IDS], rows[Field.SLOTS], rows[Field.IS_IMAGE]
    return Batch(ids, slots, is_image, logit_rows, rows[Field.ROPE :], layout, cache)


def unpack_parts(packed: Tensor, shape: BatchShape) -> Parts:
    rows = _rows(packed, shape)
    first_tokens, sizes, first_pages = rows[Field.PART_TOKENS : Field.PAGE_OWNERS, : shape.parts]
    owners = rows[Field.PAGE_OWNERS, : shape.pages]
    slots, positions = rows[Field.SLOTS], rows[Field.POSITIONS]
    return Parts(first_tokens, sizes, first_pages, owners, slots, positions, shape.one_page)


def _rows(packed: Tensor, shape: BatchShape) -> Tensor:
    return by_field(packed[: packed_length(shape.tokens)])[:, : shape.tokens]


def by_field(packed: Tensor) -> Tensor:
    return packed.view(_FIELDS, -1)


def pack(
    plan: StepPlan, width: int, tile: int, table: PageTable, rope_shifts: NDArray[np.int32]
) -> NDArray[np.int32]:
    """An array for each of the plan's steps.

    Rows are padded to `width` with zeros, which write to the scratch page and see nothing. With
    drafts, the decoding columns are left as padding, for `place_drafts` to fill on the device.
    """
    packed = np.zeros((plan.steps, packed_length(width)), np.int32)
    rows = packed.reshape(plan.steps, _FIELDS, -1).swapaxes(0, 1)[..., : plan.tokens]
    count = plan.decoding_tokens
    rows[Field.LOGIT_ROWS, :, :count] = np.arange(count)
    if not plan.drafts:
        decoding = rows[..., :count]  # [fields, steps, tokens]
        decoding[Field.IDS], decoding[Field.SLOTS], decoding[Field.TILE_SIZES] = -1, plan.slots, 1
        decoding[Field.POSITIONS] = plan.positions + np.arange(plan.steps)[:, None]
        decoding[Field.TILE_STARTS] = np.arange(count)
    firsts = _pack_pieces(plan, rows[:, 0], tile)
    _locate(rows[..., count:] if plan.drafts else rows, table, rope_shifts)
    for piece, first in zip(plan.pieces, firsts, strict=True):
        _place_images(piece, rows[:, 0, first : first + piece.end - piece.start])
    return packed


def _locate(rows: NDArray[np.int32], table: PageTable, rope_shifts: NDArray[np.int32]) -> None:
    """Fill the fields that follow from each token's slot and position."""
    slots, positions = rows[Field.SLOTS, 0], rows[Field.POSITIONS]
    rows[Field.REACH] = positions
    rows[Field.ROPE :] = positions + rope_shifts[slots]
    starts = rows[Field.TABLE_STARTS] = slots * table.width
    rows[Field.CELLS] = table.on_host[starts + positions // PAGE] * PAGE + positions % PAGE


def pack_parts(plan: StepPlan, packed: NDArray[np.int32]) -> None:
    """Add what state layers need to the arrays that `pack` gave."""
    rows, decoding = packed.reshape(plan.steps, _FIELDS, -1), np.ones_like(plan.slots)
    sizes = np.append(decoding, np.array([one.end - one.start for one in plan.pieces], np.intp))
    pages = np.append(decoding, np.array([one.pages for one in plan.pieces], np.intp))
    columns = np.cumsum(sizes) - sizes + plan.drafted, sizes, np.cumsum(pages) - pages
    rows[:, Field.PART_TOKENS : Field.PAGE_OWNERS, : len(sizes)] = columns
    rows[:, Field.PAGE_OWNERS, : pages.sum()] = np.repeat(np.arange(len(pages)), pages)


def pack_placement(
    plan: StepPlan, drafts: DraftPlan, rope_shifts: NDArray[np.int32]
) -> NDArray[np.int32]:
    """The host's part of a `Placement`."""
    count, (slots, _) = len(plan.slots), plan.yielding()
    placement = np.zeros((len(Placement), len(slots) + plan.drafted), np.int32)
    placement[Placement.SLOTS, : len(slots)] = slots
    known = plan.positions, drafts.counted, drafts.lasts, rope_shifts[plan.slots]
    placement[Placement.KNOWN : Placement.FIRSTS, :count] = known
    starting = np.arange(count, len(slots))
    placement[Placement.FIRSTS, starting] = starting + plan.drafted
    placement[Placement.SIZES, starting] = 1
    placement[Placement.OWNERS, starting + plan.drafted] = starting
    return placement


def _pack_pieces(plan: StepPlan, batch: NDArray[np.int32], tile: int) -> list[int]:
    """Fill the columns that follow the decoding tokens. Returns each piece's first column."""
    if not (pieces := plan.pieces):
        return []
    offset = plan.decoding_tokens
    rows, tiled = batch[:, offset:], batch[:, len(plan.slots) :]
    starts = np.array([piece.start for piece in pieces])
    counts = np.array([piece.end for piece in pieces]) - starts
    firsts = np.cumsum(counts) - counts
    within = np.arange(counts.sum()) - np.repeat(firsts, counts)
    rows[Field.IDS] = [token for one in pieces for token in one.sequence.ids[one.start : one.end]]
    rows[Field.SLOTS] = np.repeat([piece.sequence.slot for piece in pieces], counts)
    rows[Field.POSITIONS] = np.repeat(starts, counts) + within

    tiles = np.flatnonzero(within % tile == 0)
    tiled[Field.TILE_STARTS, : len(tiles)] = offset + tiles
    tiled[Field.TILE_SIZES, : len(tiles)] = np.diff(tiles, append=len(within))

    columns: list[int] = (offset + firsts).tolist()
    placed = list(zip(pieces, columns, strict=True))
    logit_rows = [first + one.end - one.start - 1 for one, first in placed if one.samples]
    logit_rows += [first + at - one.start for one, first in placed for at in one.scores]
    rows[Field.LOGIT_ROWS, : len(logit_rows)] = logit_rows
    return columns


def _place_images(piece: Piece, rows: NDArray[np.int32]) -> None:
    prompt, start, end = piece.sequence.prompt, piece.start, piece.end
    if prompt.rope is not None:
        rope = prompt.rope[:, start:end]
        rows[Field.ROPE :, : rope.shape[1]] = rope
    for image in prompt.images:
        rows[Field.IS_IMAGE, image.positions[image.between(start, end)] - start] = 1
    for span in prompt.spans:
        if start < span.stop <= end:
            rows[Field.REACH, max(0, span.start - start) : span.stop - start] = span.stop - 1
