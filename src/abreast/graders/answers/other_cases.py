"""Reads the words by which a reply adds an answer for another case, and lets its first one stand.

The hard part is that "If x, we get 9" may also be the next step, or a correction. It is another
case only after something that was announced as the answer, and that no word takes back.
"""

import re

from abreast.graders.answers.mention import Link, Mention, Source
from abreast.graders.answers.wording import BEFORE_VALUE, CORRECTION, sentence_before

_CLAUSE_START = r"(?:^|[.!?;\n(])\W*+(?:(?:but|however|note|though|or|of course)\b\W*+(?:that )?)?"
_READING = (
    r"(?:if (?:you|they|the (?:question|problem)) (?:mean[st]?|intend\w*)"
    r"|(?:under |with |on |by )?(?:another|a different|an alternative)"
    r" (?:interpretation|reading))\b"
)
READING_WORDS = (  # each phrase of _READING has one
    "mean if", "means if", "meant if", "intend", "intends", "intended", "interpretation", "reading",
)  # fmt: skip
_FOR_OTHER_READING = re.compile(
    rf"{_CLAUSE_START}{_READING}.*(?:[,:=]|'s|\b(?:is|be|get|gives|then))[ (\[]*$"
)
_DOUBT = re.compile(
    rf"{_CLAUSE_START}(?:{_READING}|depending\b|(?:if|in case) (?:that|this|it|i|my)\b"
    r"[^,.\n]{0,30}?\b(?:wrong|incorrect|mistake|error|misread|not (?:right|correct)))"
)
_CONDITION = re.compile(rf"{_CLAUSE_START}(?:if|assuming|in case|had|unless|otherwise)\b")
# The whole of the sentence after an answer. One with "if we" or "if n = 3" goes on working.
_OBJECTION = re.compile(
    r"[^.!?\n]{0,30}+\W*+(?:but|however|note|though)\b\W*+(?:that )?"
    r"(?:if|assuming|in case)\b(?! (?:we|i)\b)(?:[^.!?\n=]|\.\d)*+\s*+"
)
_LESSER_ANSWER = re.compile(
    r"\b(?:(?:alternat(?:iv)?e|backup|fallback|second|next(?=[ -][bm])|less|another(?= [lp]))"
    r"(?:[ -](?:best|most|likely|possible|plausible|probable))* answer"
    rf"|(?:runner-up|less likely)(?=:)){BEFORE_VALUE}"
)
_SUPPOSED = re.compile(r"\b(?:if|in case|unless)\b(?:[^,.:\n]|\.\d)*")  # as "if I am wrong"
_GOES_ON = re.compile(
    r"\b(?:hmm+|let(?: me| us|'s)|forg[eo]t\w*|missed|overlook\w*|(?:this|that) ignores"
    r"|(?:step|part) \w\b|if (?:we|i)\b(?! (?:instead|assume|interpret|read))|if [^,.\n]*=)"
)
_PROVISIONAL = re.compile(r"\b(?:first|naive\w*|raw|initial\w*|in general|step|part)\b")
_ENDS_SENTENCE = re.compile(r"(?: ?[^\W\d]++){0,2}[ )\]]*+[.!;\n(]")


def is_offered(text: str, first: Mention, second: Mention, gap: str) -> bool:
    """Whether `gap` ranks the second answer lower, or gives it for another case than the first."""
    lead = gap + "answer" * (second.source is Source.STATEMENT)  # which begins with that word
    if _DOUBT.search(lead) or _OBJECTION.fullmatch(lead) or _LESSER_ANSWER.search(lead):
        is_case = True
    else:
        is_case = bool(_CONDITION.search(lead)) and _is_left_as_answer(text, first, gap)
    return (
        is_case
        and not CORRECTION.search(_SUPPOSED.sub("", lead))
        and not _PROVISIONAL.search(sentence_before(text, first.start)[-40:])
    )


def is_for_other_reading(text: str, mention: Mention) -> bool:
    """Whether words such as "If you meant weekly, it is" lead up to a mention."""
    return _FOR_OTHER_READING.search(sentence_before(text, mention.start)) is not None


def _is_left_as_answer(text: str, first: Mention, gap: str) -> bool:
    """False for "A side is \\boxed{3}" and "For n = 2, the answer is 3", or if the work goes on."""
    before = sentence_before(text, first.start)
    is_announced = first.source is Source.STATEMENT or "answer" in before
    is_whole = "=" not in before and _ENDS_SENTENCE.match(gap) and first.link is Link.AND
    return bool(is_announced and is_whole and not _GOES_ON.search(gap))
