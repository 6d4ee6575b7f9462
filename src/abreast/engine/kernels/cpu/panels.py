"""A float32 matrix product that reads its weights as bfloat16, for AVX2 and AVX-512.

Where oneDNN cannot multiply bfloat16 both quickly and exactly, it would need float32 weights, and
decoding is bound by the bytes of weights that it reads. Nearly every checkpoint is bfloat16, so
widening the weights in registers loses nothing.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from torch import Tensor

from abreast.engine.kernels.cpu.simd import LANES, flat, function, kernel, load, store

_FEATURES = get_host_cpu_features().split(",")
# The floats in a register, and the rows in a tile. Two sums for each row must fit the registers.
_REGISTER, _TALL = (16, 11) if "+avx512f" in _FEATURES else (8, 6)
_SHORT = _TALL // 3 + 1
_WIDTH = 2 * _REGISTER  # columns in a panel
_BAND = 12  # tiles that pass one panel in a row, so that their inputs stay in the L2 cache
_PREFETCH = 4096  # bytes of weights to ask for ahead of their use
_NO_BIAS = np.empty(0, np.float32)


def can_hold(weight: Tensor) -> bool:
    if not {"+avx2", "+fma"} <= set(_FEATURES):
        return False
    return weight.dtype == torch.bfloat16 or not (weight.view(torch.int32) & 0xFFFF).any()


class Panels:
    """Weights as [panels, k, register, 2], so that a 32-bit word holds two columns."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._n, self._k = weight.shape
        weight = weight.detach().bfloat16()
        if extra := -self._n % _WIDTH:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, extra))
        weight = weight.reshape(-1, 2, _REGISTER, self._k).permute(0, 3, 2, 1)
        spare = weight.new_empty(weight.numel() + 1)  # `_widen` may read one value past the end
        spare[:-1].view(weight.shape).copy_(weight)
        self._panels = flat(spare)
        self._bias = _NO_BIAS if bias is None else flat(bias.detach().float().contiguous())

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out = x.new_empty(*x.shape[:-1], self._n)
        target = flat(out)
        added = target[:0] if residual is None else flat(residual.contiguous())
        _multiply(flat(x.contiguous()), self._k, self._panels, self._n, self._bias, added, target)
        return out


def _tile_product(rows: int) -> Any:
    """Sums [k, rows] times a panel into [rows, width], each sum in the order of k."""
    floats, ints = (ir.VectorType(kind, _REGISTER) for kind in (ir.FloatType(), ir.IntType(32)))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, panel, out = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], args, strict=False)
        )
        kind = ir.FunctionType(floats, [floats] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{_REGISTER}f32")
        words = builder.bitcast(panel, ints.as_pointer())
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2 * rows)]
        with cgutils.for_range(builder, args[3]) as loop:
            k = loop.index
            ahead = builder.add(k, k.type(_PREFETCH // (4 * _REGISTER)))
            _prefetch(builder, builder.gep(words, [ahead]))
            halves = _widen(builder, builder.gep(words, [k]), ints)
            inputs = builder.gep(x, [builder.mul(k, k.type(rows))])
            for row in range(rows):
                value = builder.load(builder.gep(inputs, [k.type(row)]))
                value = builder.insert_element(floats(None), value, k.type(0))
                value = builder.shuffle_vector(value, value, ints(None))
                for total, half in zip(sums[2 * row :], halves, strict=False):
                    weights = builder.bitcast(half, floats)
                    builder.store(builder.call(fma, [value, weights, builder.load(total)]), total)
        vectors = builder.bitcast(out, floats.as_pointer())
        for index, total in enumerate(sums):
            builder.store(builder.load(total), builder.gep(vectors, [k.type(index)]), align=1)

    return intrinsic(lambda _, x, panel, out, k: (types.void(x, panel, out, types.intp), build))


def _widen(builder: Any, address: Any, ints: Any) -> tuple[Any, Any]:
    """The low and the high bfloat16 of each word, as the bits of float32."""
    pairs = builder.load(address, align=1)
    if _REGISTER == 16:
        return builder.shl(pairs, ints(16)), builder.and_(pairs, ints(-65536))
    # With AVX2 a mask becomes a blend, which takes turns from the multipliers and costs a fifth
    # of the speed. So the high halves are loaded again, as low ones.
    later = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [ir.IntType(32)(2)])
    again = builder.load(builder.bitcast(later, address.type), align=1)
    return builder.shl(pairs, ints(16)), builder.shl(again, ints(16))


def _prefetch(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(3), word(1)])


_one_row, _pair_tile, _short_tile, _tall_tile = map(_tile_product, (1, 2, _SHORT, _TALL))


@function
def _height(rows_left: int) -> int:
    return _TALL if rows_left > _SHORT else _SHORT if rows_left > 2 else rows_left


@function
def _transpose(x: Any, k: int, top: int, tile: Any) -> None:
    m, source = len(x) // k, np.empty(k, np.float32)
    height = _height(m - top)
    for row in range(height):
        start = min(top + row, m - 1) * k
        for at in range(0, k, LANES):
            store(source, at, k - at, load(x, start + at, k - at))
        for at in range(k):
            tile[np.uintp(at * height + row)] = source[at]


@function
def _sweep(
    tiles: Any, top: int, panel: Any, left: int, n: int, bias: Any, added: Any, out: Any
) -> None:
    sums, m, k = np.empty(_TALL * _WIDTH, np.float32), len(out) // n, tiles.shape[1] // _TALL
    for tile in tiles:
        height = _height(m - top)
        if height == _TALL:
            _tall_tile(tile, panel, sums, k)
        elif height == _SHORT:
            _short_tile(tile, panel, sums, k)
        elif height == 2:
            _pair_tile(tile, panel, sums, k)
        else:
            _one_row(tile, panel, sums, k)
        for row in range(min(height, m - top)):
            for column in range(left, left + _WIDTH, LANES):
                at, count = (top + row) * n + column, n - column
                vector = load(sums, row * _WIDTH + column - left, LANES)
                if len(bias):
                    vector = vector + load(bias, column, count)
                if len(added):
                    vector = vector + load(added, at, count)
                store(out, at, count, vector)
        top += _TALL


@kernel
def _multiply(x: Any, k: int, panels: Any, n: int, bias: Any, added: Any, out: Any) -> None:
    tiles = np.empty((-(-(len(x) // k) // _TALL), k * _TALL), np.float32)
    for index in prange(len(tiles)):
        _transpose(x, k, np.intp(index) * _TALL, tiles[index])
    for first in range(0, len(tiles), _BAND):
        band = tiles[first : first + _BAND]
        for index in prange(-(-n // _WIDTH)):
            left = np.intp(index) * _WIDTH
            _sweep(band, first * _TALL, panels[left * k :], left, n, bias, added, out)
