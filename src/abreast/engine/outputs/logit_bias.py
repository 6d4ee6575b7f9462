"""Adds requests' `logit_bias` to their rows of logits, on the device."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.transfer import upload

Bias = tuple[NDArray[np.int64], NDArray[np.float32]]
"""One request's tokens, and what is added to the logit of each."""


def to_bias(logit_bias: dict[int, float]) -> Bias:
    return np.array(list(logit_bias), np.int64), np.array(list(logit_bias.values()), np.float32)


def biased(
    logits: Tensor, biases: dict[int, Bias], sequences: int, owners: Tensor | None
) -> Tensor:
    """A float32 copy with the biases of some sequences added. `owners` has each row's sequence.

    So no sum is rounded to the model's dtype, and logprobs stay the model's own. Other sequences
    get zeros added, and draw as they would alone.
    """
    shape = 1 + len(biases), max(len(tokens) for tokens, _ in biases.values())
    tokens, values = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    for row, (some, amounts) in enumerate(biases.values(), 1):
        tokens[row, : len(some)], values[row, : len(some)] = some, amounts
    chosen = np.zeros(sequences, np.int64)
    chosen[list(biases)] = np.arange(1, len(tokens))
    rows = upload(chosen, logits.device)
    rows = rows if owners is None else rows[owners]
    places, added = (upload(part, logits.device)[rows] for part in (tokens, values))
    return logits.to(added.dtype, copy=True).scatter_add_(1, places, added)
