"""Numbers that a reply spells, in whole or in part, with words."""

import re
from decimal import Decimal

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
_DENOMINATORS = {
    "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8,
    "ninth": 9, "tenth": 10, "twelfth": 12, "sixteenth": 16, "twentieth": 20, "hundredth": 100,
    "thousandth": 1000, "millionth": 10**6,
}  # fmt: skip
# "18 quarters" are mostly coins, and "18 dozen" mostly answers "how many dozen?".
_PARTS = {f"{name}s": size for name, size in _DENOMINATORS.items() if name != "quarter"}
_PARTS["halves"] = 2
VALUE_WORDS = {*_PARTS, "hundred", "hundreds"}  # each changes the value of the number before it
_WITH_VALUE_WORD = re.compile(
    r"(?P<number>\d(?<![\d,.]\d)(?:\d|,(?=\d{3})){0,30}+(?:\.\d{1,30}+)?)"
    r"(?P<markup>(?:[ *$}]|\\[), ]|\\text\{){1,6}+)"
    rf"(?P<word>{'|'.join(VALUE_WORDS)})\b(?!-| dollar bill)"
)
_DIGIT_WORD = "|".join(_SMALL[:11])
# Such words are arithmetic only where the clause ends with them: not in "18 over 5 days".
_OPERATION = re.compile(
    rf" (?<=\d )(?:(?P<operator>point|over|times|plus|minus|to the power of) "
    rf"(?P<operand>\d{{1,9}}|{_DIGIT_WORD})"
    rf"|and (?P<top>an?|{_DIGIT_WORD})[ -](?P<bottom>{'|'.join(_DENOMINATORS)})s?)"
    r'(?=[*$}"]|[.,;](?!\d)|</|$)',
    re.MULTILINE,
)
_OPERATORS = {"point": ".", "over": "/", "to the power of": "^"}
_RUPEES = re.compile(r"\bRs\.? ?(?=\d)")
_BULLET = re.compile(r"(?<=[:*]\n)- ")  # under a heading, where it is no minus sign
_SUBSCRIPT = re.compile("[₀-₉](?<=[a-z].)(?= ?=)")


def spelled_number(text: str) -> str | None:
    """The digits of a text such as "forty-two" or "Eighteen dollars", up to 99."""
    if len(text) > 40 or not (words := _SPELLED.fullmatch(text.lower())):
        return None
    return str(sum(_VALUES[word] for word in words.groups() if word))


def with_symbols(text: str) -> str:
    """The text with -5 for "negative 5", 2/3 for "2 thirds", x_1 for x₁, and the like."""
    if not text.isascii():
        text = _SUBSCRIPT.sub(lambda digit: f"_{ord(digit[0]) - ord('₀')}", text)
    if "\n- " in text:
        text = _BULLET.sub("* ", text)
    if "Rs" in text:
        text = _RUPEES.sub("₹", text)
    if "egative " in text or "minus " in text or "负" in text or "負" in text:
        text = _SIGN.sub("-", text)
    if "hundred" in text or "thirds" in text or "ths" in text or "halves" in text:
        text = _WITH_VALUE_WORD.sub(_as_value, text)
    text = _OPERATION.sub(_as_operation, text)
    return _HALF.sub(" 1/2", text) if " and a half" in text else text


def _as_value(match: re.Match[str]) -> str:
    number, parts = match["number"].replace(",", ""), _PARTS.get(match["word"])
    value = f"{number}/{parts}" if parts else f"{(Decimal(number) * 100).normalize():f}"
    return value + match["markup"].rstrip(" ")


def _as_operation(match: re.Match[str]) -> str:
    if match["bottom"]:
        return f" {_VALUES.get(match['top'], 1)}/{_DENOMINATORS[match['bottom']]}"
    operator = _OPERATORS.get(match["operator"], f" {match['operator']} ")
    return f"{operator}{_VALUES.get(match['operand'], match['operand'])}"
