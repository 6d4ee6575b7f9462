"""A whole decoder layer on arrays.

A layer's weights push all other code out of the processor's caches. So each call into torch
between two kernels runs cold, and together they would take a fifth of a step.
"""

from torch import Tensor

from abreast.engine.kernels.cpu.attention import attend_rows, flat_cache
from abreast.engine.kernels.cpu.matmul import Weight
from abreast.engine.kernels.cpu.rotary import rotate_rows
from abreast.engine.kernels.cpu.rows import flat_norm, norm_rows
from abreast.engine.kernels.cpu.simd import flat, shaped
from abreast.engine.kernels.records import LayerCache, Layout, Norm


class Block:
    def __init__(self, weights: list[Weight], norms: list[Norm]) -> None:
        """Each in order of use, except that the norms of queries and keys, if any, come last."""
        self._qkv, self._out, self._gate_up, self._down = weights
        self._attention_norm, self._mlp_norm, *self._head_norms = map(flat_norm, norms)

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, layout: Layout
    ) -> Tensor:
        hidden, pages = flat(x.contiguous()), flat_cache(cache)
        qkv = self._qkv.apply(norm_rows(hidden, self._attention_norm))
        rotate_rows(qkv, cos, sin, self._head_norms, pages, layout)
        hidden = self._out.apply(attend_rows(qkv, pages, layout), hidden)
        gated = self._gate_up.apply(norm_rows(hidden, self._mlp_norm))
        return shaped(self._down.apply(gated, hidden), *x.shape)
