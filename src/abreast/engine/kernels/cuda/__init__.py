"""GPU kernels, in Triton. How a sum is split and ordered never depends on the batch size."""

from abreast.engine.kernels.cuda.attention import SEGMENT, attend, new_cache, tile_tokens
from abreast.engine.kernels.cuda.convolution import convolve
from abreast.engine.kernels.cuda.drafts import accept_drafts, place_drafts
from abreast.engine.kernels.cuda.experts import ExpertWeights
from abreast.engine.kernels.cuda.gates import gated_norm, sigmoid_gate
from abreast.engine.kernels.cuda.matmul import VisionWeight, Weight
from abreast.engine.kernels.cuda.ngrams import count_ngrams
from abreast.engine.kernels.cuda.recurrence import recur
from abreast.engine.kernels.cuda.router import Router
from abreast.engine.kernels.cuda.rowwise import activate, rms_norm, rotate, rotate_and_store
from abreast.engine.kernels.cuda.sampling import draw, logprobs
from abreast.engine.kernels.cuda.vision_attention import attend_within

__all__ = [
    "SEGMENT",
    "ExpertWeights",
    "Router",
    "VisionWeight",
    "Weight",
    "accept_drafts",
    "activate",
    "attend",
    "attend_within",
    "convolve",
    "count_ngrams",
    "draw",
    "gated_norm",
    "logprobs",
    "new_cache",
    "place_drafts",
    "recur",
    "rms_norm",
    "rotate",
    "rotate_and_store",
    "sigmoid_gate",
    "tile_tokens",
]
