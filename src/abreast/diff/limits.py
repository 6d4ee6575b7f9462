"""What rounding can account for. docs/diff.md gives the measurements behind each number."""

from collections.abc import Iterable

from abreast.diff.gap import at_least
from abreast.diff.sides import Answer, shared_length

NEAR_TIE = 5.0  # times the noise that the referee measures on the model itself

# How often something happens on a sound engine, at most.
WIDE = 0.001  # a token lies beyond a near-tie
WIDE_IN_TEXT = 0.004  # the same, in a reply that had to be tokenized again
PARTING = 0.03  # two greedy replies part ways at a token
ODD_ROW = 0.02  # a row is tokenized differently, or its reply ends oddly

_FALSE_ALARM = 0.005


def allowed(tries: float, chance: float) -> int:
    """The most hits that chance accounts for."""
    hits = int(tries * chance)
    while at_least(hits + 1, round(tries), chance) > _FALSE_ALARM:
        hits += 1
    return hits


def is_common(rows: int, among: int) -> bool:
    """Whether these are more than the odd row."""
    return rows > allowed(among, ODD_ROW) or 2 * rows > among


def part_early(replies: Iterable[tuple[Answer, str]]) -> bool:
    """Whether replies leave these other texts sooner than rounding makes them."""
    partings, tokens = 0, 0.0
    for answer, other in replies:
        mine, other = answer.text.lstrip(), other.lstrip()
        shared = shared_length(mine, other)
        partings += shared < min(len(mine), len(other))
        tokens += answer.tokens_in(shared)
    return partings > allowed(tokens + partings, PARTING)
