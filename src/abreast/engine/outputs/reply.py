"""One request's output: when it stops, and the chunks that carry it."""

import random

import numpy as np
from numpy.typing import NDArray

from abreast.engine.outputs.detokenizer import Detokenizer
from abreast.engine.outputs.grammar import Grammar
from abreast.engine.outputs.logprobs import records
from abreast.engine.scheduling.sequence import Prompt, Sequence
from abreast.engine.vocabulary import Vocabulary
from abreast.errors import RequestError
from abreast.model import Chunk, FinishReason, Logprob, Request


class ReplyBuilder:
    """Takes a request's tokens as they are drawn, applies its stop rules, and makes chunks."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        context: int,
        vocabulary: Vocabulary,
        eos: frozenset[int],
        grammar: Grammar | None,
    ) -> None:
        self.request = request
        self.sampling = sampling = request.sampling
        self.grammar = grammar
        self.budget = _budget(len(prompt.ids), sampling.max_tokens, context)
        self.stop_ids = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else eos)
        self._end_ids = self.stop_ids | {-1}
        self.count = 0  # output tokens so far
        self.finish_reason: FinishReason | None = None
        self.due = 0.0  # when the next chunk should leave
        self._text = Detokenizer(vocabulary.lookup(sampling.skip_special_tokens), sampling.stop)
        self._vocabulary = vocabulary
        self._prompt_logprobs: list[Logprob] = []
        self._unsent = Chunk()
        self._accepted = 0  # tokens that came from drafts
        self._prompt_described = False
        self._score = sampling.prompt_logprobs is not None and not request.generated
        # With no budget the prompt is still run, to score it, and the one token is dropped.
        limit = len(prompt.ids) + max(1, self.budget)
        score_from = request.prompt_logprobs_from if self._score else 0
        self.sequence = Sequence(prompt, limit, request.generated, score_from)
        # A grammar's mask for a drafted token would need the host within the step.
        self.sequence.takes_drafts &= not grammar
        if request.generated:
            self._replay(list(request.generated))

    def add_drawn(
        self, ids: NDArray[np.int32], logprobs: NDArray[np.float32], drafted: NDArray[np.bool_]
    ) -> list[int]:
        """Take new tokens, in the logprob kernel's layout. Returns those before the reply's end."""
        tokens = self._add(ids[:, 0].tolist())
        self._unsent.token_ids += tokens
        self._accepted += int(np.count_nonzero(drafted[: len(tokens)]))
        if (top := self.sampling.logprobs) is not None:
            kept = len(tokens)
            self._unsent.logprobs += records(ids[:kept], logprobs[:kept], top, self._vocabulary)
        return tokens

    def add_prompt_logprobs(self, ids: NDArray[np.int32], logprobs: NDArray[np.float32]) -> None:
        top = self.sampling.prompt_logprobs or 0
        self._prompt_logprobs += records(ids, logprobs, top, self._vocabulary)

    def next_chunk(self, now: float) -> Chunk:
        chunk, self._unsent = self._unsent, Chunk()
        if not self._prompt_described:
            self._describe_prompt(chunk)
        chunk.text = self._new_text()
        if self.finish_reason:
            chunk.finish_reason, chunk.completion_tokens = self.finish_reason, self.count
            chunk.accepted_tokens = self._accepted
        # The wait is random, or a whole batch would send in one step and delay the next.
        self.due = now + self.request.chunk_seconds * random.uniform(0.5, 1)
        return chunk

    def _add(self, tokens: list[int]) -> list[int]:
        """Apply the stop rules. Returns the tokens that belong to the reply."""
        start, before = self.count, self._tokens_before_end(tokens)
        end = tokens[before] if before < len(tokens) else None
        words = tokens[: min(before, self.budget - start)]
        stopped_after = self._text.push(words, max(0, self.sampling.min_tokens - start))
        self.count += stopped_after or len(words)
        if stopped_after:
            self.finish_reason = "stop"
        elif end is not None and end < 0:
            raise RequestError(
                "no token has a finite logit: the model overflowed (try another --dtype), "
                "or the sampling settings rule every token out"
            )
        elif tokens and self.count == self.budget:
            self.finish_reason = "length"
        elif end is not None:
            if self.grammar:
                self.grammar.raise_if_failed()
            self.count, self.finish_reason = self.count + 1, "stop"
        return tokens[: self.count - start]

    def _tokens_before_end(self, tokens: list[int]) -> int:
        """How many come before the first stop id, or the first -1, which stands for no token."""
        if self._end_ids.isdisjoint(tokens):
            return len(tokens)
        return next(at for at, token in enumerate(tokens) if token in self._end_ids)

    def _replay(self, generated: list[int]) -> None:
        if self.grammar:
            self.grammar.replay([token for token in generated if token not in self.stop_ids])
        if self._add(generated) != generated:
            raise RequestError("the tokens generated so far run past the end of the reply")
        self._new_text()

    def _new_text(self) -> str:
        return self._text.rest() if self.finish_reason else self._text.release()

    def _describe_prompt(self, chunk: Chunk) -> None:
        self._prompt_described = True
        prompt = self.sequence.prompt.ids
        chunk.prompt_tokens, chunk.cached_tokens = len(prompt), self.sequence.cached
        if self.request.return_prompt_token_ids:
            chunk.prompt_token_ids = prompt
            chunk.prompt_text = self._vocabulary.text(prompt)
        if self._score:
            chunk.prompt_logprobs = self._prompt_logprobs
        if self.budget < self.sampling.max_tokens:
            chunk.reduced_max_tokens = self.budget


def _budget(prompt: int, wanted: int, context: int) -> int:
    room = context - prompt
    if room < min(1, wanted):
        raise RequestError(
            f"the prompt has {prompt} tokens, which leaves no room in the context of {context}"
        )
    return min(wanted, room)
