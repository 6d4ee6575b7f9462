"""Reads the words that make a number something other than the answer, such as a limit on it."""

import re

from abreast.graders.answers import wording
from abreast.graders.answers.languages import any_word
from abreast.graders.answers.mention import Mention

_RELATION = re.compile(
    rf"{wording.OUTSIDE_A_WORD}(?:(?P<limit>at (?:least|most)|no (?:more|less|fewer) than)"
    r"|(?:more|less|fewer|greater|larger|smaller|higher|lower) than"
    r"|twice|(?:half|multiple|root|the square|the cube|reciprocal) of"
    rf"|(?:^|:|\bis|{any_word('verb')})[ *]*+"
    rf"(?:over|under|above|below|up to|[<>]=?|[≤≥]|{any_word('bound')}))[ *$]*+$",
    re.IGNORECASE,
)
# With these, a limit is what was asked for: "She needs at least 18 buses."
_ASKS_FOR_A_LIMIT = re.compile(
    r"\b(?:need|requir|must|should|ha(?:s|ve|d) to|can\b|could|take|minimum|maximum|enough)"
)
_REJECTION = re.compile(
    r"[*$]*+(?:,? which)? is (?:wrong|incorrect|not (?:right|correct|the answer))\b"
)
_REFUSAL = re.compile(
    r"\b(?:(?:not enough|insufficient) (?:information|data)"
    r"|i (?:cannot|can't) (?:answer|solve|help)"
    r"|(?:cannot|can't|unable to|impossible to) (?:be determined|determine))\b"
)
_NEW_CLAUSE = re.compile(r"[,;:]|\b(?:but|so|because|though|although)\b")


def is_in_a_refusal(text: str, mention: Mention) -> bool:
    """Whether a number's own clause says that there is no answer."""
    clause = _NEW_CLAUSE.split(wording.sentence_before(text, mention.start))[-1]
    return _REFUSAL.search(clause) is not None


def is_only_related(text: str, mention: Mention) -> bool:
    """Whether words such as "at least", "more than" or "half of" lead up to a number."""
    relation = _RELATION.search(text, max(0, mention.start - 24), mention.start)
    if relation is None or "=" in mention.values[0]:  # "half of 36 = 18" gives its result
        return False
    if not relation["limit"]:
        return True
    rest = wording.following(text, mention).partition(".")[0]
    return not _ASKS_FOR_A_LIMIT.search(f"{wording.sentence_before(text, mention.start)} {rest}")


def is_rejected(text: str, mention: Mention) -> bool:
    """Whether words such as "is wrong" follow a number."""
    return _REJECTION.match(text, mention.end) is not None
