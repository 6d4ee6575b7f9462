"""Compares a replacement's output with that of the module which it would replace."""

import torch
from torch import Tensor


def distance(got: Tensor, expected: Tensor) -> float:
    """The norm of the difference, relative to the norm of `expected`."""
    error = (got.float() - expected.float()).norm()
    return float(error / expected.float().norm().clamp(min=1e-30))


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding explains in one module."""
    return 1e-4 if dtype == torch.float32 else 0.05


def agree(got: Tensor, expected: Tensor) -> bool:
    """Whether one module's outputs differ by no more than rounding."""
    alike = got.shape == expected.shape and got.dtype == expected.dtype
    return alike and distance(got, expected) < tolerance(expected.dtype)
