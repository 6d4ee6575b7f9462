"""Makes an engine draft on most steps, with guesses that a test controls."""

import random

import torch

from abreast.engine.kernels.draft_records import LONGEST_DRAFT

RIGHT, WRONG, RANDOM = 1.0, 0.0, 0.7  # the share of drafted tokens that are right


def stepper_of(engine):
    return engine._steps._live.stepper


class ScriptedDrafter:
    """Knows each reply's tokens by its seed, and gives every guess a random chance."""

    def __init__(self, engine, tokens_by_seed, share):
        self._replies, self._expected = stepper_of(engine)._replies, tokens_by_seed
        self._share, self._vocabulary = share, engine._loaded.checkpoint.vocabulary_size
        latest, longest = engine._loaded.runner.latest, max(map(len, tokens_by_seed.values()))
        self._scripts = latest.new_zeros(len(latest), longest + 64)
        self._at = latest.new_zeros(len(latest))
        self._random = torch.Generator(latest.device).manual_seed(0)

    def start(self, sequences):
        for sequence in sequences:
            tokens = self._expected[self._replies[sequence].sampling.seed]
            self._scripts[sequence.slot, : len(tokens)] = torch.tensor(tokens)
            self._at[sequence.slot] = len(sequence.ids) - len(sequence.prompt.ids)

    def propose(self, slots, tokens, counts, drafts):
        self._at[slots] += counts
        places = self._at[slots, None] + torch.arange(LONGEST_DRAFT, device=slots.device)
        right = self._scripts[slots[:, None], places.clamp(max=self._scripts.shape[1] - 1)]
        luck, chances = torch.rand(2, *right.shape, generator=self._random, device=slots.device)
        drafts.tokens[slots] = (right + (luck >= self._share)) % self._vocabulary
        drafts.chances[slots] = chances.cumprod(1)


def force_drafts(engine, requests=(), replies=(), share=None):
    """Fill steps to random sizes. With a `share`, that much of the guesses is these replies'."""
    speculator, rng = stepper_of(engine)._speculator, random.Random(0)
    most = engine._loaded.limits.drafted_step_tokens
    speculator.budget.step_tokens = lambda sequences: rng.choice(
        [0, most, min(most, sequences + 1), min(most, 3 * sequences), min(most, 8 * sequences)]
    )
    if share is not None:
        pairs = zip(requests, replies, strict=True)
        tokens = {request.sampling.seed: reply.token_ids for request, reply in pairs}
        assert len(tokens) == len(requests)
        speculator.drafter = ScriptedDrafter(engine, tokens, share)
