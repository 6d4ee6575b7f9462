"""Finds the options that a reply names, by their letters or by their texts."""

import re
from collections.abc import Iterator
from functools import cached_property
from heapq import merge
from operator import attrgetter

from msgspec.structs import replace

from abreast.graders.answers.languages import OTHER_LETTERS
from abreast.graders.answers.mention import Mention
from abreast.graders.answers.normalize import (
    lower_case,
    normalize,
    strip_markup,
    without_latex_styles,
)
from abreast.graders.rules.offered_numbers import offered_numbers
from abreast.row import LETTERS

USUAL_LETTERS = LETTERS[:10]  # assumed when the choices are part of the prompt's text

_LABEL_MARKS = re.compile(r"""\b(?:AND)\b|[\s().,;&+/\[\]'"、]""")
_LATIN = "0-9A-Za-zÀ-ɏ"
_LETTER = re.compile(
    rf"[(\[] ?[*$]{{0,2}}(?P<enclosed>[A-Za-z])[*$]{{0,2}} ?[)\]]"
    rf"|(?<![{_LATIN}\\])(?<![{_LATIN}]['^_])(?:(?P<capitals>[A-Z]+)|(?P<small>[a-z])(?=\)))"
    rf"(?![{_LATIN}]|['_^-][{_LATIN}]|\.[A-Za-z]\.|\+\+|#)"
    r"(?!(?:\$|\\\))? ?(?:[=≈]|\\approx|\\c[au]p)| is \d)\)?"  # as a quantity's name would be
    rf"|(?<![^\W\d_])(?P<other>[{''.join(OTHER_LETTERS)}])(?= ?(?:$|[\n.,;)*]|или|أو))"
)
# A character that is in each match of _LETTER. Searching for these is much faster.
_NEAR_A_LETTER = re.compile(rf"[()\[A-Z{''.join(OTHER_LETTERS)}](?<![A-Z](?=[a-z]))")
# These letters are words too, as in "A tall tree", "I think" and "A 2 mm wire".
_IS_A_WORD = re.compile(
    r"[AEIOY] (?!(?:because|since|as|is|and|or|ou|oder|und|et|[eoy]|seems|would|could|might"
    r"|being|but|if|vs|ist|est|es|é|è|atau|dan|au|na|tabi|oppure)\b)[0-9a-zà-ÿ]"
)
_BETWEEN_LETTER_AND_TEXT = re.compile(r"""[ .:),*$"'—-]{0,8}(?:\\\(|\()?[ *$]{0,3}""")
_INSIDE_A_WORD = re.compile(
    rf"(?<=[{_LATIN}])[{_LATIN}]|(?<=\d)(?:[.,/:]\d|[\^%π√]|\\(?![)\]]))"
    r"|(?<=[\d][.,/:])\d|(?<=[{^√-])\d"
)
# After an option's number, these make it part of another answer.
_NUMBER_GOES_ON = re.compile(
    r"(?<=[\d}]) ?(?:[π√]|\\(?:sqrt|pi|[dt]?frac|times|cdot)|[-+\u00d7/] ?(?:[\dπ√]|\\[a-z])"
    r"|(?<= )(?:\d+/\d|[<>≤≥]|thousand|[mb]illion|(?:\*|plus|minus|times|divided by) \d))"
)
_ENDS_PARAGRAPH = re.compile(r"[*$.)]{0,4}(?:\Z|\n\n)")
_IS_PLAIN = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9 ,.()-]*[A-Za-z0-9])?")
_MAX_OPTION_CHARS = 2000
_SPELLING = re.compile(r"\\(?:left|right)\b|\\[()\[\]]|(?<=\\)[dt](?=frac)|[\s$*{}]")


def label_letters(label: str, letters: str = USUAL_LETTERS) -> str | None:
    """The sorted letters that a label such as "(b)" or "A, C" stands for, if it is only letters."""
    if len(label) == 1 and label in letters:
        return label
    found = _LABEL_MARKS.sub("", label.upper())
    is_valid = found and len(set(found)) == len(found) and not found.strip(letters)
    return "".join(sorted(found)) if is_valid else None


class Options:
    """A row's options. Without `texts`, only letters name them."""

    def __init__(self, letters: str, texts: tuple[str, ...]) -> None:
        self.letters, self._given = letters, texts

    def at(self, text: str, position: int) -> Mention | None:
        """The option that is named at a position. A letter takes its own option's text with it."""
        lettered = self._letters_at(text, position)
        if lettered and len(lettered.values) > 1 and text[position : lettered.end] in self._given:
            lettered = None  # such as the line AB
        if lettered and _ENDS_PARAGRAPH.match(text, lettered.end):
            return lettered
        spelled = self._text_at(text, position)
        if lettered is None or (spelled and spelled.end > lettered.end + 1):
            return spelled
        gap = _BETWEEN_LETTER_AND_TEXT.match(text, lettered.end)
        for start in (gap.end(), lettered.end + 1, lettered.end + 2) if gap else ():
            if (own := self._text_at(text, start)) and own.values == lettered.values:
                return replace(lettered, end=own.end)
        return lettered

    def mentions(self, text: str, start: int, end: int) -> Iterator[Mention]:
        """Every option that is named between two positions, in order."""
        marks = _NEAR_A_LETTER.finditer(text, start, end)
        starts = {max(start, mark.start() - (mark[0] == ")")) for mark in marks}
        window = lower_case(text[start:end])
        for option, _ in self._texts:
            at = -1
            while (at := window.find(option, at + 1)) >= 0:
                starts.add(start + at)
        for position in sorted(starts):
            if position >= start and (found := self.at(text, position)):
                yield found
                start = found.end

    def guesses(self, text: str, start: int, end: int) -> Iterator[Mention]:
        """The options that are named between two positions, and the numbers offered beside them."""
        numbers = offered_numbers(
            text, start, end, dict(zip(self.letters, self._given, strict=False))
        )
        return merge(self.mentions(text, start, end), numbers, key=attrgetter("start"))

    def may_hold(self, word: str) -> bool:
        """Whether a word in lower case may be several letters, or a part of an option's text."""
        texts = " ".join(self._given).lower()
        return word in texts or not texts.isascii() or not word.upper().strip(self.letters)

    def with_small_text(self, text: str) -> str | None:
        """The letter of the option whose text is this small letter, as "e" may be the number."""
        is_text = text.islower() and text in self._given
        return self.letters[self._given.index(text)] if is_text else None

    def spelled(self, text: str) -> tuple[str, ...]:
        """The letters of the options that are this text, whatever its case, spacing and markup."""
        wanted = _spelling(text)
        same = [(option, letter) for option, letter in self._texts if _spelling(option) == wanted]
        if len(same) > 1:  # options such as "Aa" and "AA" differ only in case
            exact = zip(self.letters, self._given, strict=False)
            return tuple(letter for letter, option in exact if option.strip() == strip_markup(text))
        return tuple(letter for _, letter in same)

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        """Each option's text in lower case, with its letter. The longest come first."""
        texts = map(_plain, self._given)
        pairs = [pair for pair in zip(texts, self.letters, strict=False) if pair[0]]
        return sorted(pairs, key=lambda pair: -len(pair[0]))

    def _letters_at(self, text: str, position: int) -> Mention | None:
        if not (match := _LETTER.match(text, position)) or _IS_A_WORD.match(text, position):
            return None
        letters = OTHER_LETTERS.get(match[0]) or match[match.lastgroup or 0].upper()
        if len(set(letters)) < len(letters) or letters.strip(self.letters):
            return None
        return Mention(position, match.end(), tuple(letters))

    def _text_at(self, text: str, position: int) -> Mention | None:
        following = lower_case(text[position : position + _MAX_OPTION_CHARS])
        for option, letter in self._texts:
            end = position + len(option)
            if following.startswith(option) and not (_joins(text, position) or _joins(text, end)):
                if _NUMBER_GOES_ON.match(text, end):
                    continue
                is_unique = [other for other, _ in self._texts].count(option) == 1
                letters = () if is_unique else self.spelled(text[position:end])
                return Mention(position, end, letters or (letter,))
        return None


def _joins(text: str, position: int) -> bool:
    """Whether the characters on both sides of a position belong to one word or number."""
    return _INSIDE_A_WORD.match(text, position) is not None


def _plain(option: str) -> str:
    if (option.isascii() and option.isalnum()) or _IS_PLAIN.fullmatch(option):
        return option.lower()
    return lower_case(strip_markup(without_latex_styles(normalize(option))))


def _spelling(text: str) -> str:
    return _SPELLING.sub("", lower_case(text)).strip("\"'.")
