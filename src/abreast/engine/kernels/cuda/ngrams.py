"""Counts n-grams, and drafts from them. `abreast.engine.speculation.ngrams` explains the method.

Two programs may write one entry at once, and then one count is lost. An entry is one word, so it
is always whole.
"""

import triton
import triton.language as tl
from torch import Tensor

from abreast.engine.kernels import draft_records
from abreast.engine.kernels.cuda.sampling import LONGEST, splitmix
from abreast.engine.kernels.draft_records import Drafts, Ngrams

ORDERS = tl.constexpr(draft_records.NGRAM_ORDERS)
LANES = tl.constexpr(len(draft_records.NGRAM_ORDERS))
COUNT_BITS = tl.constexpr(draft_records.COUNT_BITS)
TOKEN_BITS = tl.constexpr(draft_records.TOKEN_BITS)
ONE_USE, DOUBT = tl.constexpr(draft_records.ONE_USE), tl.constexpr(draft_records.DOUBT)
COUNT, TOKEN, THREE, CHECK_AT = (
    tl.constexpr(2**COUNT_BITS.value - 1),
    tl.constexpr(2**TOKEN_BITS.value - 1),
    tl.constexpr(2 ** (3 * TOKEN_BITS.value) - 1),
    tl.constexpr(2 * COUNT_BITS.value + TOKEN_BITS.value),
)


def count_ngrams(
    ngrams: Ngrams, slots: Tensor, tokens: Tensor, counts: Tensor, drafts: Drafts | None = None
) -> None:
    """Add the first `counts` of `tokens` [depth, slots] to the slots. Then write their drafts."""
    _count[(len(slots),)](
        *ngrams, slots, tokens, *tokens.stride(), counts, *(drafts or (None, None)),
        len(ngrams.table), num_warps=1,
    )  # fmt: skip


@triton.jit
def _push(near, far, token):
    far = (far << TOKEN_BITS | near >> 2 * TOKEN_BITS) & THREE
    return (near << TOKEN_BITS | token) & THREE, far


@triton.jit
def _find(table, prompt, near, far, SIZE):
    """Each order's place and check, and then its token, votes and uses: 0 for a new n-gram."""
    orders = tl.zeros((LANES,), tl.int64)
    for lane in tl.static_range(LANES):
        orders = tl.where(tl.arange(0, LANES) == lane, ORDERS[lane], orders)
    start = splitmix((prompt + orders + tl.where(orders > 3, far, 0)).to(tl.uint64))
    recent = near & (1 << tl.minimum(orders, 3) * TOKEN_BITS) - 1
    keys = splitmix(start ^ recent.to(tl.uint64)).to(tl.int64)
    places, checks = table + (keys & SIZE - 1), keys >> CHECK_AT
    entries = tl.load(places, cache_modifier=".cg")
    entries = tl.where(entries >> CHECK_AT == checks, entries, 0)
    best, votes = entries >> 2 * COUNT_BITS & TOKEN, entries >> COUNT_BITS & COUNT
    return places, checks, best, votes, entries & COUNT


@triton.jit
def _learn(table, prompt, near, far, token, SIZE):
    places, checks, best, votes, uses = _find(table, prompt, near, far, SIZE)
    votes, uses = votes - (votes >> 3), uses - (uses >> 3) + ONE_USE
    holds = votes > ONE_USE
    votes = tl.where(best == token, votes + ONE_USE, tl.where(holds, votes - ONE_USE // 2, ONE_USE))
    best = tl.where(holds, best, token)
    tl.store(places, checks << CHECK_AT | (best << COUNT_BITS | votes) << COUNT_BITS | uses)
    tl.debug_barrier()  # other threads may read these entries next


@triton.jit
def _guess(table, prompt, near, far, SIZE):
    _, _, tokens, votes, uses = _find(table, prompt, near, far, SIZE)
    rest = tl.cumprod(1 / (uses.to(tl.float32) / DOUBT + 1), 0)
    shares = rest * votes.to(tl.float32) / DOUBT
    totals = tl.sum(tl.where(tokens[:, None] == tokens[None, :], shares[None, :], 0.0), 1)
    chance, lane = tl.max(totals, 0, return_indices=True)
    return tl.sum(tl.where(tl.arange(0, LANES) == lane, tokens, 0)), chance


@triton.jit(
    do_not_specialize=["down", "across"],
    do_not_specialize_on_alignment=["slots", "tokens", "counts"],
)
def _count(
    table, contexts, slots, tokens, down, across, counts, drafts, chances, SIZE: tl.constexpr
):
    column = tl.program_id(0)
    slot = tl.load(slots + column)
    context = contexts + 3 * slot
    prompt, near, far = tl.load(context), tl.load(context + 1), tl.load(context + 2)
    for depth in range(tl.load(counts + column)):
        token = tl.maximum(tl.load(tokens + depth * down + column * across), 0).to(tl.int64) & TOKEN
        _learn(table, prompt, near, far, token, SIZE)
        near, far = _push(near, far, token)
    tl.store(context + 1, near)
    tl.store(context + 2, far)
    if drafts is not None:
        so_far = tl.full((), 1.0, tl.float32)
        for depth in range(LONGEST):
            guess, chance = _guess(table, prompt, near, far, SIZE)
            so_far *= chance
            tl.store(drafts + slot * LONGEST + depth, guess)
            tl.store(chances + slot * LONGEST + depth, so_far)
            near, far = _push(near, far, guess)
