"""What the kernels of state layers are given, on either device.

A sequence's state is kept at the last multiple of PAGE tokens, beside its latest inputs. Each step
computes the open page again from those. So a token gets the same arithmetic however its sequence
is cut into steps, and tokens of the open page can be taken back by computing them anew.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Convolution(NamedTuple):
    """A causal convolution of each channel over up to four tokens. Its tensors are float32."""

    weight: Tensor  # [taps, channels], the oldest token first
    bias: Tensor  # [channels]
    activated: int  # the first so many channels go through SiLU


class Recurrence(NamedTuple):
    """Gated linear attention: Mamba-2 or, with `delta`, the gated delta rule.

    A token's row holds queries, keys and values, then a time step for each head, and then with
    `delta` a write gate for each head. The tensors are float32, with a value for each head.

        step  = clamp(softplus(row's step + step_bias), *step_limits)
        state = exp(rate * step) * state
        state += step * key (x) value                                 in Mamba-2
        state += sigmoid(gate) * key (x) (value - key @ state)        with `delta`
        output = query @ state + skip * value

    With `delta`, keys are scaled to length 1, and queries to length key_size ** -0.5.
    """

    heads: int
    key_heads: int  # each serves a group of neighbouring heads
    key_size: int
    value_size: int
    starts: tuple[int, int, int, int]  # in a row: of queries, keys, values and time steps
    delta: bool
    step_limits: tuple[float, float]
    rate: Tensor
    step_bias: Tensor
    skip: Tensor


class GatedNorm(NamedTuple):
    """x * silu(gate) * weight, over the RMS of each group of x. With `gate_first`, of x gated."""

    weight: Tensor  # [channels] float32
    eps: float
    group: int
    gate_first: bool


class LayerState(NamedTuple):
    inputs: Tensor  # [slots, history, channels]; a position's row is position % history
    matrices: Tensor  # [slots, heads * key_size * value_size] float32, in the kernel's own order


@dataclass(frozen=True, eq=False)
class Parts:
    """Each sequence's part of a packed batch, and the pages that it touches. All are int32."""

    first_tokens: Tensor  # [parts]
    sizes: Tensor  # [parts] 0 for padding
    first_pages: Tensor  # [parts] counted among the batch's pages
    owners: Tensor  # [pages] the part; a page past the end of its part is padding
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    one_page: bool = False  # if set, each part lies within one page


L2_EPSILON = 1e-6  # added to the squared length of a query or key, as in transformers
