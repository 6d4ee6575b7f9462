"""Norms and activations, a row at a time."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from abreast.engine.kernels.cpu.simd import (
    LANES,
    Array,
    exp,
    flat,
    fma,
    function,
    kernel,
    lane_sum,
    load,
    shaped,
    splat,
    store,
)
from abreast.engine.kernels.records import Activation, Norm

FlatNorm = tuple[Array, float, float]


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return shaped(norm_rows(flat(x.contiguous()), flat_norm(norm)), *x.shape)


def activate(x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
    size = x.shape[-1] // (1 + gated)
    return shaped(activate_rows(flat(x.contiguous()), size, gated, activation), *x.shape[:-1], size)


def flat_norm(norm: Norm) -> FlatNorm:
    return flat(norm.weight.detach()), norm.eps, norm.offset


def norm_rows(x: Array, norm: FlatNorm) -> Array:
    out = np.empty(len(x), x.dtype)
    _rms_norm(x, *norm, out)
    return out


def activate_rows(x: Array, size: int, gated: bool, activation: Activation) -> Array:
    """Gives rows of `size`. With `gated`, a row's first half is activated and scales its second."""
    out = np.empty(len(x) // (1 + gated), x.dtype)
    _activate(x, size, gated, *activation, out)
    return out


@function
def norm_row(x: Any, weight: Any, eps: float, offset: float, out: Any) -> None:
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
        norm_row(x[row * size :], weight, eps, offset, out[row * size :])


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
