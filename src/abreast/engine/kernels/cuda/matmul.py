"""A matrix product that sums K in order, so its tiles can follow the batch and change no bit."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from abreast.engine.kernels.cuda.launch import is_hopper, overlapped, processors, take_turn
from abreast.engine.kernels.cuda.rows import activated
from abreast.engine.kernels.records import Activation


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    copy_engine: bool = False  # load through tensor descriptors
    persistent: bool = False  # one program for each multiprocessor, looping over tiles

    def count_in(self, m: int, n: int) -> int:
        return -(-m // self.m) * -(-n // self.n)

    def parts(self) -> tuple[int, int]:
        """Triton's blocks are powers of two, so 96 columns are a block of 64 and one of 32."""
        wide = 1 << (self.n.bit_length() - 1)
        return wide, self.n - wide


# Measured on an H100, smallest first.
_NARROW = (Tile(16, 16, 512, 2, 4, True), Tile(16, 32, 256, 4, 6, True))
_MEDIUM = (
    Tile(64, 16, 256, 4, 5, True),
    Tile(64, 32, 128, 4, 8, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(64, 96, 128, 4, 5, True),
    Tile(64, 128, 128, 4, 4, True),
)
_LARGE = (Tile(128, 256, 64, 8, 4, True, True), Tile(128, 128, 64, 8, 5, True, True))
_WIDEST = Tile(128, 272, 64, 8, 4, True)  # for work that is just over one wave of large tiles


@lru_cache(4096)
def choose_tile(m: int, n: int, k: int, dtype: torch.dtype) -> Tile:
    """The smallest tile that does the work in one wave, or else the one that wastes least."""
    if dtype == torch.float32:
        return Tile(16 if m <= 16 else 64, 64, 32, 4, 2)
    if not is_hopper() or k % 8:
        return Tile(16, 64, 128, 4, 3) if m <= 32 else Tile(64, 128, 64, 4, 3)

    def waves(tile: Tile) -> int:
        return -(-tile.count_in(m, n) // processors())

    for tile in (*(_NARROW if m <= 32 else ()), *_MEDIUM):
        if waves(tile) == 1:
            return tile
    if m <= 64:
        return Tile(64, 128, 64, 4, 4, True)
    if waves(_WIDEST) == 1 < waves(_LARGE[0]):
        return _WIDEST
    # The smaller of the two takes a tenth longer for the same area.
    return min(_LARGE, key=lambda tile: waves(tile) * (tile.n + (tile.n == 128) * 13))


def interleave(gate_up: Tensor, dim: int = 0) -> Tensor:
    """Put each gate row beside its up row, so that a tile holds both."""
    return torch.stack(gate_up.chunk(2, dim), dim + 1).flatten(dim, dim + 1)


class Weight:
    """A linear layer. With an activation, its rows are a gate's followed by an up projection's."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> None:
        self._weight = interleave(weight) if activation else weight.contiguous()
        self._bias = interleave(bias) if activation and bias is not None else bias
        self._activation = activation

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, tile: Tile | None = None
    ) -> Tensor:
        n, k = self._weight.shape
        out = x.new_empty(*x.shape[:-1], n // 2 if self._activation else n)
        rows, weight = x.reshape(-1, k).contiguous(), self._weight
        if rows.data_ptr() % 16:
            rows = rows.clone()  # a slice of one row counts as contiguous wherever it starts
        m = len(rows)
        tile = tile or choose_tile(m, n, k, x.dtype)
        (wide, narrow), beside = tile.parts(), None
        if tile.copy_engine:
            rows = TensorDescriptor(rows, [m, k], [k, 1], [tile.m, tile.k])
            beside = TensorDescriptor(weight, [n, k], [k, 1], [narrow, tile.k]) if narrow else None
            weight = TensorDescriptor(weight, [n, k], [k, 1], [wide, tile.k])
        tiles = tile.count_in(m, n)
        _matmul[(min(tiles, processors()) if tile.persistent else tiles,)](
            rows,
            weight,
            beside,
            self._bias,
            None if residual is None else residual.contiguous(),
            out,
            m,
            n,
            k,
            *(self._activation or (0.0, 0.0)),
            tile.m,
            wide,
            narrow,
            tile.k,
            tile.copy_engine,
            tile.persistent,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
            **overlapped(),
        )
        return out


@triton.jit
def accumulate(x_rows, w_rows, K: tl.constexpr, BK: tl.constexpr):
    """The products of two sets of rows, given a pointer to the start of each."""
    ks = tl.arange(0, BK)[None, :]
    total = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    for k in range(0, K, BK):
        if K % BK == 0:
            x, w = tl.load(x_rows[:, None] + ks + k), tl.load(w_rows[:, None] + ks + k)
        else:
            x = tl.load(x_rows[:, None] + ks + k, ks + k < K, 0.0)
            w = tl.load(w_rows[:, None] + ks + k, ks + k < K, 0.0)
        total = tl.dot(x, tl.trans(w), total, input_precision="ieee")
    return total


@triton.jit
def finish(
    total, residual, out, rows, live, first, N: tl.constexpr, A: tl.constexpr, B: tl.constexpr
):
    """Store a tile that starts at column `first`: gated if A is not 0, else as it is."""
    BM: tl.constexpr = total.shape[0]
    BN: tl.constexpr = total.shape[1]
    rows = rows.to(tl.int64)[:, None]
    if A != 0:
        gate, up = tl.split(tl.reshape(total, (BM, BN // 2, 2)))
        columns = first // 2 + tl.arange(0, BN // 2)[None, :]
        gated = activated(gate, A, B) * up
        tl.store(out + rows * (N // 2) + columns, gated, live[:, None] & (columns < N // 2))
    else:
        columns = first + tl.arange(0, BN)[None, :]
        mask = live[:, None] & (columns < N)
        result = total.to(out.dtype.element_ty)
        if residual is not None:
            result = result.to(tl.float32) + tl.load(residual + rows * N + columns, mask)
        tl.store(out + rows * N + columns, result, mask)


@triton.jit
def _biased(total, bias, first, N):
    if bias is not None:
        columns = first + tl.arange(0, total.shape[1])
        total += tl.load(bias + columns, columns < N).to(tl.float32)[None, :]
    return total


@triton.jit
def _tile(index, x, w, beside, bias, residual, out, M, N, K, A, B, BM, BN, BX, BK, COPY_ENGINE):
    """BN columns from `w`, and then BX more from `beside`."""
    # Tiles go down bands of 8 rows of tiles, so that neighbours share their inputs in L2.
    band_tiles = 8 * tl.cdiv(N, BN + BX)
    band = index // band_tiles * 8
    height = min(tl.cdiv(M, BM) - band, 8)
    top = (band + index % band_tiles % height) * BM
    first = index % band_tiles // height * (BN + BX)
    rows, columns = top + tl.arange(0, BM), first + tl.arange(0, BN)
    if COPY_ENGINE:
        total = tl.zeros((BM, BN), tl.float32)
        if BX:
            rest = tl.zeros((BM, BX), tl.float32)
        for k in range(0, K, BK):
            inputs = x.load([top, k])
            total = tl.dot(inputs, tl.trans(w.load([first, k])), total)
            if BX:
                rest = tl.dot(inputs, tl.trans(beside.load([first + BN, k])), rest)
        if BX:
            rest = _biased(rest, bias, first + BN, N)
            finish(rest, residual, out, rows, rows < M, first + BN, N, A, B)
    else:
        x_rows, w_rows = x + (rows % M).to(tl.int64) * K, w + (columns % N).to(tl.int64) * K
        total = accumulate(x_rows, w_rows, K, BK)
    finish(_biased(total, bias, first, N), residual, out, rows, rows < M, first, N, A, B)


@triton.jit(do_not_specialize=["M"])
def _matmul(
    x, w, beside, bias, residual, out, M, N: tl.constexpr, K: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BX: tl.constexpr, BK: tl.constexpr,
    COPY_ENGINE: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAP)
    if PERSISTENT:
        tiles = tl.cdiv(M, BM) * tl.cdiv(N, BN + BX)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(
                index, x, w, beside, bias, residual, out,
                M, N, K, A, B, BM, BN, BX, BK, COPY_ENGINE,
            )  # fmt: skip
    else:
        _tile(
            tl.program_id(0), x, w, beside, bias, residual, out,
            M, N, K, A, B, BM, BN, BX, BK, COPY_ENGINE,
        )  # fmt: skip
