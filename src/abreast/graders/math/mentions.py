"""Finds the numbers and formulas in prose, whether in LaTeX, Unicode or plain text."""
# ruff: noqa: RUF001

import re
from collections.abc import Iterator

from abreast.graders.answers.mention import Link, Mention
from abreast.graders.answers.wording import OUTSIDE_A_WORD
from abreast.graders.math.formula import IN_TWO_UNITS, THOUSANDS, is_formula
from abreast.graders.math.units import SCALES, SYMBOLS, UNITS

_MATH_OR_PRICE = re.compile(
    r"\$(?:\$([^$]{1,2000}+)\$\$"
    r"|(?<![\\\d]\$)(?:(?<!\d \$)( [^$\n]{2,1000}+)(?<= )\$"
    r"|((?:[^$\n\\]++|\\.){1,200}+)(?<!\s)\$(?!\d)))"  # unlike "$5 and $6"
)

# Outside math delimiters, a formula is a run of these, with spaces only around its operators.
_ATOMS = (
    rf"(?:\d{{1,3}}(?:{THOUSANDS}\d{{3}})+(?!\d)|\d+|(?<![\w.])\.\d+)"  # a number,
    r"(?:(?:[.,:]|\{,\})\d+)*"  # its decimals or minutes,
    r"(?:(?: | and )\d+/\d+| ?[¼-¾⅐-⅞]|[eE][-+]?\d+| ?[ap]\.?m\b\.?)?",  # and what completes it
    r"\\(?!text|mbox|q?quad|end|approx)[a-zA-Z]+(?: (?=[\d{\\]))?",  # a LaTeX command
    r"\{(?:[^{}]|\{[^{}]{0,200}\}){0,200}\}",  # its argument
    r"\\?[$€£¥₹](?=[\d.])| ?\\?%|[π√∛∞°¼-¾⅐-⅞²³¹⁰-⁹⁻]",  # a symbol
    r"(?<=\d) (?:squared|cubed|factorial)(?! [a-z])",  # an operator in words
    r"(?<=\d) (?=[π√]|\\[fsp]|pi\b)",  # the space in "6 √5"
    r"(?<![A-Za-z'])(?:sqrt|pi|sin|cos|tan|log|ln|[A-Za-z])(?![A-Za-zÀ-ɏ']|\.[a-z]\.)",  # a name
    r"[(\[](?!i\.e\.)(?:[^()\[\]\nA-Za-z]|\\[a-z]+|sqrt|pi|[A-Za-z](?![A-Za-z])"
    r"|\([^()]{0,60}\)){1,100}+[)\]]",  # brackets with no words in them
)
_TERM = f"(?:{'|'.join(_ATOMS)}){{1,40}}+"
_OPERATOR = (
    r"(?: ?(?:[<>!]?=|[-+/^_×÷·±<>≤≥≠≈∪]|\\(?:times|cdot|div|pm|approx|[lg]eq?)\b) ?"
    r"|\*\*?(?![ *])| \* | (?:x|plus|minus|times|divided by) (?=\d))"
)
_UNITS = sorted({*UNITS, *SYMBOLS, "percent"} - {"in", "A"}, key=lambda name: (-len(name), name))
_POWER = r"(?:[²³]|\^[23](?!\d))?"
_UNIT = rf"(?: ?(?:{'|'.join(SCALES)}))?(?: ?(?:{'|'.join(_UNITS)})(?![A-Za-z]){_POWER})?"
_ABOUT = ("about", "approximately", "roughly", "around")
LEADING_WORDS = {*_ABOUT, "sqrt"}  # the long words with which a mention may begin
_ROUGHLY = rf"(?:(?:{'|'.join(_ABOUT)}) (?=[\d$\\*])(?:\*\*)?|[≈~] ?)"
_MENTION = re.compile(
    rf"{OUTSIDE_A_WORD}"
    r"(?:\\\((?P<inline>(?:[^\\]|\\[^()]){1,2000}+)\\\)"
    r"|\\\[(?P<display>(?:[^\\]|\\[^\[\]]){1,2000}+)\\\]"
    r"|(?:[Ss]tep|[Cc]ase|[Pp]art|[Ff]igure|[Tt]able) #?\d+"  # matched only to be skipped,
    r"|(?:\\[pb]?mod ?|\(mod )\{?\d+"  # as is a modulus
    rf"|{_ROUGHLY}?(?<![A-Za-z\d])"
    rf"(?P<bare>{IN_TWO_UNITS}"
    rf"|(?:(?<![\w)])[-±])?{_TERM}(?:{_OPERATOR}-?{_TERM}){{0,60}}+{_UNIT}))"
)
_UNIT_AFTER_BOX = re.compile(
    rf"(\\boxed\{{[\d.,]{{1,30}})(\}}(?:\\\))?)( (?:{'|'.join(_UNITS)}))(?=,? \(?or\b)"
)
_NUMBERING = re.compile(r"^[ *#]{0,6}\d{1,2}[.)] \S", re.MULTILINE)
_OR = re.compile(
    r"\\text\w*\{[ ,]*or(?: maybe| possibly)?(?: *\})?|,? \bor\b(?: maybe| possibly)?|或"
    r"|\\q?quad(?= *[a-z] ?=)"
)
_MAY_HOLD_OR = re.compile("or|或|quad")

HAS_VALUE = re.compile(r"[\dπ∞¼-¾⅐-⅞]|\\(?:pi|infty|frac|sqrt)|\bpi\b")


def with_directed_delimiters(text: str) -> str:
    r"""The text with `\(..\)` for `$..$`, so that a search may start anywhere. Prices stay."""
    return _MATH_OR_PRICE.sub(_directed, text) if "$" in text else text


def with_units_in_boxes(text: str) -> str:
    r"""The text with the unit inside the box in `\boxed{2} hours, or 120 minutes`.

    Without its unit, the box would differ from the same value in another unit.
    """
    return _UNIT_AFTER_BOX.sub(r"\1\3\2", text)


def find_mentions(text: str, start: int, end: int) -> Iterator[Mention]:
    """The numbers and formulas between two positions, each with its unit if that is known."""
    for match in _MENTION.finditer(text, start, end):
        formula = match["inline"] or match["display"]
        if formula and not is_formula(formula.replace("\n", " ")) and " " in formula:
            yield from find_mentions(text, match.start() + 2, match.end() - 2)
        elif formula or (HAS_VALUE.search(match["bare"] or "") and not _is_numbering(match)):
            rough = r"\approx " if match["bare"] and match.start("bare") > match.start() else ""
            yield formula_mention(match.start(), match.end(), formula or rough + match["bare"])


def _is_numbering(match: re.Match[str]) -> bool:
    """Whether a number only numbers the item of a list."""
    text, start = match.string, match.start()
    item = _NUMBERING.match(text, text.rfind("\n", max(0, start - 7), start) + 1)
    return bool(item and item.end() > match.end())


def formula_mention(start: int, end: int, formula: str) -> Mention:
    """A formula as a mention, which has several values if it holds an "or"."""
    if not _MAY_HOLD_OR.search(formula):
        return Mention(start, end, (formula.strip(),))
    values = tuple(filter(None, (part.strip() for part in _OR.split(formula))))
    return Mention(start, end, values or (formula,), link=Link.OR)


def _directed(math: re.Match[str]) -> str:
    return rf"\[{math[1]}\]" if math[1] else rf"\({math[2] or math[3]}\)"
