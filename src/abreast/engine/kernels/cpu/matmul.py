"""Matrix products through oneDNN, on weights that are packed once."""

from functools import cache

import torch
from torch import Tensor

from abreast.engine.kernels.cpu.rows import activate
from abreast.engine.kernels.records import Activation

_TYPICAL_ROWS = 32  # oneDNN chooses the packed layout for this many


@cache
def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Emulated, it is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Weight:
    """A linear layer. With an activation, its rows are a gate's followed by an up projection's."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> None:
        self._dtype = weight.dtype if has_bfloat16() else torch.float32
        self._bias = None if bias is None else bias.to(self._dtype)
        self._activation = activation
        self._weight = weight.to(self._dtype).contiguous()
        if torch.backends.mkldnn.is_available():
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        # A single row would take oneDNN's matrix-vector path, which sums in another order.
        out = self._multiply(rows) if len(rows) > 1 else self._multiply(rows.repeat(2, 1))[:1]
        out = out.to(x.dtype).view(*x.shape[:-1], -1)
        if self._activation:
            return activate(out, self._activation, gated=True)
        return out if residual is None else out.add_(residual)

    def _multiply(self, rows: Tensor) -> Tensor:
        if not self._weight.is_mkldnn:
            return torch.nn.functional.linear(rows, self._weight, self._bias)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._weight, self._bias, "none", [], ""
        )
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
