"""Finds the phrases that announce an answer, such as "the answer is", "Antwort:" and `####`."""

import re
from collections.abc import Iterator
from functools import lru_cache

from abreast.graders.answers.languages import LANGUAGES, any_word, is_spaced, words
from abreast.graders.answers.mention import Statement
from abreast.graders.answers.normalize import has_other_letters, lower_case
from abreast.graders.answers.wording import REACH

_MAX_WORDS = 64  # how many uses of a word for "answer" are looked at, from the end of the reply
_FIRST_STEP = REACH + 50  # so that it also covers the guesses before a closing statement
_MARKS = r"""[*_ }$"']{0,6}"""
_COLON = r"(?::|ঃ|(?<=答案)\]|=|[-—]+ |[=-]>|→)"

_RAREST_FIRST = "#:zqxjkvbpw"
# Each word follows one of its rarest characters, for which a search is much faster.
_WORDS = [
    (next((one for one in _RAREST_FIRST if one in word), word[0]), word)
    for word in (*words("answer"), "answer", "#### ", "a: ")
]
_ASCII_WORDS = [(letter, word) for letter, word in _WORDS if word.isascii()]
_LONGEST_WORD = max(len(word) for _, word in _WORDS)
_VERB_COMES_LAST = words("answer", [one for one in LANGUAGES.values() if not one.verb])

_HEADING = re.compile(rf"s?{_MARKS}(?:\([^()\n]{{1,30}}\){_MARKS})?(?:{_COLON}|(?P<alone>\n))")
_ENGLISH_VERB = re.compile(
    rf"s?(?: (?:choice|option|letter)s?)?{_MARKS}"
    r"(?:(?:to|for|of) (?:the|this|that|your) (?:\w+[ -]){0,3}(?:question|problem|puzzle|task) "
    r"|here |in this case |I (?:get|got|found) |, (?:then|therefore), )?"
    r"(?:is(?: still)?|are|(?P<would>would|could|might|may) be|(?:should|must|will|has to|seems to"
    rf"|appears to|turns out to) be|(?:comes|works) out to(?: be)?|remains|equals|becomes)\b"
    rf"(?:{_MARKS}:)?",
    re.IGNORECASE,
)
_MAKES = re.compile(r"(?:(?<!would )makes?|making) the (?:final )?$")  # "That makes the answer 9"
_BEFORE_A_VALUE = re.compile(r"(?= [*$(\\]*+(?:-?\d|[A-J]\b))")
_OTHER_VERB = re.compile(
    rf"[^\d\n.,:;()]{{0,30}}?(?:{any_word('verb')}(?:{_MARKS}:)?|:)", re.IGNORECASE
)
_OPTIONAL_VERB = re.compile(r"(?:টি)?(?: (?:হলো|হল|হচ্ছে|है|होगा))?:?")
_GSM8K = re.compile(r"(?=[-$\\\d][^\n]{0,30}$)(?!\d\. )", re.MULTILINE)
_WRONG = re.compile(r"(?:wrong|incorrect|false|mistaken|tempting|naive)[^\w.!?\n]+$")
_CHECKED = re.compile(r"(?:check|verify)(?:ing)? (?:the|our|my) $")  # "To check the answer:"
_FINAL = re.compile(r"final|最终|最終")
_SUPPOSING = re.compile(r"\b(?:if|had|unless|otherwise|without)\b[^.!?\n]*$", re.IGNORECASE)


class Statements:
    """A text's statements. It is searched back from its end, only as far as is asked, and once."""

    def __init__(self, text: str) -> None:
        self._text, self._searched_from = text, len(text)
        self._words: list[tuple[int, str]] = []

    def last(self, start: int, end: int) -> Iterator[Statement]:
        """Those between two positions, last first. What "would be if" comes after the rest."""
        text, words, supposed = self._text, self._words, []
        for index in range(_MAX_WORDS):
            while index == len(words) and self._searched_from > start:
                self._search_further(start)
            if index == len(words) or words[index][0] < start:
                break
            at, word = words[index]
            if at >= end or (phrase := _phrase(text, at, word)) is None:
                continue
            nearby = text[max(0, at - 16) : at].lower()
            if _WRONG.search(nearby) or (phrase.re is _HEADING and _CHECKED.search(nearby)):
                continue
            is_final = bool(_FINAL.search(nearby + phrase[0]))
            found = Statement(at, phrase.end(), phrase.re is _HEADING, is_final)
            if phrase.lastgroup == "would" and _SUPPOSING.search(text, max(0, at - 120), at):
                supposed.append(found)
            else:
                yield found
        yield from supposed

    def _search_further(self, limit: int) -> None:
        """The steps grow, because the last statement is mostly near the end."""
        text, end = self._text, self._searched_from
        start = max(limit, end - max(_FIRST_STEP, 8 * (len(text) - end)))
        for at, word in reversed(answer_words(text, start, end + _LONGEST_WORD)):
            if at < end:
                self._words.append((at, word))
        self._searched_from = start


def answer_words(text: str, start: int, end: int) -> list[tuple[int, str]]:
    """Where a word for "answer" begins between two positions, and that word in lower case."""
    window = lower_case(text[start:end])
    possible = _WORDS if has_other_letters(window) else _ASCII_WORDS
    present = tuple([word for letter, word in possible if letter in window and word in window])
    if not present:
        return []
    return [(start + word.start(), word[0]) for word in _any_of(present).finditer(window)]


@lru_cache(maxsize=256)
def _any_of(present: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, present)))


def _phrase(text: str, start: int, word: str) -> re.Match[str] | None:
    """The rest of the phrase that begins with `word` at `start`, if it announces an answer."""
    previous, end = text[start - 1] if start else "\n", start + len(word)
    if word == "#### ":
        return _GSM8K.match(text, end) if previous in "\n " else None
    if word == "a: ":  # after "Q:", and not among the options
        is_answer = previous == "\n" and text[start] == "A" and "\nB: " not in text
        return _HEADING.match(text, start + 1) if is_answer else None
    if previous.isalpha() and is_spaced(word) and is_spaced(previous):
        return None
    if heading := _HEADING.match(text, end):
        if not heading["alone"]:
            return heading
        line = text[max(0, start - 120) : start].rpartition("\n")[2]
        return heading if len(line.split()) <= 3 else None
    if word == "answer":
        if verb := _ENGLISH_VERB.match(text, end):
            return verb
        is_made = _MAKES.search(text, max(0, start - 20), start)
        return _BEFORE_A_VALUE.match(text, end) if is_made else None
    if word in _VERB_COMES_LAST:
        return _OPTIONAL_VERB.match(text, end)
    return _OTHER_VERB.match(text, end) if len(word) > 1 or word == "답" else None
