"""What one step computes."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from abreast.engine.scheduling.page_allocator import PAGE, pages_for
from abreast.engine.scheduling.sequence import Sequence

Integers = NDArray[np.intp]


class Piece(Struct, frozen=True, gc=False):
    """The part of one sequence's prefill that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the end of the sequence, so it yields a token
    scores: range = range(0)  # positions whose logits score the prompt token after them

    @property
    def pages(self) -> int:
        """How many pages its tokens lie in."""
        return pages_for(self.end) - self.start // PAGE


class DraftPlan(Struct, frozen=True, gc=False):
    """Leaves it to the device where the decoding sequences stand, and how long their drafts are.

    The arrays have an entry for each of those sequences.
    """

    tokens: int  # that they may draft in all; 0 if only earlier drafts make their positions unknown
    counted: Integers  # the accepted tokens that the plan's `positions` include
    lasts: Integers  # the last position that each may compute


def _none() -> Integers:
    return np.empty(0, np.intp)


@dataclass
class StepPlan:
    """A step's tokens: one for each decoding sequence, their drafts, and then the pieces.

    Decoding sequences are only numbers in arrays, so that they cost no Python each. The input of
    each is the token last drawn for its slot, which the host may not have read yet.

    The step's logits come in this order: the decoding sequences with their drafts, the pieces that
    yield a token, and the positions that pieces score.
    """

    pieces: list[Piece] = field(default_factory=list)
    slots: Integers = field(default_factory=_none)  # of the decoding sequences
    positions: Integers = field(default_factory=_none)  # of their tokens
    drafts: DraftPlan | None = None
    steps: int = 1  # above 1 in a burst: the same sequences decode so many times, with no pieces
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index, page
    preempted: list[int] = field(default_factory=list)  # slots that were emptied to make room
    # Slots whose state layers' state is copied before the step: from, to.
    copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def drafted(self) -> int:
        return self.drafts.tokens if self.drafts else 0

    @property
    def decoding_tokens(self) -> int:
        return len(self.slots) + self.drafted

    @property
    def tokens(self) -> int:
        return self.decoding_tokens + sum(piece.end - piece.start for piece in self.pieces)

    @property
    def logit_rows(self) -> int:
        return self.decoding_tokens + sum(one.samples + len(one.scores) for one in self.pieces)

    def yielding(self) -> tuple[Integers, Integers]:
        """The slot of every sequence that yields a token, and the position of its latest one."""
        ends = [(piece.sequence.slot, piece.end - 1) for piece in self.pieces if piece.samples]
        if not ends:
            return self.slots, self.positions
        slots, positions = zip(*ends, strict=True)
        return np.append(self.slots, slots), np.append(self.positions, positions)
