"""Norms and activations, a row at a time."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.simd import (
    LANES,
    exp,
    flat,
    fma,
    function,
    kernel,
    lane_sum,
    load,
    splat,
    store,
)
from abreast.engine.kernels.records import Activation, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _rms_norm(flat(x.contiguous()), flat(norm.weight), norm.eps, norm.offset, flat(out))
    return out


def activate(x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
    """With `gated`, the first half of each row is activated and multiplies the second."""
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])
    _activate(flat(x.contiguous()), out.shape[-1], gated, *activation, flat(out))
    return out


@function
def _norm_row(x: Any, weight: Any, eps: float, offset: float, out: Any) -> None:
    size = len(weight)
    squares = splat(0)
    for at in range(0, size, LANES):
        value = load(x, at, size - at)
        squares = fma(value, value, squares)
    scale = splat(1 / np.sqrt(lane_sum(squares) / size + eps))
    for at in range(0, size, LANES):
        gain = load(weight, at, size - at) + splat(offset)
        store(out, at, size - at, load(x, at, size - at) * scale * gain)


@kernel
def _rms_norm(x: Any, weight: Any, eps: float, offset: float, out: Any) -> None:
    size = len(weight)
    for row in prange(len(x) // size):
        _norm_row(x[row * size :], weight, eps, offset, out[row * size :])


@function
def _activate_row(x: Any, size: int, gated: bool, linear: float, cubic: float, out: Any) -> None:
    for at in range(0, size, LANES):
        value = load(x, at, size - at)
        slope = fma(value * value, splat(-cubic), splat(-linear))
        value = value / (splat(1) + exp(value * slope))
        if gated:
            value = value * load(x, size + at, size - at)
        store(out, at, size - at, value)


@kernel
def _activate(x: Any, size: int, gated: bool, linear: float, cubic: float, out: Any) -> None:
    stride = 2 * size if gated else size
    for row in prange(len(out) // size):
        _activate_row(x[row * stride :], size, gated, linear, cubic, out[row * size :])
