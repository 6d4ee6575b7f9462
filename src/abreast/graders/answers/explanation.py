"""A quick test that what follows an answer only explains it, and so need not be searched."""

import re

from abreast.graders.answers.keywords import Keywords
from abreast.graders.answers.links import AFTERTHOUGHT_WORDS, HEDGE_WORDS, LIST_WORD
from abreast.graders.answers.mention import Mention, Reader
from abreast.graders.answers.wording import REACH

_SENTENCE_BELOW = re.compile(
    r"(?:[ .*$]|\\[)\]])*+\n[\s*#]*+(?=(?:\S{1,40}+(?<![.!?]) ){4}\S)"  # of five words or more
    r"(?:[A-Za-z]{1,3} ){0,4}+(?P<word>[A-Za-z]{4,30}+)"
)
_DOUBTS = Keywords(*HEDGE_WORDS, *AFTERTHOUGHT_WORDS)


def is_only_explained(text: str, answer: Mention, reader: Reader) -> bool:
    """True if no other guess can follow the answer. With False, only `hedges.py` can tell.

    Without a word such as "or" or "maybe", guesses must go on as a list, or in a repeat of the
    answer's sentence. One word that belongs to neither rules both out.
    """
    if not (sentence := _SENTENCE_BELOW.match(text, answer.end)):
        return False
    word = sentence["word"].lower()
    return not (
        LIST_WORD.match(word)
        or word in text[max(0, answer.start - 100) : answer.start].lower()
        or reader.may_hold(word)
        or _DOUBTS.may_be_in(text[answer.end : answer.end + 2 * REACH])
    )
