"""Draws tokens and computes logprobs. `abreast.engine.outputs.sampler` explains the method.

A first kernel reads all the logits once, and keeps the maximum of each group of tokens. A second
has one program for each row, which reads only the groups whose maximum shows that they matter.
Penalties and masks are applied as logits are read, so no changed copy of them is ever stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.engine.kernels.draft_records import LONGEST_DRAFT
from abreast.engine.kernels.records import DRAW, SlotTokens

GROUP = tl.constexpr(128)  # tokens
TILE = tl.constexpr(32)  # groups that a program reads at once
# Weights are summed as integers of this unit, so the order of the sum cannot matter. A token that
# weighs less than half a unit adds nothing, and no noise is small enough to let it win.
ONE = tl.constexpr(2.0**40)
LOWEST = tl.constexpr(-float("inf"))

# A DRAW record, as 32-bit words.
WORDS = tl.constexpr(DRAW.itemsize // 4)
_FIELDS = [tl.constexpr(field[1] // 4) for field in (DRAW.fields or {}).values()]
SEED, POSITION, DRAFTED, SLOT, MASKED_UNTIL, PENALISED = _FIELDS[:6]
REPETITION, PRESENCE, FREQUENCY, TEMPERATURE, TOP_P, MIN_P, TOP_K = _FIELDS[6:]
LONGEST = tl.constexpr(LONGEST_DRAFT)

_OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}


def draw(logits: Tensor, how: Tensor, state: SlotTokens) -> Tensor:
    """A token for each row, or -1 where no logit is a finite number."""
    (rows, size), tokens = logits.shape, logits.new_empty(len(logits), dtype=torch.int32)
    if not rows:
        return tokens
    source = logits.contiguous(), how, state.seen, state.drafts, state.allowed
    maxima = _group_maxima(*source)
    chosen = torch.empty_like(maxima, dtype=torch.int32)
    _draw[(rows,)](*source, maxima, chosen, state.latest, tokens, size, **_OPTIONS)
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Ids and logprobs as [rows, 1 + top]: the given token, then the likeliest, lower ids first."""
    (rows, size), logits = logits.shape, logits.contiguous()
    ids = tokens.new_empty(rows, 1 + min(top, size))
    values = torch.empty_like(ids, dtype=torch.float32)
    maxima = _group_maxima(logits, None, None, None, None)
    _logprobs[(rows,)](logits, maxima, tokens, ids, values, ids.shape[1], size, **_OPTIONS)
    return ids, values


def _group_maxima(logits: Tensor, *changes: Tensor | None) -> Tensor:
    rows, size = logits.shape
    groups = -(-size // GROUP.value)
    maxima = logits.new_empty(rows, groups, dtype=torch.float32)
    _maxima[(rows, -(-groups // TILE.value))](
        logits, *changes, maxima, size, num_warps=4, enable_fp_fusion=False
    )
    return maxima


@triton.constexpr_function
def _groups_in(size):
    return -(-size // GROUP.value)


@triton.constexpr_function
def _padded_groups_in(size):
    return triton.next_power_of_2(-(-size // GROUP.value))


@triton.jit
def _setting(how, WORD: tl.constexpr):
    return tl.load(how + tl.program_id(0) * WORDS + WORD)


@triton.jit
def _real_setting(how, WORD: tl.constexpr):
    return _setting(how, WORD).to(tl.float32, bitcast=True)


@triton.jit
def _read(logits, how, seen, drafts, allowed, groups, SIZE: tl.constexpr):
    """The tokens of some groups of this program's row, and their logits after all changes."""
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = tokens < SIZE
    x = tl.load(logits + tl.program_id(0).to(tl.int64) * SIZE + tokens, inside, LOWEST)
    x = x.to(tl.float32)
    if seen is not None:
        row = seen + _setting(how, SLOT).to(tl.int64) * SIZE
        counts = tl.load(row + tokens, inside & (_setting(how, PENALISED) != 0), 0)
        if drafts is not None:
            for depth in range(_setting(how, DRAFTED) * _setting(how, PENALISED)):
                drafted = tl.load(drafts + _setting(how, SLOT) * LONGEST + depth)
                counts += tl.where(tokens == drafted, 2, 0)
        repetition = _real_setting(how, REPETITION)
        if repetition != 1:
            damped = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            x = tl.where(counts > 0, damped, x)
        x -= (counts >> 1).to(tl.float32) * _real_setting(how, FREQUENCY)
        x -= tl.where(counts > 1, _real_setting(how, PRESENCE), 0.0)
    if allowed is not None:
        mask = allowed + _setting(how, SLOT) * ((SIZE + 31) // 32)
        applies = _setting(how, POSITION) < _setting(how, MASKED_UNTIL)
        words = tl.load(mask + (tokens >> 5), inside & applies, -1)
        x = tl.where((words >> (tokens & 31)) & 1 != 0, x, LOWEST)
    return tokens, tl.where(x > LOWEST, x, LOWEST)  # which also replaces NaN


@triton.jit
def _read_chosen(logits, how, seen, drafts, allowed, chosen, start, count, SIZE: tl.constexpr):
    at = start + tl.arange(0, TILE)
    groups = tl.load(chosen + at, at < count, _groups_in(SIZE))
    return _read(logits, how, seen, drafts, allowed, groups, SIZE)


@triton.jit
def _maxima(logits, how, seen, drafts, allowed, maxima, SIZE: tl.constexpr):
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    _, x = _read(logits, how, seen, drafts, allowed, groups, SIZE)
    row = maxima + tl.program_id(0) * _groups_in(SIZE)
    tl.store(row + groups, tl.max(x, 1), groups < _groups_in(SIZE))


@triton.jit
def _row_maxima(maxima, SIZE: tl.constexpr):
    groups = tl.arange(0, _padded_groups_in(SIZE))
    row = maxima + tl.program_id(0) * _groups_in(SIZE)
    return groups, tl.load(row + groups, groups < _groups_in(SIZE), LOWEST)


@triton.jit
def _first_best(scores, indices):
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, indices, 2**31 - 1))


@triton.jit
def _rank(x):
    """A float as an integer of the same order."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _of_rank(rank):
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _bisect(low, high, middle, count, k):
    """Narrow the search for a value that k logits reach, given how many reach the middle."""
    high = tl.where(count == k, middle, tl.where(count < k, middle - 1, high))
    return tl.where(count >= k, middle, low), high


@triton.jit
def _top_k_bound(maxima, peak, k):
    """A value that at least k logits reach, since the maxima of k groups do."""
    low, high = _rank(tl.full((), LOWEST, tl.float32)), _rank(peak)
    while high - low > 2**14:
        middle = (low + high + 1) >> 1
        count = tl.sum((maxima >= _of_rank(middle)).to(tl.int32))
        low, high = _bisect(low, high, middle, count, k)
    return _of_rank(low)


@triton.jit
def _top_k_floor(
    logits, how, seen, drafts, allowed, chosen, count, bound, peak, k, SIZE: tl.constexpr
):
    """A value that the k best logits reach, and no others but their equals."""
    low, high = _rank(bound), _rank(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        reached = tl.zeros((TILE, GROUP), tl.int32)
        for start in range(0, count, TILE):
            _, x = _read_chosen(logits, how, seen, drafts, allowed, chosen, start, count, SIZE)
            reached += (x >= _of_rank(middle)).to(tl.int32)
        low, high = _bisect(low, high, middle, tl.sum(reached), k)
    return _of_rank(low)


@triton.jit
def _weights(x, peak, scale):
    return (tl.exp((x - peak) * scale) * ONE).to(tl.int64)


@triton.jit
def _masses(
    logits, how, seen, drafts, allowed, chosen, count, peak, scale, floor, bar, SIZE: tl.constexpr
):
    """The weight of the logits from `floor` up, and of those above `bar`."""
    kept, above = tl.zeros((TILE, GROUP), tl.int64), tl.zeros((TILE, GROUP), tl.int64)
    for start in tl.range(0, count, TILE, num_stages=3):
        _, x = _read_chosen(logits, how, seen, drafts, allowed, chosen, start, count, SIZE)
        weights = _weights(x, peak, scale)
        kept += tl.where(x >= floor, weights, 0)
        above += tl.where(x > bar, weights, 0)
    return tl.sum(kept).to(tl.float32), tl.sum(above).to(tl.float32)


@triton.jit
def splitmix(bits):
    bits += 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _noise_key(how):
    """The two halves of the hash of this row's seed and position."""
    low, high = _setting(how, SEED).to(tl.uint32), _setting(how, SEED + 1).to(tl.uint32)
    seed = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    key = splitmix(seed + _setting(how, POSITION).to(tl.uint64))
    return key.to(tl.uint32), (key >> 32).to(tl.uint32)


@triton.jit
def _scramble(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_max(
    logits, how, seen, drafts, allowed, chosen, count, peak, scale, floor, bar, SIZE: tl.constexpr
):
    """The winner among the logits from `floor` up that are above `bar`."""
    low, high = _noise_key(how)
    min_p = _real_setting(how, MIN_P)
    best, where = tl.zeros((TILE, GROUP), tl.float32), tl.zeros((TILE, GROUP), tl.int32)
    for start in tl.range(0, count, TILE, num_stages=3):
        tokens, x = _read_chosen(logits, how, seen, drafts, allowed, chosen, start, count, SIZE)
        weights = tl.exp((x - peak) * scale)
        bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # -log(1 - u), by its series where 1 - u would lose the digits of u.
        noise = tl.where(uniform < 1e-3, uniform + 0.5 * uniform * uniform, -tl.log(1 - uniform))
        scores = tl.where((x >= floor) & (x > bar) & (weights >= min_p), weights / noise, 0)
        where = tl.where(scores > best, tokens, where)
        best = tl.where(scores > best, scores, best)
    return _first_best(best, where)[1]


@triton.jit
def _sample(logits, how, seen, drafts, allowed, chosen, groups, maxima, peak, SIZE: tl.constexpr):
    scale, top_p, k = (
        1 / _real_setting(how, TEMPERATURE),
        _real_setting(how, TOP_P),
        _setting(how, TOP_K),
    )
    floor = tl.full((), LOWEST, tl.float32)
    if k > 0:
        floor = _top_k_bound(maxima, peak, k)
    matters = (maxima >= floor) & (tl.exp((maxima - peak) * scale) * ONE >= 0.5)
    tl.store(chosen + tl.cumsum(matters.to(tl.int32), 0) - 1, groups, matters)
    count = tl.sum(matters.to(tl.int32))
    tl.debug_barrier()  # other threads read what each has stored
    if k > 0:
        floor = _top_k_floor(
            logits, how, seen, drafts, allowed, chosen, count, floor, peak, k, SIZE
        )
    winner, bar, drawing = tl.full((), 0, tl.int32), tl.full((), LOWEST, tl.float32), count > 0
    while drawing:
        winner = _gumbel_max(
            logits, how, seen, drafts, allowed, chosen, count, peak, scale, floor, bar, SIZE
        )
        group = winner // GROUP + tl.arange(0, 1)
        tokens, x = _read(logits, how, seen, drafts, allowed, group, SIZE)
        last, bar = bar, tl.max(tl.where(tokens == winner, x, LOWEST))
        drawing = (top_p < 1) & (last < bar) & (bar < peak)
        if drawing:
            kept, above = _masses(
                logits, how, seen, drafts, allowed, chosen, count, peak, scale, floor, bar, SIZE
            )
            drawing = above >= top_p * kept
    return winner


@triton.jit
def _draw(logits, how, seen, drafts, allowed, all_maxima, chosen, latest, out, SIZE: tl.constexpr):
    groups, maxima = _row_maxima(all_maxima, SIZE)
    peak, group = _first_best(maxima, groups)
    finite = tl.abs(peak) < float("inf")
    if finite & (_real_setting(how, TEMPERATURE) > 0):
        row = chosen + tl.program_id(0) * _groups_in(SIZE)
        winner = _sample(logits, how, seen, drafts, allowed, row, groups, maxima, peak, SIZE)
    else:
        tokens, x = _read(logits, how, seen, drafts, allowed, group + tl.arange(0, 1), SIZE)
        winner = _first_best(x, tokens)[1]
    tl.store(out + tl.program_id(0), tl.where(finite, winner, -1))
    if drafts is None:
        slot = _setting(how, SLOT)
        tl.store(latest + slot, winner)
        if seen is not None:
            tl.atomic_add(seen + slot.to(tl.int64) * SIZE + winner, 2, sem="relaxed")


@triton.jit(do_not_specialize=["width"])
def _logprobs(logits, all_maxima, given, ids, values, width, SIZE: tl.constexpr):
    groups, maxima = _row_maxima(all_maxima, SIZE)
    peak, mass = tl.max(maxima), tl.zeros((TILE, GROUP), tl.int64)
    for start in tl.range(0, _groups_in(SIZE), TILE, num_stages=3):
        _, some = _read(logits, None, None, None, None, start + tl.arange(0, TILE), SIZE)
        mass += _weights(some, peak, 1.0)
    total = peak + tl.log(tl.sum(mass).to(tl.float32) / ONE)

    row = tl.program_id(0)
    token = tl.load(given + row)
    value = tl.load(logits + row.to(tl.int64) * SIZE + min(max(token, 0), SIZE - 1))
    tl.store(ids + row * width, token)
    tl.store(values + row * width, value.to(tl.float32) - total)

    # Each turn takes the best token of the best group, and lowers that group's maximum.
    last, last_token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for column in range(1, width):
        group = _first_best(maxima, groups)[1]
        tokens, x = _read(logits, None, None, None, None, group + tl.arange(0, 1), SIZE)
        x = tl.where((x < last) | ((x == last) & (tokens > last_token)), x, LOWEST)
        last, last_token = _first_best(x, tokens)
        rest = tl.max(tl.where(tokens == last_token, LOWEST, x))
        maxima = tl.where(groups == group, rest, maxima)
        tl.store(ids + row * width + column, last_token)
        tl.store(values + row * width + column, last - total)
