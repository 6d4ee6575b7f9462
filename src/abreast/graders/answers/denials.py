"""Reads the words by which a reply denies an answer, leaves it open or takes it back."""

import re

from abreast.graders.answers.keywords import Keywords
from abreast.graders.answers.languages import any_word, words
from abreast.graders.answers.links import HEDGE_WORDS
from abreast.graders.answers.mention import Mention

_NOT_CLAIMED = (  # as in "I don't think the answer is" and "Suppose it is"
    r"\b(?:if|whether|suppose|assume|(?<!no )doubt|(?:false|untrue|not true)(?= that)"
    r"|(?:some|many|others)(?: \w+){0,2} (?:say|think|believe|claim)"
    r"|(?:not|\w+n't|(?<!we )(?:might|may)|tempt\w+ to) (?:think|believe|say))"
    r"(?: that)? (?:the (?:\w+ )?answer|it)(?: is| was| were|'s| would be)"
)
_OTHERS_ANSWER = (  # as in "A common mistake is to get" and "Some sources give"
    r"\b(?:(?:common|typical|frequent) (?:mistake|error) (?:is|would be)(?: to \w+| \w+ing)?"
    r"|(?:some|many|other) (?:sources|books|textbooks|solutions) (?:say|give|get))"
)
_DENIAL = re.compile(
    r"(?:not(?<![a-z]not)|cannot|never|neither|nor(?<![a-z]nor)|(?:rather|other) than|instead of"
    r"|except|anything but|eliminate|rules? out|n't"
    r"|answer(?: is| \w+ be|:)[ *]+(?:at (?:least|most)|(?:no )?(?:less|more|greater|fewer) than)"
    rf"|≠|!=|\\neq?|{any_word('not_')}|{_NOT_CLAIMED}|{_OTHERS_ANSWER})"
    r"(?:[\s*$(\\]|\b(?:be|equal|to|option|choice|choose|pick|exactly|possibly)\b)*+"
    r"(?:(?<=[t ])[\d.]++\S? or )?$",  # "It is not 7 or 9" denies both
)
_OPEN_END = re.compile(
    r"(?![.\n])(?:(?<![)A-Z]) [a-z]{1,30}+){0,2}?(?:[ *$)]|\\[)\]])*+(?:"
    r"[ ,(]*+(?:or (?:more|less|fewer|higher|lower|greater|larger|smaller|above|below|over|under)"
    r"(?! (?:[a-z]+ly|or less)\b)|or (?:some|any)thing else|or (?:some |any |an)other"
    r"|give or take|plus or minus|and (?:up|above|over|under|below)(?=[).]|$))\b"
    rf"|at (?:least|most)(?=[).]|$)|[^\W\d]{{0,2}}? ?{any_word('or_more')}(?![\u4e00-\u9fff]))"
)
_INTERJECTION = r"(?:(?:but|hmm+|oh|wait|no|actually|oops|sorry|on second thought)\b[\s,.:!—-]*+)"
# It must follow the answer directly. Further on, such words may be about anything.
_RETRACTION = re.compile(
    r"(?: [^\W\d_]{1,30}+){0,2}?(?:[\s*$.,;!?)—-]|\\[)\]])*+(?:"
    rf"{_INTERJECTION}*(?:(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|I (?:made (?:a mistake|an error)|was wrong|take (?:that|it) back)|scratch that|just kidding)"
    rf"|{_INTERJECTION}+(?<!but )(?=it(?:'s| is| should be) (?-i:[^a-z])|I meant? "
    r"|(?:(?-i:[A-J])|-?\d[\d.,/]*+)(?: is (?:correct|right))?[.!*]*$)|correction:|or rather\b"
    r"|is (?:wrong|incorrect)[,;.] (?=so|thus|therefore|hence)|(?<=\? )no(?=[.,!]|$))"
    rf"| ?(?:{'|'.join(words('is_not'))})",
    re.IGNORECASE,
)
# Each phrase of _DENIAL has one of these words, or a sign for "not equal".
_QUALIFIERS = Keywords(
    "not", "if", "assuming", "cannot", "never", "neither", "nor", "t", "than", "instead", "except",
    "anything", "eliminate", "rule out", "rules out", "ne", "neq", "least", "most", "whether",
    "suppose", "assume", "doubt", "false", "untrue", "say", "think", "believe", "claim",
    "mistake", "error", "sources", "books give", "books get", "textbooks", "solutions",
    *words("not_"), *HEDGE_WORDS,
)  # fmt: skip


def may_qualify(text: str) -> bool:
    """False if the text surely has no word that hedges or denies."""
    return _QUALIFIERS.may_be_in(text) or "≠" in text or "!=" in text


def is_denied(text: str, start: int) -> bool:
    """Whether what begins at `start` is said not to be the answer."""
    lead = text[max(0, start - 60) : start].lower()
    return may_qualify(lead) and _DENIAL.search(lead) is not None


def is_open_ended(text: str, mention: Mention) -> bool:
    """Whether words such as "or more" and "or something else" follow a mention."""
    return _OPEN_END.match(text, mention.end) is not None


def retraction_end(text: str, mention: Mention) -> int | None:
    """Where words such as "Wait, that's wrong" end, if they follow a mention."""
    retraction = _RETRACTION.match(text, mention.end)
    return retraction.end() if retraction else None
