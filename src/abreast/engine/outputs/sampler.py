"""Chooses the next tokens on the device, without waiting for it.

Each token gets noise hashed from the request's seed, the output position and the token's id,
and the token with the best ratio of probability to noise wins (the Gumbel-max trick). So a draw
needs no state, and is the same in any batch. Top-p needs no sort either: if the winner lies
outside the nucleus, the draw is repeated among the likelier tokens, with the same noise.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import Placement
from abreast.engine.kernels.records import DRAW, SlotTokens
from abreast.engine.kernels.transfer import upload
from abreast.engine.outputs.logit_bias import Bias, biased, to_bias
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.scheduling.plan import Integers
from abreast.engine.scheduling.sequence import Sequence

_COLDEST = 1e-5  # a lower temperature is greedy, and its inverse could overflow
_WORDS = DRAW.itemsize // 4
_POSITION_AND_DRAFTED = slice(2, 4)  # these words of a DRAW record


class Sampler:
    """Keeps each slot's settings in arrays, and its penalty counts and mask on the device."""

    def __init__(self, latest: Tensor, vocabulary: int) -> None:
        """`latest` is where the runner reads the token last drawn for each slot."""
        self._device = latest.device
        self._vocabulary = vocabulary
        self._state = SlotTokens(latest)
        self._settings = np.zeros(len(latest), DRAW)
        self._prompt_tokens = np.zeros(len(latest), np.intp)
        self._biases: dict[int, Bias] = {}  # by slot, until another sequence takes that slot

    def start(self, replies: list[ReplyBuilder]) -> None:
        """Set up the slots of sequences whose prefill ends in this step."""
        for reply in replies:
            self._read_settings(reply)
        slots = [reply.sequence.slot for reply in replies]
        seeds = np.array([reply.sampling.seed for reply in replies], np.int64)
        self._settings["seed"][slots] = _splitmix(seeds.view(np.uint64))
        penalised = self._settings["penalised"][slots]
        if penalised.any():
            pairs = zip(replies, penalised, strict=True)
            self._count_history([reply.sequence for reply, counts in pairs if counts])
        if early := [reply for reply in replies if reply.count < reply.sampling.min_tokens]:
            masks = np.stack([self._mask_without(reply.stop_ids) for reply in early])
            self.allow(([reply.sequence.slot for reply in early], upload(masks, self._device)))

    def allow(self, masks: tuple[list[int], Tensor] | None) -> None:
        """Set the tokens that some slots may draw: a bit for each, in rows of int32."""
        if masks is None:
            return
        (slots, rows), words = masks, -(-self._vocabulary // 32)
        if self._state.allowed is None:
            self._state.allowed = self._state.latest.new_zeros(len(self._settings), words)
        self._state.allowed[self._upload(slots)] = rows.to(self._device, non_blocking=True)[
            :, :words
        ]

    def draws(
        self, slots: Integers, positions: Integers, steps: int
    ) -> list[Callable[[Tensor], Tensor]]:
        """For each step, a function from its logits to a token for each slot, or -1 for none.

        `positions` are those of the tokens whose logits the first step has.
        """
        how, state = self._records(slots, positions, steps)
        return [partial(self._draw, slots=slots, how=step, state=state) for step in how]

    def draw_with_drafts(
        self,
        logits: Tensor,
        slots: Integers,
        positions: Integers,
        placement: Tensor,
        drafts: Tensor,
    ) -> tuple[Tensor, SlotTokens]:
        """A token for each row of a placement, and the state that accepting them must update."""
        [how], state = self._records(slots, positions, 1)
        owners, state = placement[Placement.OWNERS], replace(state, drafts=drafts)
        how = how.view(-1, _WORDS).index_select(0, owners)
        how[:, _POSITION_AND_DRAFTED] += placement[Placement.OFFSETS :].T
        return self._draw(logits, slots, how.view(-1), state, owners), state

    def _records(
        self, slots: Integers, positions: Integers, steps: int
    ) -> tuple[Tensor, SlotTokens]:
        """Each step's DRAW records, and those parts of the state that they use."""
        how = np.repeat(self._settings[slots][None], steps, axis=0)
        how["position"] = positions + 1 - self._prompt_tokens[slots] + np.arange(steps)[:, None]
        state = SlotTokens(
            self._state.latest,
            self._state.seen if how["penalised"].any() else None,
            self._state.allowed if (how["position"] < how["masked_until"]).any() else None,
        )
        return upload(how.view(np.int32), self._device), state

    def _draw(
        self,
        logits: Tensor,
        slots: Integers,
        how: Tensor,
        state: SlotTokens,
        owners: Tensor | None = None,
    ) -> Tensor:
        places = np.flatnonzero(np.isin(slots, list(self._biases))) if self._biases else ()
        if biases := {int(place): self._biases[int(slots[place])] for place in places}:
            logits = biased(logits, biases, len(slots), owners)
        tokens: Tensor = kernels_for(self._device).draw(logits, how, state)
        return tokens

    def _read_settings(self, reply: ReplyBuilder) -> None:
        slot, sampling = reply.sequence.slot, reply.sampling
        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0
        top_k = sampling.top_k if temperature and sampling.top_k < self._vocabulary else 0
        shape = temperature, sampling.top_p, sampling.min_p, top_k
        masked = reply.budget + 1 if reply.grammar else min(sampling.min_tokens, reply.budget + 1)
        self._settings[slot] = (0, 0, 0, slot, masked, penalties != (1, 0, 0), *penalties, *shape)
        self._prompt_tokens[slot] = len(reply.sequence.prompt.ids)
        if sampling.logit_bias:
            self._biases[slot] = to_bias(sampling.logit_bias)
        elif self._biases:
            self._biases.pop(slot, None)

    def _count_history(self, sequences: list[Sequence]) -> None:
        """Fill their rows of `seen`: 1 for a token of the prompt, plus 2 for each use as output."""
        if self._state.seen is None:
            self._state.seen = self._state.latest.new_empty(len(self._settings), self._vocabulary)
        places = []
        for sequence in sequences:
            prompt = sequence.prompt.ids
            tokens = np.array([*set(prompt), *sequence.ids[len(prompt) :] * 2])
            known = tokens[tokens < self._vocabulary]  # an image's token may lie outside
            places.append(sequence.slot * self._vocabulary + known)
        where = upload(np.concatenate(places), self._device)
        self._state.seen.index_fill_(0, self._upload([one.slot for one in sequences]), 0)
        self._state.seen.view(-1).index_add_(0, where, torch.ones_like(where, dtype=torch.int32))

    def _mask_without(self, tokens: Collection[int]) -> NDArray[np.int32]:
        allowed = np.ones(-(-self._vocabulary // 32) * 32, bool)
        allowed[[token for token in tokens if token < self._vocabulary]] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def _upload(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _splitmix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
