"""Turns a step's logits into tokens and logprobs, on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import Placement
from abreast.engine.kernels.transfer import upload
from abreast.engine.outputs.grammar_masks import GrammarMasks
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.outputs.sampler import Sampler
from abreast.engine.outputs.tempered import tempered
from abreast.engine.outputs.token_buffers import TokenBuffers
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.scheduling.plan import Integers, StepPlan


class StepTokens(NamedTuple):
    """The new tokens of the sequences that yield one.

    The depth counts the steps of a burst, or a sequence's rows in a step with a DraftPlan.
    """

    results: list[Tensor]  # ids and, if any were asked for, logprobs: [depth, sequences, 1 + top]
    sizes: Tensor | None = None  # with a DraftPlan, [2, sequences]: the rows kept, and computed


class TokenDrawer:
    """`runner` is None for a model that is not batched, which has neither bursts nor drafts."""

    def __init__(
        self,
        sampler: Sampler,
        grammars: GrammarMasks,
        buffers: TokenBuffers,
        runner: PagedRunner | None,
    ) -> None:
        self._sampler, self._grammars = sampler, grammars
        self._buffers, self._runner = buffers, runner

    def draw(self, logits: Tensor, plan: StepPlan, slots: Integers, at: Integers) -> StepTokens:
        """Draw the tokens of the plan's steps, running all but the first.

        `slots` and `at` are from `plan.yielding`. The sampler must have the first step's masks.
        """
        if plan.drafts and self._runner:
            return self._draw_and_accept(
                logits[: len(slots) + plan.drafted], slots, at, self._runner
            )
        steps: list[tuple[Tensor, ...]] = []
        for draw in self._sampler.draws(slots, at, plan.steps):
            if steps and self._runner:
                logits = self._runner.advance()
                self._sampler.allow(self._grammars.wait())
            logits = logits[: len(slots)]
            tokens = draw(logits)
            self._grammars.follow(slots, tokens)
            steps.append(self._with_logprobs(logits, tokens, slots))
        return StepTokens([torch.stack(part) for part in zip(*steps, strict=True)])

    def _draw_and_accept(
        self, logits: Tensor, slots: Integers, at: Integers, runner: PagedRunner
    ) -> StepTokens:
        placement, drafts = runner.placement, runner.drafts.tokens
        tokens, state = self._sampler.draw_with_drafts(logits, slots, at, placement, drafts)
        accept = kernels_for(logits.device).accept_drafts
        rows, sizes = accept(tokens, placement, len(slots), state, runner.accepted)
        of_rows = self._with_logprobs(logits, tokens, slots, placement[Placement.OWNERS])
        results = [part[rows] for part in of_rows]
        self._grammars.follow(slots, results[0][0, :, 0])  # a sequence with a grammar has no draft
        return StepTokens(results, sizes)

    def _with_logprobs(
        self, logits: Tensor, tokens: Tensor, slots: Integers, owners: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        if (top := int(self._buffers.tops[slots].max(initial=-1))) < 0:
            return (tokens[:, None],)
        logits = tempered(logits, self._buffers.temperatures[slots], owners)
        return tuple(kernels_for(logits.device).logprobs(logits, tokens, top))


def prompt_logprobs(logits: Tensor, scored: list[tuple[ReplyBuilder, range]]) -> list[Tensor]:
    """Ids and logprobs of the prompt tokens after some positions, from their rows of logits."""
    ids = [token for one, at in scored for token in one.sequence.ids[at.start + 1 : at.stop + 1]]
    top = max(reply.sampling.prompt_logprobs or 0 for reply, _ in scored)
    following = upload(np.array(ids, np.int32), logits.device)
    return list(kernels_for(logits.device).logprobs(logits[: len(ids)], following, top))
