"""CPU kernels, in Numba. One thread sums each output value, in a fixed order.

A function that takes tensors wraps a compiled one that takes flat arrays (see `simd.flat`).
"""

from abreast.engine.kernels.cpu.attention import attend, new_cache, tile_tokens
from abreast.engine.kernels.cpu.block import Block
from abreast.engine.kernels.cpu.convolution import convolve
from abreast.engine.kernels.cpu.drafts import accept_drafts, place_drafts
from abreast.engine.kernels.cpu.experts import ExpertWeights
from abreast.engine.kernels.cpu.gates import gated_norm, sigmoid_gate
from abreast.engine.kernels.cpu.matmul import Weight, has_bfloat16, instructions
from abreast.engine.kernels.cpu.ngrams import count_ngrams
from abreast.engine.kernels.cpu.recurrence import recur
from abreast.engine.kernels.cpu.rotary import rotate_and_store
from abreast.engine.kernels.cpu.router import Router
from abreast.engine.kernels.cpu.rowwise import activate, rms_norm
from abreast.engine.kernels.cpu.sampling import draw, logprobs

SEGMENT = None  # unlike on a GPU, a long context is never split among workers

__all__ = [
    "SEGMENT",
    "Block",
    "ExpertWeights",
    "Router",
    "Weight",
    "accept_drafts",
    "activate",
    "attend",
    "convolve",
    "count_ngrams",
    "draw",
    "gated_norm",
    "has_bfloat16",
    "instructions",
    "logprobs",
    "new_cache",
    "place_drafts",
    "recur",
    "rms_norm",
    "rotate_and_store",
    "sigmoid_gate",
    "tile_tokens",
]
