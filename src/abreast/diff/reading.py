"""One reply as the referee reads it: for each token, how far it lies below the best one."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from abreast.diff import limits
from abreast.diff.result import Margins
from abreast.diff.sides import Answer
from abreast.model import Request

if TYPE_CHECKING:
    from abreast.engine.referee import Candidates, Dropped, Referee

LONGEST = 512  # tokens read of a reply
_REPAIRS = 3
_LONGEST_STOP = 16

Penalties = tuple[float, float, float]  # repetition, presence, frequency


@dataclass(eq=False)
class Reading:
    answer: Answer
    prompt: list[int]
    candidates: "Candidates"
    ends: frozenset[int]
    retokenized: bool
    near_tie: float

    @property
    def tokens(self) -> list[int]:
        return list(self.candidates.ids[:, -1].tolist())

    @property
    def asked(self) -> Penalties:
        sampling = self.answer.sampling
        return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty

    @cached_property
    def margins(self) -> NDArray[Any]:
        return self.margins_with(self.asked)

    @cached_property
    def wide(self) -> list[int]:
        """The positions of the tokens that rounding does not account for."""
        return list(np.flatnonzero(self.margins > self.near_tie).tolist())

    def best(self, position: int) -> int:
        return int(self.candidates.ids[position, self._scores(self.asked)[position].argmax()])

    def margins_with(self, penalties: Penalties) -> NDArray[Any]:
        scores = self._scores(penalties)
        return np.asarray(scores.max(1) - scores[:, -1])

    def _scores(self, penalties: Penalties) -> NDArray[Any]:
        repetition, presence, frequency = penalties
        logits, (uses, seen) = self.candidates.logits, self._history
        damped = np.where(logits > 0, logits / repetition, logits * repetition)
        scores = np.where(seen, damped, logits) - frequency * uses - presence * (uses > 0)
        sampling = self.answer.sampling
        # Some engines ignore the end token by ruling it out.
        banned = len(scores) if sampling.ignore_eos else sampling.min_tokens
        is_end = np.isin(self.candidates.ids[:banned, :-1], list(self.ends))
        scores[:banned, :-1][is_end] = -np.inf
        return np.asarray(scores)

    @cached_property
    def _history(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """How often each candidate is in the reply so far, and whether it is in the context."""
        ids = self.candidates.ids
        earlier = np.tri(len(ids), k=-1, dtype=bool)[:, None]
        uses = ((ids[..., None] == ids[:, -1]) & earlier).sum(2)
        return uses, (uses > 0) | np.isin(ids, self.prompt)


def reply_tokens(referee: "Referee", answer: Answer) -> tuple[list[int], bool]:
    """The reply's tokens with the one that ended it, and whether they had to be made from text."""
    result, sampling = answer.result, answer.sampling
    tokens = _recorded_ids(referee, answer)
    retokenized = tokens is None
    # By itself: not at a stop that was asked for, nor at a character that the text has lost.
    ended = result.finish_reason == "stop" and not (sampling.stop or sampling.stop_token_ids)
    if tokens is None:
        text, lost, _ = answer.text.partition("\ufffd")
        ended &= not lost
        tokens = referee.encode(text)[: None if ended else -1]  # the last may be half a token
    if ended and referee.eos and not referee.eos.intersection(tokens[-1:]):
        tokens = [*tokens, min(referee.eos)]
    return tokens[:LONGEST], retokenized


def read(
    referee: "Referee",
    answer: Answer,
    near_tie: float,
    request: Request | None = None,
    prompt: list[int] | None = None,
    dropped: "Dropped | None" = None,
) -> Reading | None:
    """None if the reply is empty. The last three say what the engine may have seen instead."""
    request = request or answer.request()
    prompt = prompt or referee.prompt_ids(request)
    tokens, retokenized = reply_tokens(referee, answer)
    for repairs in range(_REPAIRS + 1):
        if not tokens:
            break
        candidates = referee.read(request, tokens, prompt, dropped)
        reading = Reading(answer, prompt, candidates, referee.eos, retokenized, near_tie)
        other = _other_split(referee, reading) if retokenized else None
        if other is None:
            return reading
        position, tokens = other
        tokens = tokens[: position + 1 if repairs == _REPAIRS - 1 else LONGEST]
    return None


def summarize(readings: list[Reading]) -> Margins:
    margins = np.concatenate([np.zeros(0), *(reading.margins for reading in readings)])
    in_text = sum(len(reading.margins) for reading in readings if reading.retokenized)
    expected = limits.WIDE * (len(margins) - in_text) + limits.WIDE_IN_TEXT * in_text
    return Margins(
        tokens=len(margins),
        mean=float(margins.mean()) if len(margins) else 0.0,
        worst=float(margins.max(initial=0)),
        wide=sum(len(reading.wide) for reading in readings),
        allowed=limits.allowed(len(margins), expected / len(margins)) if len(margins) else 0,
        retokenized=in_text > 0,
    )


def _recorded_ids(referee: "Referee", answer: Answer) -> list[int] | None:
    """The ids, if they spell the text in the referee's vocabulary."""
    ids, sampling = answer.result.token_ids, answer.sampling
    if not ids or not 0 <= min(ids) <= max(ids) < referee.vocabulary_size:
        return None
    pieces = list(map(referee.vocabulary.lookup(sampling.skip_special_tokens), ids))
    text = answer.text.replace("\ufffd", "").strip()

    def spelled(count: int) -> str:
        return b"".join(pieces[:count]).decode(errors="ignore").replace("\ufffd", "").strip()

    if sampling.stop or ids[-1] in referee.eos.union(sampling.stop_token_ids):
        return ids if spelled(len(ids)).startswith(text) else None
    # Ids beyond the text are those of a stop that nobody asked for.
    counts = range(len(ids), max(-1, len(ids) - _LONGEST_STOP), -1)
    return next((ids[:count] for count in counts if spelled(count) == text), None)


def _other_split(referee: "Referee", reading: Reading) -> tuple[int, list[int]] | None:
    """A margin is no evidence where the referee's own choice spells the same text.

    Gives that position, and the tokens to read instead: with the referee's choice if it is a clear
    one, and else only those before it, since either may have been the engine's.
    """
    spell = referee.vocabulary.lookup(reading.answer.sampling.skip_special_tokens)
    tokens = reading.tokens
    ending = tokens[-1:] if tokens[-1] in referee.eos else []
    for position in np.flatnonzero(reading.margins).tolist():
        if (best := reading.best(position)) in referee.eos:
            continue
        rest = b"".join(map(spell, tokens[position : len(tokens) - len(ending)]))
        piece = spell(best)
        if position == 0 and not rest[:1].isspace():  # servers strip a reply's first spaces
            piece = piece.lstrip()
        if rest.startswith(piece) and position in reading.wide:
            after = referee.encode(rest[len(piece) :].decode(errors="ignore"))
            return position, [*tokens[:position], best, *after, *ending]
        if rest.startswith(piece) or (piece.startswith(rest) and not ending):
            return position, tokens[:position]
    return None
