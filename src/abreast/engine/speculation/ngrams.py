"""Drafts from the n-grams of a prompt and of all its replies on this replica.

One hash table of fixed size, on the device, holds an entry for each n-gram of each prompt: the
token that has lately followed it most, that token's votes, and the n-gram's uses. A new n-gram
overwrites whatever had its place. To guess, each order gives its token a share of the chance,
longest n-gram first, and leaves the rest to the shorter ones (Witten-Bell smoothing).
"""

from collections import OrderedDict

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import NGRAM_ORDERS, TOKEN_BITS, Drafts, Ngrams
from abreast.engine.kernels.transfer import upload
from abreast.engine.scheduling.sequence import Sequence

_MOST_ENTRIES = {"cpu": 2**20, "cuda": 2**24}  # of 8 bytes
_CONTEXT = max(NGRAM_ORDERS)
_RUN = 16  # a prompt is counted in runs of so many tokens, all at once


class NgramDrafter:
    """A Drafter whose table is large enough for the tokens that the KV cache holds."""

    def __init__(
        self, slots: int, cache_tokens: int, vocabulary: int, device: torch.device
    ) -> None:
        entries = 1 << (len(NGRAM_ORDERS) * cache_tokens).bit_length()
        table = torch.zeros(
            min(entries, _MOST_ENTRIES[device.type]), dtype=torch.int64, device=device
        )
        self._ngrams = Ngrams(table, table.new_zeros(slots, 3))
        self._vocabulary, self._device = vocabulary, device
        self._counted: OrderedDict[int, None] = OrderedDict()  # the latest prompts, by their hash

    def start(self, sequences: list[Sequence]) -> None:
        prompts = [hash(tuple(sequence.prompt.ids)) for sequence in sequences]
        pairs = zip(prompts, sequences, strict=True)
        if new := [
            (prompt, one.ids) for prompt, one in pairs if one.takes_drafts and self._is_new(prompt)
        ]:
            self._count(new)
        ends = np.array([([0] * _CONTEXT + one.ids[-_CONTEXT:])[-_CONTEXT:] for one in sequences])
        slots = upload(np.array([one.slot for one in sequences]), self._device)
        self._ngrams.contexts[slots] = upload(_contexts(prompts, self._known(ends)), self._device)

    def propose(self, slots: Tensor, tokens: Tensor, counts: Tensor, drafts: Drafts) -> None:
        kernels_for(self._device).count_ngrams(self._ngrams, slots, tokens, counts, drafts)

    def _is_new(self, prompt: int) -> bool:
        """Whether a prompt has yet to be counted. Its other samples must not count it again."""
        if prompt in self._counted:
            return False
        self._counted[prompt] = None
        if len(self._counted) > len(self._ngrams.contexts):
            self._counted.popitem(last=False)
        return True

    def _count(self, prompts: list[tuple[int, list[int]]]) -> None:
        """Count sequences' tokens. Each run takes a slot in a set of contexts made for it."""
        hashes, counts, runs = [], [], []
        for prompt, ids in prompts:
            padded = np.zeros(_CONTEXT + len(ids) + -len(ids) % _RUN, np.int32)
            padded[_CONTEXT : _CONTEXT + len(ids)] = ids
            runs.append(sliding_window_view(padded, _CONTEXT + _RUN)[::_RUN])
            counts += [min(_RUN, left) for left in range(len(ids), 0, -_RUN)]
            hashes += [prompt] * len(runs[-1])
        windows = self._known(np.concatenate(runs))
        contexts = upload(_contexts(hashes, windows[:, :_CONTEXT]), self._device)
        columns = np.vstack(
            [np.arange(len(counts)), counts, windows[:, _CONTEXT:].T], dtype=np.int32
        )
        rows = upload(np.ascontiguousarray(columns), self._device)
        ngrams = Ngrams(self._ngrams.table, contexts)
        kernels_for(self._device).count_ngrams(ngrams, rows[0], rows[2:], rows[1])

    def _known(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """An image's placeholder may lie outside the vocabulary, and must never be drafted."""
        return np.where(tokens < self._vocabulary, tokens, 0)


def _contexts(prompts: list[int], tokens: NDArray[np.int32]) -> NDArray[np.int64]:
    """Rows of `Ngrams.contexts`, from each one's last six tokens, oldest first."""
    far, near = (tokens.reshape(-1, 2, 3) << TOKEN_BITS * np.array([2, 1, 0])).sum(2).T
    return np.stack([prompts, near, far], axis=1)
