"""Compiles the CPU kernels that no probe runs, so that the first request does not wait for them."""

import numpy as np
import torch

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import LONGEST_DRAFT, Drafts, Ngrams
from abreast.engine.kernels.records import DRAW, SlotTokens


def compile_cpu_sampling() -> None:
    kernels, logits = kernels_for(torch.device("cpu")), torch.zeros(1, 1)
    zero, how = torch.zeros(1, dtype=torch.int32), np.zeros(1, DRAW).view(np.int32)
    kernels.logprobs(logits, kernels.draw(logits, torch.from_numpy(how), SlotTokens(zero)), 0)
    ngrams = Ngrams(torch.zeros(1, dtype=torch.int64), torch.zeros(1, 3, dtype=torch.int64))
    drafts = Drafts(zero.new_zeros(1, LONGEST_DRAFT), logits.new_zeros(1, LONGEST_DRAFT))
    kernels.count_ngrams(ngrams, zero, zero[None], zero, drafts)
