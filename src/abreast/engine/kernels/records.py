"""What kernels are given, on either device."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x**3), which covers SiLU and the approximate GELUs."""

    linear: float
    cubic: float = 0.0


class Norm(NamedTuple):
    """x / rms(x) * (offset + weight)."""

    weight: Tensor
    eps: float
    offset: float


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and options of one attention layer."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none
    sinks: Tensor | None


class LayerCache(NamedTuple):
    spec: AttentionSpec
    keys: Tensor  # [pages, kv_heads, PAGE, key_size], though not always in that memory order
    values: Tensor  # [pages, kv_heads, PAGE, value_size]


class Field(IntEnum):
    """A packed batch is these rows of int32, each as wide as the batch."""

    IDS = 0  # -1 for the token last drawn for the slot, which is on the device
    SLOTS = auto()
    IS_IMAGE = auto()
    LOGIT_ROWS = auto()
    POSITIONS = auto()  # these six are as in `Layout`
    REACH = auto()
    TABLE_STARTS = auto()
    CELLS = auto()
    TILE_STARTS = auto()
    TILE_SIZES = auto()
    PART_TOKENS = auto()  # these four are as in `Parts`, and only for a model with state layers
    PART_SIZES = auto()
    PART_PAGES = auto()
    PAGE_OWNERS = auto()
    ROPE = auto()  # three rows


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each token of a packed batch stands. All tensors are int32."""

    positions: Tensor  # [tokens] in its own sequence
    reach: Tensor  # [tokens] the last position that it sees
    table_starts: Tensor  # [tokens] where its sequence's pages begin in `table`
    cells: Tensor  # [tokens] page * PAGE + offset, where its key and value go
    tile_starts: Tensor  # [tiles] a tile is a few neighbouring tokens of one sequence
    tile_sizes: Tensor  # [tiles] 0 for padding
    table: Tensor  # the pages of every slot, end to end
    split_context: int  # if not 0, long rows are split among programs, and are at most this long
    decoding: bool = False  # a large step of decoding alone, for which a GPU has a smaller tile


# How to draw a token from one row of logits. Kernels get these records as int32.
DRAW = np.dtype(
    [
        ("seed", np.uint64),
        ("position", np.int32),  # of the token in the output; the noise is a hash of both
        ("drafted", np.int32),  # how many tokens of the slot's draft come before it
        ("slot", np.int32),
        ("masked_until", np.int32),  # the slot's row of `allowed` applies before this position
        ("penalised", np.int32),  # whether its row of `seen` does
        ("repetition", np.float32),
        ("presence", np.float32),
        ("frequency", np.float32),
        ("temperature", np.float32),  # 0 is greedy
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),  # 0 is off
    ]
)


@dataclass
class SlotTokens:
    """What drawing keeps on the device for each slot, as int32. A draw updates the first two."""

    latest: Tensor  # [slots] the token last drawn
    # [slots, vocabulary] twice the times that a token was output, plus one if it is in the prompt
    seen: Tensor | None = None
    allowed: Tensor | None = None  # [slots, vocabulary / 32] a bit for each token, lowest first
    # [slots, LONGEST_DRAFT] With these, a draw updates nothing, and `accept_drafts` does.
    drafts: Tensor | None = None
