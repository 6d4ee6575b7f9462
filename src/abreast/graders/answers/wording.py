"""The plain words around a position in a reply, without their markup."""

import re

from abreast.graders.answers.languages import any_word
from abreast.graders.answers.mention import Mention

REACH = 300  # how many characters may stand between two guesses

# Each alternative begins with a fixed character, which lets the regex engine skip ahead.
_MARKUP = re.compile(
    r"\\(?:text\w*|q?quad|mbox|[,;:! ()\[\]${}])|```(?:json)?|'(?:\B|(?<!\w'))"
    r'|\*|_|\$|`|"|\{|\}|~'
)
_SPACES = re.compile("  +")
SENTENCE_BREAK = re.compile(r"[.!?]\s|\n")
# Fails inside a word. Before many alternatives, it saves trying each of them at every letter.
OUTSIDE_A_WORD = r"(?![A-Za-z ](?<=[A-Za-z].))"
FILLER = (
    r"(?:(?<![a-z])(?:the|it's|it|is|be|also|even|then|an|answer|option|choice|letter|just"
    r"|probably|my|final)\b|\b[a-z]\d? ?=|[是为為]|[选選][项項]?)"
)
BEFORE_VALUE = rf"(?:[\s,:(\[-]|{FILLER})*+$"
CORRECTION = re.compile(
    r"\b(?:wait|actually|(?:wh)?oops|sorry|apolog\w+|mistake\w*|error|wrong|incorrect|rather"
    r"|instead|correct(?:ion|ed|ing)|scratch|retract\w*|disregard|ignore|I meant?|miscalculat\w+"
    r"|second thought|reconsider\w*|re-?(?:check|calculat|comput|examin)\w*|take (?:that|it) back"
    r"|nope|hold on|hang on|revised|makes no sense"
    rf"|not (?:right|correct)|no(?=[,.:;!—]| -))\b|{any_word('correction')}",
    re.IGNORECASE,
)


def plain(text: str) -> str:
    """Words and punctuation alone, in lower case."""
    return _SPACES.sub(" ", _MARKUP.sub("", text)).lower()


def following(text: str, mention: Mention) -> str:
    """The next few plain words after a mention."""
    return plain(text[mention.end : mention.end + 80])


def sentence_before(text: str, position: int) -> str:
    """The plain words from the start of a sentence up to `position`."""
    return SENTENCE_BREAK.split(plain(text[max(0, position - 100) : position]))[-1].strip()
