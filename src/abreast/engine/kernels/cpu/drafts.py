"""Puts drafts into a step's batch, and accepts them as far as the drawn tokens agree."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.draft_records import (
    CHANCE_LEVELS,
    LONGEST_DRAFT,
    DraftRules,
    Drafts,
    Placement,
)
from abreast.engine.kernels.records import Field, SlotTokens
from abreast.engine.scheduling.page_allocator import PAGE

_DEPTHS = np.arange(1 + LONGEST_DRAFT)


def place_drafts(
    batch: Tensor,
    placement: Tensor,
    drafts: Drafts,
    accepted: Tensor,
    table: Tensor,
    rules: DraftRules,
) -> None:
    """Write the decoding columns of `batch` [Field, tokens]: each latest token, then its draft.

    The budget goes to the likeliest tokens. `accepted` counts each slot's accepted tokens, and
    `table` is [slots, pages].
    """
    rows, placed, count = batch.numpy(), placement.numpy(), rules.sequences
    slots, known, counted, lasts, shifts = placed[: Placement.FIRSTS, :count]
    starts = known + accepted.numpy()[slots] - counted
    room = np.minimum(lasts - starts, rules.longest)
    if rules.within_page:
        room = np.minimum(room, np.maximum(PAGE - 2 - starts % PAGE, 0))
    sizes = (room >= 0) + _lengths(drafts.chances.numpy()[slots], room, rules.budget)
    firsts = np.cumsum(sizes) - sizes
    placed[[Placement.FIRSTS, Placement.SIZES], :count] = firsts, sizes
    rows[[Field.TILE_STARTS, Field.TILE_SIZES], :count] = firsts, sizes
    rows[[Field.PART_TOKENS, Field.PART_SIZES], :count] = firsts, sizes

    owners, depths = np.nonzero(sizes[:, None] > _DEPTHS)
    slots, positions, rows = slots[owners], starts[owners] + depths, rows[:, : len(owners)]
    placed[Placement.OWNERS :, : len(owners)] = owners, positions - known[owners], depths
    rows[Field.IDS] = np.where(depths > 0, drafts.tokens.numpy()[slots, depths - 1], -1)
    rows[Field.SLOTS], rows[Field.TABLE_STARTS] = slots, slots * table.shape[1]
    rows[Field.POSITIONS] = rows[Field.REACH] = positions
    rows[Field.CELLS] = table.numpy()[slots, positions // PAGE] * PAGE + positions % PAGE
    rows[Field.ROPE :] = positions + shifts[owners]


def _lengths(
    chances: NDArray[np.float32], room: NDArray[np.int32], budget: int
) -> NDArray[np.intp]:
    depths, owners = np.nonzero(((chances > 0) & (room[:, None] >= _DEPTHS[1:])).T)
    levels = (chances[owners, depths] * (CHANCE_LEVELS - 1)).astype(np.int32)
    return np.bincount(owners[np.argsort(-levels, kind="stable")[:budget]], minlength=len(room))


def accept_drafts(
    drawn: Tensor, placement: Tensor, count: int, state: SlotTokens, accepted: Tensor
) -> tuple[Tensor, Tensor]:
    """Give each of `count` sequences its drawn tokens, up to the first that its draft missed.

    Returns their rows as [1 + LONGEST_DRAFT, count], and [2, count]: how many of those rows each
    sequence keeps, and how many it computed.
    """
    assert state.drafts is not None
    wanted = [Placement.SLOTS, Placement.FIRSTS, Placement.SIZES]
    slots, firsts, sizes = placement.numpy()[wanted, :count]
    rows = firsts + np.minimum(_DEPTHS[:, None], np.maximum(sizes - 1, 0))
    tokens = drawn.numpy()[rows]
    right = np.cumprod(tokens[:-1] == state.drafts.numpy()[slots].T, axis=0).sum(0)
    kept, tokens = np.minimum(1 + right, sizes), np.maximum(tokens, 0)
    live = np.flatnonzero(kept)
    state.latest.numpy()[slots[live]] = tokens[kept[live] - 1, live]
    accepted.numpy()[slots[live]] += kept[live] - 1
    if state.seen is not None:
        depths, owners = np.nonzero(kept > _DEPTHS[:, None])
        np.add.at(state.seen.numpy(), (slots[owners], tokens[depths, owners]), 2)
    return torch.from_numpy(rows), torch.from_numpy(np.stack([kept, sizes], dtype=np.int32))
