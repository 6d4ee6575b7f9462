"""Decides which of a reply's numbers and formulas is its answer."""
# ruff: noqa: RUF001

import re
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from abreast.graders.answers import denials, wording
from abreast.graders.answers.mention import Link, Mention, Source, Statement
from abreast.graders.answers.normalize import strip_markup
from abreast.graders.math.formula import is_formula
from abreast.graders.math.mentions import HAS_VALUE, LEADING_WORDS, find_mentions, formula_mention
from abreast.graders.math.qualifiers import is_in_a_refusal, is_only_related, is_rejected
from abreast.graders.math.spelling import spelled_number

_DIGIT = re.compile(r"[\dπ∞¼-¾⅐-⅞]|\\(?:[(\[]|pi|infty|frac|sqrt)|\bpi\b")
_SENTENCE_END = re.compile(r"[.!?](?:\*\*)?(?:\s|$)|\n")
_BEFORE_VALUE = re.compile(
    r"""(?:[\s*_:`"'}=]|(?<=[\n=>-])>|\\[,;! ]|\$(?![\d.])|- (?=\D)|(?:therefore|thus|then"""
    r"|exactly|simply|just|indeed|clearly|still|actually|either|equal to"
    r"|(?:most )?(?:likely|probably)|(?:somewhere |anywhere )?from(?= \$?\d[\d.,]*+ to ))\b,?)*+"
)
# Text without words may still be several sentences, equations, or a number and a remark.
_SEVERAL = re.compile(
    r"\. |^#|^[A-Z]: |=[^=,]*, [^=]*=|\d \(|[A-Za-z] \([\d.]+ [A-Za-z]|\bor\b.*\\boxed"
)
_NUMBER_ENDS_LINE = re.compile(r"[0-9]{1,30}+(?=\.?(?:\n|\Z))")
_EQUAL_NUMBERS = re.compile(r"-?[\d.]++(?: ?= ?-?[\d.]++)++")
_DISPLAY = re.compile(r"\\\[.{1,2000}?\\\]", re.DOTALL)
_EXPLANATION = re.compile(
    r"\n\W*(?:explanation|reason|verif|check|note|solution|step|Q:|question)", re.I
)
_NUMBERED_STEPS = re.compile(r"(?<![^\n*])1[.)] .{1,2000}?\n\W{0,4}2[.)] ", re.DOTALL)
_CHECK = re.compile(
    r"\W*+(?:(?:to |double-)?(?:check|verify)(?: (?:the|our|my) answer)?|verification|note)\**:",
    re.I,
)
_CONCLUDES = re.compile(r"\b(?:so|thus|therefore|wait)\b\D{0,60}\d|\*\*\$?\d", re.I)
_ANSWER_FIRST = re.compile(r"(.{1,40})\n\W*(?:explanation|reason)\w*\W*:", re.I)
# A number after these words says when, where or of what. It is seldom what was asked for.
_MODIFIER = re.compile(
    r"(?:\b(?:below|above|under|over|than|after|before|within|during|per|every|each|in|on|from"
    r"|out of|at (?:time|age)|aged?|value of|the (?:first|last|next|past)"
    r"|(?:for|of|to|among|across) (?:the|all|these|those|his|her|their))(?: the| all)?"
    r"|by [a-z]+ing|#|\((?:[^()]*[a-z][^()]*)?"
    r"|(?:\b(?:because|since|when|whereas|assuming|given that)|, as|, if|, where|, with)\b[^,]*)$"
)
_CIRCUMSTANCE = re.compile(
    r"\d ?(?:(?:second|minute|hour|day|week|month|year)s?|[ap]\.?m\.?)$|^[a-z] ?="
)
_CALCULATION = re.compile(r"[^=]*[\d)%] ?=")
_PRECISION = re.compile(r" (?:decimal|significant|d\.p\.)")
_MAX_FORMULA_CHARS = 2000
_MAX_SENTENCES = 50  # that are searched for a number, from the end


class MathReader:
    """`takes_list` says that the label is a list without brackets, such as `3, 8`, and
    `takes_symbols` that it has no number, such as `p - q`."""

    def __init__(self, takes_list: bool = False, takes_symbols: bool = False) -> None:
        self._takes_list, self._takes_symbols = takes_list, takes_symbols

    def whole(self, text: str, source: Source) -> Mention | None:
        if source is Source.BOX and _EQUAL_NUMBERS.fullmatch(text):  # "7 = 9" is two guesses
            return Mention(0, len(text), tuple(text.replace("=", " ").split()), link=Link.OR)
        if source is Source.BOX or (text.isdigit() and text.isascii()):
            return formula_mention(0, len(text), text)
        if len(text) > _MAX_FORMULA_CHARS:
            return None
        bare = strip_markup(text)
        if source is Source.JSON and self._takes_list and bare.startswith("["):
            bare = bare.strip("[]")
        bare = spelled_number(bare) or bare
        is_alone = re.search(r"\w|[π∞∅]", bare) and is_formula(bare) and not _SEVERAL.search(bare)
        return formula_mention(0, len(text), bare) if is_alone else None

    def stated(self, text: str, statement: Statement, cut: bool) -> Mention | None:
        marks = _BEFORE_VALUE.match(text, statement.end)
        start = marks.end() if marks else statement.end
        if number := _NUMBER_ENDS_LINE.match(text, start):  # as in most replies
            return Mention(start, number.end(), (number[0],))
        end = _sentence_end(text, start)
        if _NUMBERED_STEPS.match(text, start):
            found = None
        elif whole := self.whole(text[start:end], Source.STATEMENT):
            found = replace(whole, start=start, end=end)
        elif (mentions := [*self.mentions(text, start, end)]) and mentions[0].start <= start + 1:
            found = _end_of_calculation(text, mentions)
            if is_rejected(text, found):
                return None
        else:
            found = None
        is_working = found is None or ("=" in found.values[0] and "=" in text[end : end + 200])
        if statement.is_heading and is_working and not statement.is_final:
            explanation = _EXPLANATION.search(text, start)
            solution = text[: explanation.start()] if explanation else text
            return None if cut and not explanation else self._closing(solution, start)
        return found or (None if cut and end == len(text) else self._closing(text[:end], start))

    def unmarked(self, text: str, cut: bool) -> Mention | None:
        if (first := _ANSWER_FIRST.match(text)) and (found := self.whole(first[1], Source.PROSE)):
            return found
        return None if cut else self._closing(text, 0)  # the last number of unfinished work is none

    def mentions(self, text: str, start: int, end: int) -> Iterator[Mention]:
        return find_mentions(text, start, end) if _DIGIT.search(text, start, end) else iter(())

    def may_hold(self, word: str) -> bool:
        return word in LEADING_WORDS

    def _closing(self, text: str, start: int) -> Mention | None:
        """What the last sentence with a value is about. Questions and checks do not count."""
        end = len(text)
        for _ in range(_MAX_SENTENCES):
            if end <= start:
                break
            begin = max(start, _sentence_start(text, end))
            is_question = text[begin:end].rstrip("* ").endswith("?")
            is_aside = is_question or (begin > start and _is_a_check(text, begin, end))
            mentions = [] if is_aside else list(self.mentions(text, begin, end))
            if any(self._takes_symbols or HAS_VALUE.search(m.values[0]) for m in mentions):
                subject = _subject(text, begin, mentions)
                return None if subject and is_in_a_refusal(text, subject) else subject
            end = begin - 1
        return None


def _is_a_check(text: str, start: int, end: int) -> bool:
    """Whether a sentence stands after a word such as "Check:", and draws no conclusion."""
    above = _CHECK.match(text, _sentence_start(text, max(1, start - 1)))
    is_under = above and not text[above.end() : start].strip("* \n")
    return bool(is_under or _CHECK.match(text, start)) and not _CONCLUDES.search(text, start, end)


def _subject(text: str, start: int, mentions: list[Mention]) -> Mention | None:
    """The last of a sentence's mentions that is no mere detail. One in bold goes first."""
    bold = [mention for mention in mentions if text.count("**", start, mention.end) % 2]
    for candidates in (bold, mentions):
        detail = None
        for mention in reversed(candidates[-16:]):
            if _is_ruled_out(text, mention):
                continue
            if not _is_detail(text, start, mention):
                return mention
            detail = detail or mention
        if detail:
            return detail
    return None


def _is_ruled_out(text: str, mention: Mention) -> bool:
    is_denied = denials.is_denied(text, mention.start)
    return is_denied or is_only_related(text, mention) or is_rejected(text, mention)


def _is_detail(text: str, start: int, mention: Mention) -> bool:
    value = mention.values[0]
    if not HAS_VALUE.search(value) or _PRECISION.match(text, mention.end):
        return True
    if _CALCULATION.match(value) and text[mention.start - 1 : mention.start] != "(":
        return False
    lead = wording.plain(text[max(start, mention.start - 80) : mention.start]).rstrip()
    if lead.endswith((" for", " by", " at")) and _CIRCUMSTANCE.search(value):
        return True
    return bool(_MODIFIER.search(lead))


def _end_of_calculation(text: str, mentions: list[Mention]) -> Mention:
    """The first mention or, as in "3 apples + 4 apples = 7", the result that it leads to."""
    result = mentions[0]
    for last, mention in pairwise(mentions):
        gap = wording.plain(text[last.end : mention.start].replace(" * ", " + ")).rstrip()
        if not re.search(r"(?:[-+/=×÷]| x)$", gap):
            break
        result = mention if "=" in gap + mention.values[0] else result
    return result


def _sentence_end(text: str, start: int) -> int:
    display = _DISPLAY.match(text, start)
    limit = min(len(text), start + _MAX_FORMULA_CHARS)
    end = _SENTENCE_END.search(text, display.end() if display else start, limit)
    return end.start() if end else limit


def _sentence_start(text: str, end: int) -> int:
    """Where the sentence that runs up to `end` begins. A displayed formula is never split."""
    floor = max(0, end - _MAX_FORMULA_CHARS)
    start = max(floor - 1, *[text.rfind(mark, floor, end - 1) for mark in ("\n", ". ", "? ")]) + 1
    opening = text.rfind("\\[", floor, start)
    is_inside = opening >= 0 and text.find("\\]", opening, start) < 0 <= text.find(
        "\\]", start, end
    )
    return opening if is_inside else start
