"""Recognizes the commonest math reply, which closes with a whole number in its only box."""

import re

from abreast.graders.answers import denials, wording
from abreast.graders.answers.find import NEXT_QUESTION
from abreast.graders.answers.places import find_places
from abreast.graders.answers.statements import answer_words
from abreast.graders.math.operands import is_operand
from abreast.graders.math.spelling import VALUE_WORDS

_BOX = re.compile(r"\\boxed\{(-?[0-9]{1,30})\}(?:[\s$*.]|\\[)\]])*+(?:([a-z]++)[.*]*+)?\Z")
_ANNOUNCEMENT = re.compile(r"[Aa]nswer(?: is)?(?:[\s$*:]|\\[(\[])*+\Z")


def closing_integer(text: str) -> str | None:
    """The number, if no other answer or qualifying word is near it.

    `find_answer` would give the same number in twice the time. With None, only it can tell.
    """
    if not (box := _BOX.search(text, max(0, len(text) - 80))):
        return None
    start = box.start()
    announcement = _ANNOUNCEMENT.search(text, max(0, start - 24), start)
    if (
        box[2] in VALUE_WORDS
        or is_operand(text, start, box.end(1) + 1, box[1])
        or denials.may_qualify(text[max(0, start - 60) :])
        or answer_words(text, max(0, start - wording.REACH), (announcement or box).start())
        or NEXT_QUESTION.search(text)
        or find_places(text[:start], cut=False)
    ):
        return None
    return box[1]
