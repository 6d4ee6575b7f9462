"""Matrix products on weights that are packed once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from abreast.engine.kernels.cpu import panels
from abreast.engine.kernels.cpu.rows import activate_rows
from abreast.engine.kernels.cpu.simd import FEATURES, Array, flat, shaped
from abreast.engine.kernels.records import Activation

_TYPICAL_ROWS = 32  # oneDNN chooses the packed layout for this many


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Emulated, it is slower than float32."""
    return "avx512bf16" in FEATURES


def instructions() -> str:
    """What decides the kernels that this processor gets, ours and torch's."""
    return torch.backends.cpu.get_cpu_capability() + " with bfloat16" * panels.PAIRS


class Weight:
    """A linear layer. With an activation, its rows are a gate's followed by an up projection's."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> None:
        self._activation = activation
        self._size = len(weight) // 2 if activation else len(weight)
        self._multiply: Callable[[Array, Array | None], Array]
        if panels.can_hold(weight):
            self._multiply = panels.Panels(weight, bias)
        else:
            self._multiply = partial(_in_float32, _packed(weight, bias), weight.shape[1])

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        added = None if residual is None else flat(residual.contiguous())
        return shaped(self.apply(flat(x.contiguous()), added), *x.shape[:-1], self._size)

    def apply(self, x: Array, residual: Array | None = None) -> Array:
        out = self._multiply(x, residual)
        return activate_rows(out, self._size, True, self._activation) if self._activation else out


def _in_float32(
    multiply: Callable[[Tensor], Tensor], depth: int, x: Array, residual: Array | None
) -> Array:
    rows = shaped(x, len(x) // depth, depth)
    out = multiply(rows.float()).to(rows.dtype)
    return flat(out if residual is None else out.add_(shaped(residual, *out.shape)))


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    weight, bias = weight.float().contiguous(), None if bias is None else bias.float()
    if not torch.backends.mkldnn.is_available():
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)
    return partial(_onednn, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)


def _onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if len(x) == 1:
        # A single row would take the matrix-vector path, which sums in another order.
        return _onednn(weight, bias, torch.cat([x, x]))[:1]
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


class ExpertWeights:
    """Gated MLPs, of which each token uses a few."""

    def __init__(self, gate_up: Tensor, down: Tensor, activation: Activation) -> None:
        self._gate_up = [Weight(weight, activation=activation) for weight in gate_up]
        self._down = [Weight(weight) for weight in down]

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, hidden] and [tokens, k] to [tokens, k, hidden]."""
        out = x.new_empty(*chosen.shape, x.shape[-1])
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, ranks = torch.where(chosen == expert)
            out[tokens, ranks] = self._down[expert](self._gate_up[expert](x[tokens]))
        return out
