"""Numbers that a reply spells, in whole or in part, with words."""

import re

_SMALL = [
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
    "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
]  # fmt: skip
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUES = dict(zip(_SMALL + _TENS, [*range(20), *range(20, 100, 10)], strict=True))
_SPELLED = re.compile(
    rf"(?:({'|'.join(_TENS)})(?:[- ]({'|'.join(_SMALL[1:10])}))?|({'|'.join(_SMALL)}))"
    r"(?: (?!\w+(?:ths|rds|rters|lves|nds|ons|dreds|zens))[a-z]+s)?"  # a unit, not a fraction
)
# "Minus" is a sign only after a verb or a colon. Elsewhere it subtracts.
_SIGN = re.compile(r"(?:[Nn]egative |(?:(?<=is )|(?<=: ))minus |(?<=[是为為于:])[负負])(?=\$?\d)")
_HALF = re.compile(r"(?<=\d) and a half\b")
_SUBSCRIPT = re.compile("[₀-₉](?<=[a-z].)(?= ?=)")


def spelled_number(text: str) -> str | None:
    """The digits of a text such as "forty-two" or "Eighteen dollars", up to 99."""
    if len(text) > 40 or not (words := _SPELLED.fullmatch(text.lower())):
        return None
    return str(sum(_VALUES[word] for word in words.groups() if word))


def with_symbols(text: str) -> str:
    """The text with -5 for "negative 5", 2 1/2 for "2 and a half", and x_1 for x₁."""
    if not text.isascii():
        text = _SUBSCRIPT.sub(lambda digit: f"_{ord(digit[0]) - ord('₀')}", text)
    if "egative " in text or "minus " in text or "负" in text or "負" in text:
        text = _SIGN.sub("-", text)
    return _HALF.sub(" 1/2", text) if " and a half" in text else text
