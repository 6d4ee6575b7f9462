"""The records of answer extraction, and the interface by which a grader reads its answers."""

from collections.abc import Iterator
from enum import Enum, IntEnum
from typing import Protocol

from msgspec import Struct


class Source(Enum):
    """How a reply marked something as its answer."""

    PROSE = "not at all"
    STATEMENT = "a phrase such as 'the answer is'"
    BOX = "a LaTeX box"
    TAG = "an answer element"
    JSON = "a JSON field"


class Link(IntEnum):
    """How a reply joins two possible answers, from the most certain to the least."""

    PARTS = 0  # different quantities, which may be the answer together: "x = 3, y = 5"
    AND = 1  # a list: "3, 5"
    OR = 2
    MAYBE = 3


class Mention(Struct, frozen=True):
    """A span of a reply that could be an answer. It has several values if it holds a list."""

    start: int
    end: int
    values: tuple[str, ...]
    source: Source = Source.PROSE
    link: Link = Link.AND  # between its values


class Place(Struct, frozen=True):
    """A box, an answer element or a JSON object with an answer."""

    start: int
    end: int
    content: str | None  # None if it is never closed
    source: Source = Source.BOX


class Statement(Struct, frozen=True):
    """A phrase that announces an answer. The answer should begin at `end`."""

    start: int
    end: int
    is_heading: bool = False  # such as "Answer:", under which a whole solution may stand
    is_final: bool = False  # it says "final answer"


class Answer(Struct, frozen=True):
    """What a reply gave as its answer: one value, or the several that it listed or guessed."""

    values: tuple[str, ...]
    source: Source
    link: Link = Link.AND
    parts: tuple[str, ...] = ()  # the values with the other quantities given beside them, if any


class Reader(Protocol):
    """Knows what one kind of answer looks like. All text that it gets is normalized."""

    def whole(self, text: str, source: Source) -> Mention | None:
        """The answer if it is all of `text`, which is a reply or the inside of a marked place."""

    def stated(self, text: str, statement: Statement, cut: bool) -> Mention | None:
        """The answer that follows a phrase."""

    def unmarked(self, text: str, cut: bool) -> Mention | None:
        """The answer of a reply that has no box, tag, JSON or phrase."""

    def mentions(self, text: str, start: int, end: int) -> Iterator[Mention]:
        """Everything between two positions that could be an answer, in order."""

    def may_hold(self, word: str) -> bool:
        """False if a lower-case word near the start of a sentence is surely in no mention."""
