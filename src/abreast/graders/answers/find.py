"""Decides which of the places in a reply holds its final answer."""

import re
from collections.abc import Iterator
from operator import attrgetter

from msgspec import Struct

from abreast.graders.answers.denials import is_denied, is_open_ended, retraction_end
from abreast.graders.answers.hedges import with_other_guesses
from abreast.graders.answers.links import has_correction
from abreast.graders.answers.mention import Answer, Mention, Place, Reader, Source, Statement
from abreast.graders.answers.places import find_places
from abreast.graders.answers.statements import Statements
from abreast.graders.answers.wording import REACH

_MAX_PLACES = 32  # from the end of the reply
_MAX_DEPTH = 4  # of places inside places, and of answers that are taken back in turn

# How a base model that has seen examples goes on, after it has answered.
NEXT_QUESTION = re.compile(
    r"\n\n(?:(?P<marked>\*\*|#+ )Question|Question|Q|Problem|Human)(?: ?\d+)?\**:\**\s[^a-z\"]"
)
_REREADS = re.compile(r"\b(?:wait|read|re-?read\w*|check|again)\b", re.IGNORECASE)
_BARE_ANSWER = re.compile(r"(?:\S+ ){0,3}\S*[\w)]|[A-J]\.")

_START = attrgetter("start")
_HAS_WORD = re.compile(r"\w")


def find_answer(text: str, reader: Reader, cut: bool = False) -> Answer | None:
    """The final answer in a reply's normalized text, or None if it gives none.

    The last box, answer element or JSON answer counts. Without one, the last statement does, and
    without that, whatever the reader finds. `cut` says that the output budget ended the reply.
    """
    return _before_next_question(text, reader) or _find(text, reader, cut, Source.PROSE, 0)


def _before_next_question(text: str, reader: Reader) -> Answer | None:
    """A clear answer before an invented question. Without one, it may be the real question."""
    if not (question := NEXT_QUESTION.search(text)) or NEXT_QUESTION.match(f"\n\n{text[:30]}"):
        return None
    own = text[: question.start()].rstrip()
    answer = _find(own, reader, False, Source.PROSE, 0)
    if answer is None or _REREADS.search(own[-80:]):
        return None
    # Chat models repeat the real question in Markdown, after a title or a word such as "Sure".
    is_bare = not question["marked"] and _BARE_ANSWER.fullmatch(own)
    return answer if answer.source is not Source.PROSE or is_bare else None


def _find(text: str, reader: Reader, cut: bool, source: Source, depth: int) -> Answer | None:
    """`source` is the kind of place that `text` is the inside of."""
    if not text or depth > _MAX_DEPTH:
        return None
    places = find_places(text, cut)[-_MAX_PLACES:]
    if not places and (whole := reader.whole(text, source)):
        return Answer(whole.values, source, whole.link)
    if places and places[-1].content is None:
        return None
    marked = _Marked(text, reader, cut, depth, places, Statements(text), source is not Source.PROSE)
    if (main := marked.final() or reader.unmarked(text, cut)) is None:
        return None
    if len(text) - main.end > 1:
        if is_open_ended(text, main):
            return None
        if end := retraction_end(text, main):
            return _find(text[end:].strip(), reader, cut, Source.PROSE, depth + 1)
    return with_other_guesses(text, main, marked.before(main.start), reader)


class _Marked(Struct):
    """The answers that a reply marked as such. Each is read only when it is needed."""

    text: str
    reader: Reader
    cut: bool
    depth: int
    places: list[Place]
    statements: Statements
    is_inside_a_place: bool  # if so, the start of the text counts as a statement

    def final(self) -> Mention | None:
        """The last place that can be read, unless a later statement overrules it."""
        enclosed = None
        for place in reversed(self.places):
            if enclosed := self._enclosed(place):
                break
        for statement in self.statements.last(enclosed.end if enclosed else 0, len(self.text)):
            overrules = (
                enclosed is None
                or statement.is_final
                or has_correction(self.text, enclosed, statement.start)
            )
            if overrules and (stated := self._stated(statement)):
                return stated
        return enclosed or (self._stated(Statement(0, 0)) if self.is_inside_a_place else None)

    def before(self, position: int) -> Iterator[Mention]:
        """The places before a position, and the statements shortly before it, last first."""
        both: list[Place | Statement] = [*self.places]
        for statement in self.statements.last(max(0, position - REACH), position):
            # One with no word after it announces what is at `position`, and is no other guess.
            if _HAS_WORD.search(self.text, statement.end, position):
                both.append(statement)
        both.sort(key=_START, reverse=True)
        for one in both:
            if one.start >= position:
                continue
            if found := self._enclosed(one) if isinstance(one, Place) else self._stated(one):
                yield found

    def _enclosed(self, place: Place) -> Mention | None:
        if not place.content or is_denied(self.text, place.start):
            return None
        inside = _find(place.content.strip(), self.reader, False, place.source, self.depth + 1)
        if inside is None:
            return None
        source = Source.BOX if inside.source is Source.BOX else place.source
        return Mention(place.start, place.end, inside.values, source, inside.link)

    def _stated(self, statement: Statement) -> Mention | None:
        if (found := self.reader.stated(self.text, statement, self.cut)) is None:
            return None
        if statement.end and not statement.is_heading and is_denied(self.text, found.start):
            return None
        is_far = found.start > statement.end + 3
        if is_far and any(self.reader.mentions(self.text, statement.end, found.start)):
            return found  # it is part of a sentence, where other guesses may come before it
        return Mention(statement.start, found.end, found.values, Source.STATEMENT, found.link)
