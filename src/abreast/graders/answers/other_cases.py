"""Reads the words by which a reply adds an answer for another case, and lets its first one stand.

"If x, we get 9" may also be the next step, or a correction. So it counts as another case only
directly after something that was announced as the answer, or in the same words.
"""

import re

from abreast.graders.answers.mention import Mention, Source
from abreast.graders.answers.wording import BEFORE_VALUE, CORRECTION, plain, sentence_before

_BUT = r"(?:but|however|(?:please )?note|though|caveat|on the other hand|of course)\b\W*+(?:that )?"
_CLAUSE_START = rf"(?:^|[.!?;\n(]|,(?= but))\W*+(?:{_BUT}|or )?"
_IF_MEANT = r"if (?:you|they|the (?:question|problem)) (?:mean[st]?|intend\w*)"
# Such as "If you meant", "If that is wrong" and "Another reading gives".
_DOUBT = (
    rf"(?:{_IF_MEANT}|(?:if|in case) (?:that|this|it|i|my)\b[^,.\n]{{0,30}}?"
    r"\b(?:wrong|incorrect|mistaken?|error|mis(?:read|understood)|not (?:right|correct|what))"
    r"|(?:under |with |on |by )?(?:another|a different|(?:an|the) (?:other|alternative|second))"
    r" (?:interpretation|reading))\b"
)
# As `Keywords` takes them: each phrase of _DOUBT has all the words of one, in any order.
DOUBT_WORDS = (
    "if mean", "if means", "if meant", "intend", "intends", "intended", "interpretation", "reading",
    "wrong", "incorrect", "mistake", "mistaken", "error", "misread", "misunderstood", "not right",
    "not correct", "not what",
)  # fmt: skip
_HAS_DOUBT = re.compile(rf"{_CLAUSE_START}(?:{_DOUBT}|depending\b)")
_DOUBT_THEN_VALUE = re.compile(
    rf"{_CLAUSE_START}{_DOUBT}.*(?:[,:=]|'s|\b(?:is|be|get|gives|then))[ (\[]*$"
)
# One with "if we", "if converted" or "if n = 3" goes on working.
_IF = (
    r"(?:if|assuming|provided|in (?:the )?case|had|should|unless)\b"
    r"(?! (?:we|i)\b(?! instead| assume| interpret| include| exclude)"
    r"| (?:round|convert|simplif|express))"
)
_REST_OF_SENTENCE = r"(?:[^.!?\n=]|\.\d)*+\s*+"
_BUT_IF = re.compile(rf"[^.!?\n]{{0,30}}+\W*+{_BUT}{_IF}{_REST_OF_SENTENCE}")
_THEN_IF = re.compile(
    rf"(?: ?[^\W\d]++){{0,2}}[ )\]]*+[.,;\n(][^\w?]*+(?:{_BUT})?{_IF}{_REST_OF_SENTENCE}"
    rf"(?:\. then\b{_REST_OF_SENTENCE})?"
)
_ANNOUNCEMENT = re.compile(  # and not "Each correct answer is" or "For n = 2, the answer is"
    r"(?:^|[.!?]\s|\n|\b(?:so|thus|therefore|hence)\b)\W*+(?:the |my )?(?:final |correct |best )?"
    r"answer(?: is)?\W*+$"
)
_LESSER_ANSWER = re.compile(
    r"\b(?:(?:alternat(?:iv)?e|backup|fallback|second|next(?=[ -][bm])|less|least|another(?= [lp]))"
    r"(?:[ -](?:best|most|likely|possible|plausible|probable))* answer"
    rf"|(?:runner-up|less likely)(?=:)){BEFORE_VALUE}"
)
_CONDITION = re.compile(rf"{_IF_MEANT}[^.\n]*|\b(?:if|in case|unless)\b,?(?:[^,.:\n]|\.\d)*")
_RECONSIDERS = re.compile(r"\b(?:hmm+|let(?: me| us|'s))\b")


def offers_second_answer(text: str, first: Mention, second: Mention, gap: str) -> bool:
    """Whether `gap` ranks the second answer lower, or gives it for another case than the first."""
    lead = gap + "answer" * (second.source is Source.STATEMENT)  # which begins with that word
    is_second = (
        _LESSER_ANSWER.search(lead)
        or _HAS_DOUBT.search(lead)
        or _BUT_IF.fullmatch(lead)
        or (_THEN_IF.fullmatch(lead) and (_is_announced(text, first) or _repeats(text, first, gap)))
    )
    if not is_second:
        return False
    claimed = _CONDITION.sub("", lead)  # "if I am wrong" takes nothing back
    return not (CORRECTION.search(claimed) or _RECONSIDERS.search(claimed))


def follows_doubt(text: str, mention: Mention) -> bool:
    """Whether words such as "If you meant weekly, it is" lead up to a mention."""
    return _DOUBT_THEN_VALUE.search(sentence_before(text, mention.start)) is not None


def _repeats(text: str, first: Mention, gap: str) -> bool:
    """Whether the same words lead up to both, as in "The total is 7. If x, the total is 9"."""
    words = sentence_before(text, first.start).rpartition(", ")[2]
    return " " in words and "=" not in words and gap.rstrip().endswith(words)


def _is_announced(text: str, mention: Mention) -> bool:
    lead = plain(text[max(0, mention.start - 100) : mention.start])
    if mention.source is Source.STATEMENT:
        if "\n" in text[mention.start : mention.end]:  # a heading, with a solution under it
            return False
        lead += "answer"
    return _ANNOUNCEMENT.search(lead) is not None
