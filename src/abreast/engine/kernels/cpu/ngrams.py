"""Counts n-grams, and drafts from them. `abreast.engine.speculation.ngrams` explains the method."""

from typing import Any

import numpy as np
from torch import Tensor

from abreast.engine.kernels.cpu.compiling import function
from abreast.engine.kernels.cpu.sampling import splitmix
from abreast.engine.kernels.draft_records import (
    COUNT_BITS,
    DOUBT,
    NGRAM_ORDERS,
    ONE_USE,
    TOKEN_BITS,
    Drafts,
    Ngrams,
)

_COUNT, _TOKEN, _THREE = 2**COUNT_BITS - 1, 2**TOKEN_BITS - 1, 2 ** (3 * TOKEN_BITS) - 1
_CHECK_AT = 2 * COUNT_BITS + TOKEN_BITS


def count_ngrams(
    ngrams: Ngrams, slots: Tensor, tokens: Tensor, counts: Tensor, drafts: Drafts | None = None
) -> None:
    """Add the first `counts` of `tokens` [depth, slots] to the slots. Then write their drafts."""
    table, contexts = ngrams.table.numpy(), ngrams.contexts.numpy()
    _learn(table, contexts, slots.numpy(), np.ascontiguousarray(tokens.numpy()), counts.numpy())
    if drafts:
        _draft(table, contexts, slots.numpy(), drafts.tokens.numpy(), drafts.chances.numpy())


@function
def _push(context: Any, token: int) -> None:
    context[2] = (context[2] << TOKEN_BITS | context[1] >> 2 * TOKEN_BITS) & _THREE
    context[1] = (context[1] << TOKEN_BITS | token) & _THREE


@function
def _find(table: Any, context: Any, order: int) -> Any:
    """An n-gram's place and check, and then its token, votes and uses, which are 0 if it is new."""
    prompt, near, far = context
    start = splitmix(np.uint64(prompt + order + (far if order > 3 else 0)))
    key = np.int64(splitmix(start ^ np.uint64(near & (1 << TOKEN_BITS * min(order, 3)) - 1)))
    place, check = key & len(table) - 1, key >> _CHECK_AT
    entry = table[place] if table[place] >> _CHECK_AT == check else 0
    token, votes = entry >> 2 * COUNT_BITS & _TOKEN, entry >> COUNT_BITS & _COUNT
    return place, check, token, votes, entry & _COUNT


@function
def _learn(table: Any, contexts: Any, slots: Any, tokens: Any, counts: Any) -> None:
    for column, slot in enumerate(slots):
        for drawn in tokens[: counts[column], column]:
            token = max(drawn, 0) & _TOKEN
            for order in NGRAM_ORDERS:
                place, check, best, votes, uses = _find(table, contexts[slot], order)
                votes, uses = votes - (votes >> 3), uses - (uses >> 3) + ONE_USE
                if best == token:
                    votes += ONE_USE
                elif votes > ONE_USE:
                    votes -= ONE_USE // 2
                else:
                    best, votes = token, ONE_USE
                table[place] = (
                    check << _CHECK_AT | (best << COUNT_BITS | votes) << COUNT_BITS | uses
                )
            _push(contexts[slot], token)


@function
def _guess(table: Any, context: Any) -> tuple[int, float]:
    tokens, shares, rest = np.empty(len(NGRAM_ORDERS), np.int64), np.empty(len(NGRAM_ORDERS)), 1.0
    for index, order in enumerate(NGRAM_ORDERS):
        _, _, tokens[index], votes, uses = _find(table, context, order)
        shares[index] = rest * votes / (uses + DOUBT)
        rest *= DOUBT / (uses + DOUBT)
    best, chance = 0, 0.0
    for token in tokens:
        total = 0.0
        for index in range(len(tokens)):
            total += shares[index] if tokens[index] == token else 0
        if total > chance:
            best, chance = int(token), total
    return best, chance


@function
def _draft(table: Any, contexts: Any, slots: Any, tokens: Any, chances: Any) -> None:
    for slot in slots:
        context, so_far = contexts[slot].copy(), 1.0
        for depth in range(tokens.shape[1]):
            token, chance = _guess(table, context)
            so_far *= chance
            tokens[slot, depth], chances[slot, depth] = token, so_far
            _push(context, token)
