"""Computes the running grammars' masks beside the forward pass, on threads of their own."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import llguidance
import torch
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par
from torch import Tensor

from abreast.engine.kernels.transfer import Event, download
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.scheduling.plan import Integers

Masks = tuple[list[int], Tensor]  # slots, and a row on the host for each, with a bit for each token


class GrammarMasks:
    """One thread waits for each step's tokens, and has llguidance's pool work on them at once.

    Meanwhile the step thread launches the next forward pass.
    """

    def __init__(self, threads: int, pin: bool) -> None:
        self.running: dict[int, ReplyBuilder] = {}  # by slot; these have a grammar
        self._threads, self._pin = threads, pin
        self._follower = ThreadPoolExecutor(1, "abreast-grammars")
        self._next: Future[Masks | None] | None = None

    @cached_property
    def _pool(self) -> Any:
        return llguidance.LLExecutor(self._threads)

    def start(self, replies: list[ReplyBuilder]) -> Masks | None:
        """Take on the replies that have a grammar, and return their first masks."""
        starting = {reply.sequence.slot: reply for reply in replies if reply.grammar}
        self.running |= starting
        return self._masks({slot: reply.grammar for slot, reply in starting.items()})

    def follow(self, slots: Integers, tokens: Tensor) -> None:
        """Have the grammars take a step's tokens, one for each slot, once they are drawn."""
        if self.running:
            on_host, done = download(tokens), Event(tokens.device)
            self._next = self._follower.submit(
                self._advance, dict(self.running), slots, on_host, done
            )

    def wait(self) -> Masks | None:
        """The masks that follow the last step. No grammar is in use once this returns."""
        job, self._next = self._next, None
        return job.result() if job else None

    def _advance(
        self, replies: dict[int, ReplyBuilder], slots: Integers, tokens: Tensor, done: Event
    ) -> Masks | None:
        done.wait()
        grammars, drawn = {}, []
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            if (reply := replies.get(slot)) and (grammar := reply.grammar):
                # The step thread reads an ended grammar's state, so it is not touched again.
                grammar.ended |= token < 0 or token in reply.stop_ids
                if not grammar.ended:
                    grammars[slot] = grammar
                    drawn.append((grammar.matcher, token))
        if drawn:
            consume_token_par(self._pool, drawn)
        return self._masks(grammars)

    def _masks(self, grammars: dict[int, Any]) -> Masks | None:
        if not grammars:
            return None
        words = next(iter(grammars.values())).words
        masks = torch.empty(len(grammars), words, dtype=torch.int32, pin_memory=self._pin)
        rows = [(grammar.matcher, row) for row, grammar in enumerate(grammars.values())]
        fill_next_token_bitmask_par(self._pool, rows, masks.numpy())
        return list(grammars), masks
