"""Draws a token from each row of logits. `abreast.engine.outputs.sampler` explains the method."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.compiling import function, kernel
from abreast.engine.kernels.cpu.simd import (
    LANES,
    exp,
    lane_max,
    load,
    maximum,
    splat,
    store,
)
from abreast.engine.kernels.records import DRAW, SlotTokens

_UNUSED = np.empty((0, 0), np.int32)


def draw(logits: Tensor, how: Tensor, state: SlotTokens) -> Tensor:
    """A token for each row, or -1 where no logit is a finite number."""
    tokens = torch.empty(len(logits), dtype=torch.int32)
    optional = state.seen, state.allowed, state.drafts
    kept = tuple(_UNUSED if one is None else one.numpy() for one in optional)
    rows, records = logits.float().contiguous().numpy(), how.numpy().view(DRAW)
    _draw(rows, records, kept, state.latest.numpy(), tokens.numpy())
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Ids and logprobs as [rows, 1 + top]: the given token, then the likeliest, lower ids first."""
    ids = tokens.new_empty(len(tokens), 1 + min(top, logits.shape[1]))
    values = torch.empty_like(ids, dtype=torch.float32)
    _logprobs(logits.float().contiguous().numpy(), tokens.numpy(), ids.numpy(), values.numpy())
    return ids, values


@function
def _peak(row: Any) -> Any:
    peaks, body = splat(-np.inf), len(row) - len(row) % LANES
    for at in range(0, body, LANES):
        peaks = maximum(peaks, load(row, at, LANES))
    for at in range(body, len(row)):
        peaks = maximum(peaks, splat(row[at]))
    return lane_max(peaks)


@function
def _weights(row: Any, peak: float, temperature: float) -> Any:
    weights = np.empty_like(row)
    for at in range(0, len(row), LANES):
        left = len(row) - at
        store(weights, at, left, exp((load(row, at, left) - splat(peak)) / splat(temperature)))
    return weights


@function
def _mass(row: Any, weights: Any, floor: float) -> float:
    total = 0.0
    for token in range(len(row)):
        total += weights[token] if row[token] >= floor else 0
    return total


@function
def splitmix(bits: Any) -> Any:
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@function
def _scramble(bits: Any) -> Any:
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@function
def _gumbel_max(row: Any, weights: Any, floor: float, min_p: float, low: int, high: int) -> int:
    best, winner = 0.0, -1
    for token in range(len(row)):
        bits = _scramble(np.uint32(_scramble(np.uint32(token ^ low)) + np.uint32(high)))
        uniform = (bits + 0.5) / 2.0**32
        # The noise is never below `uniform`, which spares the logarithm for nearly every token.
        if weights[token] > best * uniform and row[token] >= floor and weights[token] >= min_p:
            score = weights[token] / -np.log1p(-uniform)
            if score > best:
                best, winner = score, token
    return winner


@function
def _penalised(row: Any, seen: Any, how: Any) -> Any:
    out = row.copy()
    for token in range(len(row)):
        count, x = seen[token], row[token]
        if count:
            x = x / how.repetition if x > 0 else x * how.repetition
            x -= np.float32(count >> 1) * how.frequency
            out[token] = x - how.presence if count > 1 else x
    return out


@function
def _masked(row: Any, allowed: Any) -> Any:
    out = np.empty_like(row)
    for token in range(len(row)):
        out[token] = row[token] if (allowed[token >> 5] >> (token & 31)) & 1 else -np.inf
    return out


@function
def _top_k_floor(row: Any, k: int, peak: Any) -> Any:
    """A value that the k best logits reach, and no others but their equals."""
    # Bisection on the floats' bits, which have the floats' order once negative ones are flipped.
    bits = np.full(1, peak, np.float32).view(np.int32)
    value = bits.view(np.float32)
    low, high = -0x7F800001, bits[0] ^ ((bits[0] >> 31) & 0x7FFFFFFF)  # -inf and the peak
    while low < high:
        middle = (low + high + 1) >> 1
        bits[0] = middle ^ ((middle >> 31) & 0x7FFFFFFF)
        floor, count = value[0], 0
        for token in range(len(row)):
            count += row[token] >= floor
        if count == k:
            return floor
        low, high = (middle, high) if count > k else (low, middle - 1)
    bits[0] = low ^ ((low >> 31) & 0x7FFFFFFF)
    return value[0]


@function
def _draw_row(row: Any, how: Any) -> Any:
    peak = _peak(row)
    if not np.isfinite(peak):
        return -1
    if how.temperature == 0:
        for token in range(len(row)):
            if row[token] == peak:
                return token
    floor = _top_k_floor(row, how.top_k, peak) if how.top_k else np.float32(-np.inf)
    key = splitmix(how.seed + np.uint64(how.position))
    low, high = np.int32(key), np.int32(key >> np.uint64(32))
    weights = _weights(row, peak, how.temperature)
    nucleus = how.top_p * _mass(row, weights, floor)
    while True:
        winner = _gumbel_max(row, weights, floor, how.min_p, low, high)
        if how.top_p == 1 or winner < 0 or row[winner] == peak:
            return winner
        floor = np.nextafter(row[winner], np.float32(np.inf))
        if _mass(row, weights, floor) < nucleus:
            return winner


@function
def _draw_for_slot(row: Any, how: Any, kept: Any, latest: Any) -> Any:
    seen, allowed, drafts = kept
    if how.penalised:
        counts = seen[how.slot].copy() if how.drafted else seen[how.slot]
        for depth in range(how.drafted):
            counts[drafts[how.slot, depth]] += 2
        row = _penalised(row, counts, how)
    if how.position < how.masked_until:
        row = _masked(row, allowed[how.slot])
    token = _draw_row(row, how)
    if not len(drafts):
        latest[how.slot] = max(token, 0)
        if how.penalised:
            seen[how.slot, max(token, 0)] += 2
    return token


@kernel
def _draw(logits: Any, how: Any, kept: Any, latest: Any, out: Any) -> None:
    for i in prange(len(logits)):
        out[i] = _draw_for_slot(logits[i], how[i], kept, latest)


@function
def _likeliest(row: Any, ids: Any) -> None:
    """Fill `ids` with the best tokens, by insertion."""
    found = 0
    for token in range(len(row) if len(ids) else 0):
        if found < len(ids) or row[token] > row[ids[-1]]:
            found = min(found + 1, len(ids))
            at = found - 1
            while at and row[token] > row[ids[at - 1]]:
                ids[at] = ids[at - 1]
                at -= 1
            ids[at] = token


@function
def _row_logprobs(row: Any, token: int, ids: Any, values: Any) -> None:
    peak = _peak(row)
    total = np.float32(peak + np.log(_mass(row, _weights(row, peak, 1.0), -np.inf)))
    ids[0] = token
    _likeliest(row, ids[1:])
    for column in range(len(ids)):
        values[column] = row[min(max(ids[column], 0), len(row) - 1)] - total


@kernel
def _logprobs(logits: Any, tokens: Any, ids: Any, values: Any) -> None:
    for i in prange(len(logits)):
        _row_logprobs(logits[i], tokens[i], ids[i], values[i])
