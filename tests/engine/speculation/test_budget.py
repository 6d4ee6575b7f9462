"""The budget for drafts, on simulated steps whose costs it is not told."""

from functools import cache

import numpy as np

from abreast.engine.runners.cuda_graphs import BUCKETS
from abreast.engine.speculation.budget import DraftBudget

SIZES = [size for size in BUCKETS if size <= 1024]


def seconds(tokens, context):
    """As on a GPU: the weights are read once, and the KV cache once for all of a draft."""
    size = next(size for size in SIZES if size >= tokens)
    return (max(2.1, 1.3 + 0.0045 * size) + context * 1e-5) / 1000


@cache
def drafts(sequences, seed):
    """The chances of some drafts, and what the best 0, 1, 2, ... of their tokens gain."""
    chances = np.random.default_rng(seed).beta(0.8, 1, (sequences, 7)).cumprod(1, np.float32)
    return chances, np.append(0, np.sort(chances, None)[::-1].cumsum()).tolist()


def rate(sequences, length, budget=None, fill=0, honesty=1.0):
    """Tokens a second over 300 steps, which a budget fills, or else to a fixed size."""
    rng, tokens, total = np.random.default_rng(0), 0.0, 0.0
    for step in range(300):
        fill = budget.step_tokens(sequences) if budget else fill
        drafted = min(max(0, fill - sequences), 7 * sequences)
        chances, gains = drafts(sequences, step % 20)
        tokens += sequences + honesty * gains[drafted]
        total += (took := seconds(sequences + drafted, sequences * length))
        if budget:
            pause = 3.0 if step % 97 == 4 else 0.0  # as when a kernel compiles
            budget.note_step(sequences, drafted, took * rng.uniform(0.97, 1.03) + pause)
            budget.note_guesses(round(honesty * chances[:, 0].sum()), chances[:, 0].sum())
            budget.note_chances(chances)
    return tokens / total


def test_it_stays_close_to_the_best_fixed_size_as_the_batch_changes():
    budget, batches = DraftBudget(SIZES, 7, fresh=False), [(150, 500), (32, 8000), (1, 16_000)]
    for batch in [*batches, (500, 100), (250, 4000), (500, 4000), *batches]:
        best = max(rate(*batch, fill=size) for size in [0, *SIZES] if size <= 16 * batch[0])
        assert rate(*batch, budget) > 0.93 * best, batch


def test_a_drafter_that_is_always_wrong_costs_nothing():
    budget = DraftBudget(SIZES, 7, fresh=False)
    assert rate(256, 400, budget, honesty=0) == rate(256, 400, honesty=0)
