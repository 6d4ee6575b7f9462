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
_WIDTH = 2 * _REGISTER  # columns in a panel
_STRIP = 32  # columns that a thread takes at a time
_BAND = 12  # tiles that pass one panel in a row, so that their inputs stay in the L2 cache
_PREFETCH = 4096  # bytes of weights to ask for ahead of their use
_FLOATS, _INTS = (ir.VectorType(kind, _REGISTER) for kind in (ir.FloatType(), ir.IntType(32)))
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
        operands = self._panels, self._n, self._bias, added, target
        _multiply(flat(x.contiguous()), self._k, torch.get_num_threads(), *operands)
        return out


def _emit_product(builder: Any, rows: int, x: Any, panel: Any, out: Any, depth: Any) -> None:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{_REGISTER}f32")
    words = builder.bitcast(panel, _INTS.as_pointer())
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(2 * rows)]
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        ahead = builder.add(k, k.type(_PREFETCH // (4 * _REGISTER)))
        _prefetch(builder, builder.gep(words, [ahead]))
        halves = _widen(builder, builder.gep(words, [k]))
        inputs = builder.gep(x, [builder.mul(k, k.type(rows))])
        for row in range(rows):
            value = builder.load(builder.gep(inputs, [k.type(row)]))
            value = builder.insert_element(_FLOATS(None), value, k.type(0))
            value = builder.shuffle_vector(value, value, _INTS(None))
            for total, half in zip(sums[2 * row :], halves, strict=False):
                weights = builder.bitcast(half, _FLOATS)
                builder.store(builder.call(fma, [value, weights, builder.load(total)]), total)
    vectors = builder.bitcast(out, _FLOATS.as_pointer())
    for index, total in enumerate(sums):
        builder.store(builder.load(total), builder.gep(vectors, [depth.type(index)]), align=1)


def _widen(builder: Any, address: Any) -> tuple[Any, Any]:
    """The low and the high bfloat16 of each word, as the bits of float32."""
    pairs = builder.load(address, align=1)
    if _REGISTER == 16:
        return builder.shl(pairs, _INTS(16)), builder.and_(pairs, _INTS(-65536))
    # With AVX2 a mask becomes a blend, which takes turns from the multipliers and costs a fifth
    # of the speed. So the high halves are loaded again, as low ones.
    later = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [ir.IntType(32)(2)])
    again = builder.load(builder.bitcast(later, address.type), align=1)
    return builder.shl(pairs, _INTS(16)), builder.shl(again, _INTS(16))


def _prefetch(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(3), word(1)])


@intrinsic
def _product(_: Any, tile: Any, panel: Any, out: Any, k: Any, rows: Any) -> Any:
    """Sums a [k, rows] tile times a panel into [rows, width], each sum in the order of k."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = [
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], args, strict=False)
        ]
        for height in range(1, _TALL + 1):
            with builder.if_then(builder.icmp_signed("==", args[4], args[4].type(height))):
                _emit_product(builder, height, arrays[0], arrays[1], arrays[2], args[3])

    return types.void(tile, panel, out, types.intp, types.intp), build


@intrinsic
def _take_next(_: Any, counter: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, address.type.pointee(1), "monotonic")

    return types.intp(counter), build


@function
def _transpose(x: Any, k: int, top: int, bottom: int, tile: Any) -> None:
    source, height = np.empty(k, np.float32), bottom - top
    for row in range(height):
        for at in range(0, k, LANES):
            store(source, at, k - at, load(x, (top + row) * k + at, k - at))
        for at in range(k):
            tile[np.uintp(at * height + row)] = source[at]


@function
def _write(
    sums: Any, top: int, bottom: int, left: int, n: int, bias: Any, added: Any, out: Any
) -> None:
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
def _work(
    counter: Any, tiles: Any, tops: Any, panels: Any, n: int, bias: Any, added: Any, out: Any
) -> None:
    """Take strips until none is left. Fixed shares would wait for a core that others use too."""
    sums = np.empty(_TALL * _WIDTH, np.float32)
    k, strips = tiles.shape[1] // _TALL, -(-n // _STRIP)
    while True:
        band, strip = divmod(_take_next(counter), strips)
        if band * _BAND >= len(tiles):
            return
        for left in range(strip * _STRIP, min(n, (strip + 1) * _STRIP), _WIDTH):
            for index in range(band * _BAND, min(len(tiles), (band + 1) * _BAND)):
                top, bottom = tops[index], tops[index + 1]
                _product(tiles[index], panels[left * k :], sums, k, bottom - top)
                _write(sums, top, bottom, left, n, bias, added, out)


@function
def _tops(m: int) -> Any:
    """Each tile's first row, and then m. Heights are even, since a low tile is nearly as slow."""
    count = -(-m // _TALL)
    return np.array([index * m // max(1, count) for index in range(count + 1)])


@kernel
def _multiply(
    x: Any, k: int, threads: int, panels: Any, n: int, bias: Any, added: Any, out: Any
) -> None:
    tops, counter = _tops(len(x) // k), np.empty(1, np.intp)
    counter[0] = 0  # np.zeros would be a parallel loop of its own
    tiles = np.empty((len(tops) - 1, k * _TALL), np.float32)
    for index in prange(len(tiles)):
        _transpose(x, k, tops[index], tops[np.intp(index) + 1], tiles[index])
    for _ in prange(threads):
        _work(counter, tiles, tops, panels, n, bias, added, out)
