"""What the kernels of speculation are given, on either device."""

from enum import IntEnum, auto
from typing import NamedTuple

from torch import Tensor

LONGEST_DRAFT = 7


class Drafts(NamedTuple):
    """For each slot, guesses of the tokens after its latest one."""

    tokens: Tensor  # [slots, LONGEST_DRAFT] int32, all within the vocabulary
    chances: Tensor  # [slots, LONGEST_DRAFT] float32, that the draft is right up to each token


class Placement(IntEnum):
    """The rows of an int32 array that says where a step's drafts stand.

    A sequence's column is its place among those that yield a token. The host fills the rows up to
    ROPE_SHIFTS. `place_drafts` fills the others, except for sequences whose prefill just ends.
    """

    # A column for each sequence:
    SLOTS = 0
    KNOWN = auto()  # the position of its latest token, if no unread step has accepted a draft
    COUNTED = auto()  # the accepted tokens that this position includes
    LASTS = auto()  # the last position that it may compute
    ROPE_SHIFTS = auto()
    FIRSTS = auto()  # its first row of logits
    SIZES = auto()  # its rows: the latest token and its draft, or none if it is at its limit
    # A column for each row of logits. Those of padding are zero.
    OWNERS = auto()  # the sequence's column
    OFFSETS = auto()  # the row's position, less its sequence's KNOWN
    DEPTHS = auto()  # how many tokens of the draft it follows


class DraftRules(NamedTuple):
    """What limits the drafts of one step."""

    sequences: int  # that decode
    budget: int  # drafted tokens of all of them together
    longest: int
    within_page: bool  # no drafted token may fill a page, since a state layer cannot take that back


# Chances are ranked in so many levels. Among equals, the shallower token goes first.
CHANCE_LEVELS = 4096


class Ngrams(NamedTuple):
    """The n-gram drafter's memory. Both are int64. `speculation/ngrams.py` explains the method."""

    table: Tensor  # [a power of two]
    contexts: Tensor  # [slots, 3] a hash of the prompt, the last three tokens, the three before


NGRAM_ORDERS = (6, 3, 2, 1)
# An entry of the table is, from its lowest bits: uses, votes, token, and part of the n-gram's hash.
COUNT_BITS, TOKEN_BITS = 8, 20
ONE_USE = 16  # counts are in fractions, since they fade by an eighth at each use
DOUBT = 2 * ONE_USE  # added to the uses when votes become a chance
