"""A matrix product with bfloat16 weights and float32 sums, for AVX2 and AVX-512.

Decoding is bound by the bytes of weights that it reads. Nearly every checkpoint is bfloat16, so
widening the weights in registers loses nothing. Where the inputs are bfloat16 too, a processor
with instructions for it multiplies them in pairs.
"""

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from abreast.engine.kernels.cpu.compiling import function, kernel
from abreast.engine.kernels.cpu.simd import FEATURES, LANES, aligned, flat, load, shaped, store
from abreast.engine.kernels.cpu.tiles import REGISTER, TALL, product

# On Intel's processors, which are those with AMX, pairs are no faster than float32.
PAIRS = "avx512bf16" in FEATURES and "amx-tile" not in FEATURES

_WIDTH = 2 * REGISTER  # columns in a panel
_BAND = 12  # tiles that pass one panel in a row, so that their inputs stay in the L2 cache
_LEAD = 4096  # bytes that a lone tile fetches ahead of their use
_LINE = 16  # counters in two cache lines, which are fetched together
_NO_BIAS = np.empty(0, np.float32)


def can_hold(weight: Tensor) -> bool:
    if not {"avx2", "fma"} <= FEATURES:
        return False
    return weight.dtype == torch.bfloat16 or not (weight.view(torch.int32) & 0xFFFF).any()


class Panels:
    """A 32-bit word of the weights holds two columns or, if they are paired, two values of k."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        n, k = weight.shape
        self._paired = PAIRS and weight.dtype == torch.bfloat16 and k % 2 == 0
        weight = weight.detach().bfloat16()
        if extra := -n % _WIDTH:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, extra))
        if self._paired:
            weight = weight.reshape(-1, _WIDTH, k // 2, 2).transpose(1, 2)
        else:
            weight = weight.reshape(-1, 2, REGISTER, k).permute(0, 3, 2, 1)
        spare = weight.new_empty(weight.numel() + 1)  # widening may read one value past the end
        spare[:-1].view(weight.shape).copy_(weight)
        biases = _NO_BIAS if bias is None else flat(bias.detach().float().contiguous())
        self.n = n
        self.packed = flat(spare), biases, self._paired, n, k  # for `multiply`

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        rows = flat(x.contiguous())
        added = rows[:0] if residual is None else flat(residual.contiguous())
        if self._paired and x.dtype != torch.bfloat16:
            rows = flat(x.bfloat16().contiguous())
        out = multiply(rows, self.packed, added, torch.get_num_threads())
        return shaped(out, *x.shape[:-1], self.n)


@intrinsic
def _take_next(_: Any, counter: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, address.type.pointee(1), "monotonic")

    return types.intp(counter), build


@function
def _gather(x: Any, k: int, top: int, bottom: int, tile: Any) -> None:
    """Put rows side by side. Where they lie, they could all fall into one set of the L1 cache."""
    for row in range(top, bottom):
        for at in range(0, k, LANES):
            place = at * (bottom - top) + (row - top) * LANES
            store(tile, place, LANES, load(x, row * k + at, k - at))


@function
def _gather_words(x: Any, paired: bool, depth: int, top: int, bottom: int, tile: Any) -> None:
    if paired:
        _gather(x.view(np.float32), depth, top, bottom, tile)
    else:
        _gather(x, depth, top, bottom, tile)


@function
def _write(sums: Any, top: int, bottom: int, left: int, n: int, result: Any) -> None:
    bias, added, out = result
    for row in range(top, bottom):
        for column in range(left, left + _WIDTH, LANES):
            at, count = row * n + column, n - column
            vector = load(sums, (row - top) * _WIDTH + column - left, LANES)
            if len(bias):
                vector = vector + load(bias, column, count)
            if len(added):
                vector = vector + load(added, at, count)
            store(out, at, count, vector)


@function
def _pass_panel(
    job: int, inputs: Any, panels: Any, paired: bool, n: int, sums: Any, result: Any
) -> None:
    """Multiply one band of tiles by one panel."""
    (tiles, tops, depth), count = inputs, -(-n // _WIDTH)
    size = depth * _WIDTH * (4 if paired else 2)  # the bytes of a panel
    first, column = job // count * _BAND, job % count
    panel, passes = panels[column * size // 2 :], min(_BAND, len(tiles) - first)
    for done in range(passes):
        top, bottom = tops[first + done], tops[first + done + 1]
        # Each pass fetches its part of the next panel, so that memory and arithmetic overlap.
        ahead = size + size * done // passes if passes > 1 else _LEAD
        pace = -(-size // (depth * passes))
        product(tiles[first + done], panel, sums, depth, bottom - top, paired, ahead, pace)
        _write(sums, top, bottom, column * _WIDTH, n, result)


@function
def _work(
    first: int, shares: Any, inputs: Any, panels: Any, paired: bool, n: int, result: Any
) -> None:
    """Do one share and then help with the others, whose cores may be busy with other programs."""
    sums = np.empty(TALL * _WIDTH, np.float32)
    for turn in range(len(shares)):
        share = shares[(first + turn) % len(shares)]
        job = _take_next(share)
        while job < share[1]:
            _pass_panel(job, inputs, panels, paired, n, sums, result)
            job = _take_next(share)


@function
def _cuts(total: int, parts: int) -> Any:
    """Where each of some even parts begins, and then the total."""
    return np.array([index * total // max(1, parts) for index in range(parts + 1)])


@function
def _shares(jobs: int, threads: int) -> Any:
    """For each thread, its next job and the end of its jobs."""
    shares, cuts = np.empty((threads, _LINE), np.intp), _cuts(jobs, threads)
    for thread in range(threads):
        shares[thread, 0], shares[thread, 1] = cuts[thread], cuts[thread + 1]
    return shares


@kernel
def multiply(x: Any, packed: Any, added: Any, threads: int) -> Any:
    """The result has the type of `added`, which may be empty."""
    panels, bias, paired, n, k = packed
    rows, depth = len(x) // k, k // 2 if paired else k
    count = -(-rows // TALL)
    tops = _cuts(rows, count)  # even heights, since a low tile is nearly as slow
    shares = _shares(-(-count // _BAND) * -(-n // _WIDTH), threads)
    tiles = np.empty((count, -(-depth // LANES) * LANES * TALL), np.float32)
    out = aligned(rows * n, added)
    for index in prange(count):
        top, bottom = tops[index], tops[np.intp(index) + 1]
        _gather_words(x, paired, depth, top, bottom, tiles[index])
    for thread in prange(threads):
        _work(np.intp(thread), shares, (tiles, tops, depth), panels, paired, n, (bias, added, out))
    return out
