"""Reads the words by which a reply ends on saying that more than one answer may be right.

Only an unmarked answer is affected. After a stated one, such words are mostly about wrong options.
"""

import re

from abreast.graders.answers.mention import Mention, Reader, Source
from abreast.graders.answers.wording import REACH, plain

_LEAVES_OPEN = re.compile(
    r"\b(?:take your pick|(?:pick|choose|use) (?:whichever|according to) you"
    r"|(?:can't|cannot) (?:tell|say|decide) which|i(?:'m| am) (?:not sure|unsure) which"
    r"|i (?:can't|cannot) (?:decide|choose) between (?:them|the two)(?=\.?$)"
    r"|(?:question|problem) (?:doesn't|does not) say which(?=\.?$)"
    r"|either (?:one )?(?:could|may|might) be (?:right|correct|expected|the expected|intended)"
    r"|(?:it's|it is) one of (?:them|th[eo]se)(?: two)?(?=\.?$)"
    r"|so it depends on [^.]{0,30}\byou|(?:offer|keep|treat) both (?:in mind|as)"
    r"|both (?:answers|readings|interpretations|conventions|definitions) are "
    r"(?:defensible|plausible|reasonable|legitimate|widespread|in use))"
)
# With these, the reply settles the matter, or says that it makes no difference.
_SETTLES = re.compile(r"\b(?:but|however|still|assum\w+|same|either way|matters?|irrelevant)\b")


def answer_left_open(text: str, answer: Mention, reader: Reader) -> Mention | None:
    """If such words follow the answer, the last other value before it."""
    if answer.source is not Source.PROSE or len(text) - answer.end < 15:
        return None
    rest = plain(text[answer.end : answer.end + REACH])
    if not _LEAVES_OPEN.search(rest) or _SETTLES.search(rest):
        return None
    earlier = reader.mentions(text, max(0, answer.start - REACH), answer.start)
    return next((one for one in reversed([*earlier]) if one.values != answer.values), None)
