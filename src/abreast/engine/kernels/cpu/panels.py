"""A float32 matrix product that reads its weights as bfloat16, for AVX-512.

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
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.cpu import simd
from abreast.engine.kernels.cpu.simd import LANES, flat, function, kernel, load, store

_WIDTH = 2 * LANES  # columns in a panel
_TALL, _SHORT = 11, 4  # rows in a tile; two sums for each row must fit the 32 registers
_BAND = 12  # tiles that pass one panel in a row, so that their inputs stay in the L2 cache
_PREFETCH = 64  # lines of weights to ask for ahead of their use


def can_hold(weight: Tensor) -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return weight.dtype == torch.bfloat16 or not (weight.view(torch.int32) & 0xFFFF).any()


def pack(weight: Tensor) -> Any:
    """[n, k] to [panels, k, 16, 2], where a 32-bit word holds columns i and i + 16."""
    weight = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, -len(weight) % _WIDTH))
    return flat(weight.reshape(-1, 2, LANES, weight.shape[1]).permute(0, 3, 2, 1).contiguous())


def multiply(panels: NDArray[np.uint16], n: int, bias: Tensor | None, x: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:-1], n)
    _multiply(flat(x.contiguous()).reshape(-1, x.shape[-1]), panels, n, flat(out))
    return out if bias is None else out.add_(bias)


def _tile_product(rows: int) -> Any:
    """Sums [k, rows] times a panel into [rows, 32], each sum in the order of k."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, panel, out = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], args, strict=False)
        )
        words = builder.bitcast(panel, simd.INTS.as_pointer())
        sums = [cgutils.alloca_once_value(builder, simd.floats(0)) for _ in range(2 * rows)]
        with cgutils.for_range(builder, args[3]) as loop:
            k = loop.index
            _prefetch(builder, builder.gep(words, [builder.add(k, k.type(_PREFETCH))]))
            pairs = builder.load(builder.gep(words, [k]), align=1)
            halves = builder.shl(pairs, simd.ints(16)), builder.and_(pairs, simd.ints(-65536))
            inputs = builder.gep(x, [builder.mul(k, k.type(rows))])
            for row in range(rows):
                value = simd.spread(builder, builder.load(builder.gep(inputs, [k.type(row)])))
                for total, half in zip(sums[2 * row :], halves, strict=False):
                    weights = builder.bitcast(half, simd.FLOATS)
                    added = simd.call(builder, "fma", value, weights, builder.load(total))
                    builder.store(added, total)
        vectors = builder.bitcast(out, simd.FLOATS.as_pointer())
        for index, total in enumerate(sums):
            builder.store(builder.load(total), builder.gep(vectors, [k.type(index)]), align=1)

    return intrinsic(lambda _, x, panel, out, k: (types.void(x, panel, out, types.intp), build))


def _prefetch(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(3), word(1)])


_one_row, _short_tile, _tall_tile = map(_tile_product, (1, _SHORT, _TALL))


@function
def _height(rows_left: int) -> int:
    return _TALL if rows_left > _SHORT else _SHORT if rows_left > 1 else 1


@function
def _transpose(x: Any, top: int, tile: Any) -> None:
    height = _height(len(x) - top)
    for row in range(height):
        source = x[min(top + row, len(x) - 1)]
        for k in range(len(source)):
            tile[np.uintp(k * height + row)] = source[k]


@function
def _sweep(tiles: Any, top: int, m: int, panel: Any, left: int, n: int, out: Any) -> None:
    sums, k = np.empty(_TALL * _WIDTH, np.float32), tiles.shape[1] // _TALL
    for tile in tiles:
        height = _height(m - top)
        if height == _TALL:
            _tall_tile(tile, panel, sums, k)
        elif height == _SHORT:
            _short_tile(tile, panel, sums, k)
        else:
            _one_row(tile, panel, sums, k)
        for row in range(min(height, m - top)):
            for at in (0, LANES):
                vector = load(sums, row * _WIDTH + at, LANES)
                store(out, (top + row) * n + left + at, n - left - at, vector)
        top += _TALL


@kernel
def _multiply(x: Any, panels: Any, n: int, out: Any) -> None:
    m, k = x.shape
    tiles = np.empty((-(-m // _TALL), k * _TALL), np.float32)
    for index in prange(len(tiles)):
        _transpose(x, np.intp(index) * _TALL, tiles[index])
    for first in range(0, len(tiles), _BAND):
        band = tiles[first : first + _BAND]
        for index in prange(-(-n // _WIDTH)):
            left = np.intp(index) * _WIDTH
            _sweep(band, first * _TALL, m, panels[left * k :], left, n, out)
