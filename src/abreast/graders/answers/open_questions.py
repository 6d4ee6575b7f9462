"""Reads the words by which a reply says outright that more than one answer may be right.

They count whether or not the answers are marked, and whatever working leads to each.
"""

import re
from itertools import chain

from abreast.graders.answers.keywords import Keywords
from abreast.graders.answers.mention import Mention, Reader
from abreast.graders.answers.wording import CORRECTION, REACH, plain

# Not "likely", because that is said of outcomes in any problem about chance.
_AS_GOOD = ("defensible", "valid", "plausible", "reasonable", "legitimate", "convincing", "good")
_LEAVES_OPEN = re.compile(
    r"\b(?:take your pick|toss-up|(?:pick|choose|use) (?:whichever|according)"
    r"|(?:can't|cannot|doesn't|does not|don't) (?:tell|say|know|specify|decide)(?: us)? which"
    r"|(?:not sure|unsure|unclear) which|(?:can't|cannot) (?:decide|choose) between"
    rf"|(?:equally|just as) (?:{'|'.join(_AS_GOOD)})"
    r"(?= ?[.,;!]| to me| case| answer| reading|$)"
    r"|either (?:one |answer )?(?:could|may|might) be|(?:could|may|might) be (?:\w+ ){0,2}"
    r"either[.!]|(?:it's|it is) one of (?:them|th[eo]se)"
    r"|one of (?:them|th[eo]se|the two) (?:must|should) be"
    r"|so it depends on (?:what|which|[^.]{0,30}\byou)|may well be (?:right|correct|the right)"
    r"|(?:offer|keep|submit|give you) both(?=[.!]| in mind| as| answers)"
    r"|both (?:(?:answers|readings|interpretations|conventions|definitions) )?are "
    r"(?:defensible|plausible|reasonable|legitimate|widespread|in use)|(?:a )?case can also be made"
    r"|(?:legitimate|valid|reasonable|fair) (?:reading|interpretation) (?:too|as well))"
)
# Each phrase above has all the words of one of these.
OPEN_WORDS = (
    "take your pick", "up toss", "whichever", "according", "which tell", "which say", "which know",
    "which specify", "decide", "which sure", "unsure", "unclear", "between choose", "be either",
    "it is one them", "it s one them", "one these", "one those", "one be must", "one of be should",
    "depends", "both offer", "keep both", "both submit", "you both", "may well", "also case",
    "widespread", "are in use both", "reading", "interpretation", *_AS_GOOD,
)  # fmt: skip
_OPEN_WORDS = Keywords(*OPEN_WORDS)
_SETTLES = re.compile(r"\b(?:but|however|still|assum\w+|go(?:ing)? with|intended answer)\b")
# With these, the choice is between ways to reach or write one answer.
_ONE_ANSWER = re.compile(
    r"\b(?:methods?|approach(?:es)?|routes?|strateg\w+|forms?|notations?|orders?|same|either way"
    r"|equivalent|matters?|irrelevant)\b"
)


def answer_left_open(text: str, answer: Mention, reader: Reader) -> Mention | None:
    """If such words follow the answer: the next other value, or else the one before it."""
    if not leaves_open(text, answer):
        return None
    later = reader.mentions(text, answer.end, answer.end + REACH)
    earlier = list(reader.mentions(text, max(0, answer.start - REACH), answer.start))
    others = (one for one in chain(later, reversed(earlier)) if one.values != answer.values)
    return next(others, None)


def leaves_open(text: str, answer: Mention) -> bool:
    """Whether such words follow the answer, and nothing after them settles the matter."""
    rest = text[answer.end : answer.end + REACH]
    if not _OPEN_WORDS.may_be_in(rest) or not (said := _LEAVES_OPEN.search(rest := plain(rest))):
        return False
    is_settled = _SETTLES.search(rest, said.end()) or CORRECTION.search(rest, said.end())
    return not (is_settled or _ONE_ANSWER.search(rest))
