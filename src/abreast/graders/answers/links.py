"""Reads the words between two possible answers: whether they list, hedge or correct."""

import re

from abreast.graders.answers.keywords import Keywords
from abreast.graders.answers.languages import any_word, words
from abreast.graders.answers.mention import Link, Mention, Source
from abreast.graders.answers.other_cases import DOUBT_WORDS, offers_second_answer
from abreast.graders.answers.repeated_answers import both_stand
from abreast.graders.answers.wording import (
    BEFORE_VALUE,
    CORRECTION,
    FILLER,
    OUTSIDE_A_WORD,
    REACH,
    SENTENCE_BREAK,
    following,
    plain,
    sentence_before,
)

OR = rf"(?:\bor\b|\bxor\b|\bv(?:ersu)?s\b\.?|\\lor\b|\\vee\b|{any_word('or_')})"
_AND = rf"(?:\b(?:and|as well as|but also|(?:along|together) with)\b|, plus\b|&|{any_word('and_')})"
_MAYBE = (
    r"\b(?:maybe|perhaps|possibly|potentially|arguably|alternatively|else|unless"
    r"|if not(?: that| so)?|otherwise(?:,? (?:pick|choose|use|try))?"
    r"|unless [^.!?\n]{1,120}?in which case"
    r"|failing that|if (?:that|this|it)(?:'s| is) (?:wrong|not right|incorrect)"
    r"|(?:it|answer|that|this|but|or) (?:could|might|may|can)(?: \w+){0,3} be"
    r"|(?<=, )(?:could|might) be|(?:could|might|may) also be"
    r"|(?:second|next|other|another|backup) (?:best )?(?:guess|choice)"
    r"|(?:another|other|alternative)(?: possible| likely)? (?:answer|possibility|candidate)"
    r"(?:,[a-z ]{1,30}(?=:))?"
    rf"|(?:alternative|backup)(?=:))\b|{any_word('maybe')}"
)
_ENDS_IN_MAYBE = re.compile(rf"{OUTSIDE_A_WORD}(?:{_MAYBE}){BEFORE_VALUE}")
_ENDS_IN_ALTERNATIVE = re.compile(rf"{OUTSIDE_A_WORD}(?:{OR}|{_MAYBE}){BEFORE_VALUE}")
_HAS_MAYBE = re.compile(_MAYBE)
# A bare "or" must follow the earlier answer closely, or begin a clause.
_ENDS_IN_OR = re.compile(rf"(?:^ ?(?:\S+ ){{0,3}}?\S*?|[,;.!?(\n])\s*(?:and/)?{OR}{BEFORE_VALUE}")
_SEPARATOR = (
    rf"(?:[\s,;/\\|.!?•+)\]-]|\(\d\d?%\)|(?<=\n)\(?\w[.)]|(?<= )[a-j]\. |{_AND}"
    r"|\b(?:option|choice)\b|\b[a-z]\d? ?=)"
)
_LIST = re.compile(rf"(?P<unit>(?: ?(?!{_AND})[^\W\d]{{1,15}}){{0,2}}?){_SEPARATOR}*+")
_LIST_OF_ANSWERS = re.compile(rf"(?:[\s,;/|.!?]|{_AND})(?:{_SEPARATOR}|{FILLER}|[:#>(])*+|")
_ITEM = (
    "(?:case|option|guess|answer|attempt|possibility|candidate|interpretation|scenario|method"
    "|approach)"
)
_NUMBERED = re.compile(rf"{_ITEM} #?\d+")
LIST_WORD = re.compile(rf"{FILLER}|{_ITEM}|well|along|together|plus")  # a long one in those above
_NAME = re.compile(r"(?:(?<![\w)}^])(?P<name>[A-Za-z])(?:_\{?\w{1,3}\}?)?|\S) ?=(?![^=]*[=\n])")
_RANGE = re.compile(r" ?(?:to|through|到|至) ?")
_CHANGE = re.compile(r"(?<!where )(?<!is )\bfrom$|\b(?:round|add|convert|compar)")
_POSSIBLE = re.compile(
    r"\)? (?:(?:is|are|being|seems?|would|could|might|may) (?:also|all|both|equally|just as)"
    r"(?: be)? (?:possible|plausible|likely|correct|right|valid|acceptable|a possibility)"
    r"|(?:is|could be|might be|may be) (?:possible|correct|right|valid) (?:too|as well)"
    r"|(?:could|might|may) (?:just )?as (?:well|easily) be (?:right|correct|the answer)"
    r"|also works|works too|otherwise)\s*(?:$|[.!)\n])"
)
_IF = re.compile(r"\b(?:if|assuming)\b")
_IF_ABOVE = re.compile(r"\b(?:If|Assuming) [^.\n]*:[*\s]*+(?:\\[(\[]\s*+)?$")

# Each phrase of the patterns above has the words of one of these. Most text has none.
_MAYBE_WORDS = (
    "maybe", "perhaps", "possibly", "potentially", "alternatively", "alternative", "otherwise",
    "else", "unless", "if not", "wrong", "incorrect", "failing", "could be", "might be", "may be",
    "can be", "guess", "choice", "backup", "answer other", "answer another", "possibility",
    "candidate", "arguably", *words("maybe"),
)  # fmt: skip
HEDGE_WORDS = (*_MAYBE_WORDS, "or", "xor", "vs", "versus", "lor", "vee", *words("or_"))
AFTERTHOUGHT_WORDS = (
    *_MAYBE_WORDS, "possible", "plausible", "likely", "correct", "right", "valid", "acceptable",
    "works also", "works too", "as be", *DOUBT_WORDS,
)  # fmt: skip
_MAYBES, _HEDGES = Keywords(*_MAYBE_WORDS), Keywords(*HEDGE_WORDS)
_AFTERTHOUGHTS = Keywords(*AFTERTHOUGHT_WORDS)


def link_between(text: str, first: Mention, second: Mention) -> Link | None:
    """How two neighbouring mentions are joined. None if they are unrelated, or one is corrected."""
    if second.start - first.end > REACH:
        are_boxes = first.source is second.source is Source.BOX
        return Link.PARTS if are_boxes and not has_correction(text, first, second.start) else None
    gap = plain(text[first.end : second.start])
    has_hedge = may_hedge(gap)
    if has_hedge and _ENDS_IN_MAYBE.search(gap):
        return Link.MAYBE
    if Source.PROSE not in (first.source, second.source) and offers_second_answer(
        text, first, second, gap
    ):
        return Link.OR
    link = _link(text, first, second, gap, has_hedge)
    return None if link is None or CORRECTION.search(gap) else link


def _link(text: str, first: Mention, second: Mention, gap: str, has_hedge: bool) -> Link | None:
    """How two mentions are joined by the plain words in `gap`, if those correct neither."""
    is_marked = [first.source is not Source.PROSE, second.source is not Source.PROSE]
    if has_hedge and _ENDS_IN_OR.search(gap):
        # In "3 rows of 4, or \boxed{12}" and "x = -2 or x = \boxed{5}", the box picks one.
        if is_marked == [False, True] and re.search("[,=]", gap):
            return None
        is_working = not is_marked[0] and _name(text, second) == ""  # "twice 6, or 2 * 6 = 12"
        return None if is_working else Link.OR
    if is_marked == [False, True]:
        return None
    if has_hedge and all(is_marked) and _HAS_MAYBE.search(re.split(r"[.!?]\s", gap)[-1]):
        return Link.MAYBE
    if _RANGE.fullmatch(gap) and not _CHANGE.search(sentence_before(text, first.start)):
        return Link.OR  # "7 to 9", but not "it rose from 7 to 9"
    if all(is_marked) and is_possible_too(text, second):
        return Link.MAYBE
    if all(is_marked) and _IF.search(gap) and _are_cases(text, first, second):
        return Link.OR
    if _is_list(text, first, second, gap):
        names = {_name(text, first), _name(text, second)} - {None}
        return Link.PARTS if "" in names or len(names) > 1 else Link.AND
    if all(is_marked) and both_stand(text, first, second, gap):
        return Link.OR
    return Link.PARTS if first.source is second.source is Source.BOX else None


def ends_in_alternative(text: str, position: int) -> bool:
    """Whether a word such as "or" or "maybe" leads up to `position`."""
    lead = text[max(0, position - 60) : position]
    return may_hedge(lead) and _ENDS_IN_ALTERNATIVE.search(plain(lead)) is not None


def ends_in_maybe(text: str) -> bool:
    return _MAYBES.may_be_in(text) and _ENDS_IN_MAYBE.search(plain(text)) is not None


def may_hedge(text: str) -> bool:
    """False if the text surely has no word such as "or" or "maybe"."""
    return _HEDGES.may_be_in(text)


def may_have_afterthought(text: str) -> bool:
    """False if the text surely has no phrase such as "it may be" or "is also possible"."""
    return _AFTERTHOUGHTS.may_be_in(text)


def is_possible_too(text: str, mention: Mention) -> bool:
    """Whether words such as "is also possible" follow a mention."""
    return _POSSIBLE.match(following(text, mention)) is not None


def has_correction(text: str, mention: Mention, end: int) -> bool:
    """Whether the words from a mention up to `end` take something back."""
    return CORRECTION.search(text, mention.end, end) is not None


def _are_cases(text: str, *mentions: Mention) -> bool:
    """Whether each holds only under a condition, as in "If it is wet, A. If it is dry, C"."""
    return all(
        _IF.search(sentence_before(text, one.start))
        or _IF.match(following(text, one).lstrip(" ("))
        or _IF_ABOVE.search(text, max(0, one.start - 100), one.start)
        for one in mentions
    )


def _is_list(text: str, first: Mention, second: Mention, gap: str) -> bool:
    if first.source is not Source.PROSE and _LIST_OF_ANSWERS.fullmatch(_NUMBERED.sub("", gap)):
        return True
    if _repeats_sentence(text, first, gap):
        return True
    if not (listed := _LIST.fullmatch(gap)):
        return False
    ends_sentence = first.source is Source.PROSE and SENTENCE_BREAK.search(gap)
    if ends_sentence and re.search(r"\w\w", sentence_before(text, first.start)):
        return False  # that sentence is about something else
    return plain(text[second.end : second.end + 40]).startswith(listed["unit"])


def _repeats_sentence(text: str, first: Mention, gap: str) -> bool:
    """Whether `gap` ends with the words that led up to `first`, as in "It is 7. It is 9"."""
    *ending, lead = SENTENCE_BREAK.split(gap)
    if not ending or len(" ".join(ending).split()) > 3:
        return False
    lead, before = lead.strip(), sentence_before(text, first.start)
    return bool(lead) and _NUMBERED.sub("#", lead) == _NUMBERED.sub("#", before)


def _name(text: str, mention: Mention) -> str | None:
    """The variable that a mention gives a value to. "" if it is a result of some other equation."""
    is_box = mention.source is Source.BOX
    start = max(0, mention.start - 12) if is_box else mention.start
    equation = _NAME.search(text[start : mention.end][:200])
    if equation is None:
        return None
    is_alone = is_box or not plain(equation.string[: equation.start()]).strip()
    return equation["name"] if equation["name"] and is_alone else ""
