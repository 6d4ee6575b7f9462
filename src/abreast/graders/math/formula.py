"""Turns an answer or a label, in LaTeX, Unicode or plain text, into one LaTeX formula."""
# ruff: noqa: RUF001

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from abreast.graders.answers.normalize import strip_markup
from abreast.graders.math.units import DEGREE, OTHER_UNITS, SCALES, SYMBOLS, UNITS, Unit

THOUSANDS = r"(?:,\\! ?|\{,\}|\\[, ]|[, '])"
_TEXT = r"\\(?:text\w*|math(?:rm|it|bf)|mbox) ?\{([^{}]*)\}"
_WORD = re.compile(
    r"(?<![\\a-z])(?:(?!(?:sqrt|sin|cos|tan|log|exp)\b)[a-z]{3,}"
    r"|(?:as|at|be|i[fnst]|no|of|so|to|we)\b)|[\u0400-\u1fff\u3000-\ud7ff]",  # and other scripts
    re.IGNORECASE,
)
_LATEX_WORDS = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end|operatorname) ?\{[^{}]*\}")
_CURRENCY = r"(?:USD?|EUR|GBP|INR|RMB|CNY|Rs\.?|\\pounds|\\euro)"
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
_PRICE = re.compile(r"\\?\$ ?[\d.,]+")
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ"
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "∙": r"\cdot "}
    | {"÷": r"\div ", "±": r"\pm ", "∓": r"\mp ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "}
    | {"⩽": r"\le ", "⩾": r"\ge ", "∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "°": r"^\circ "}
    | {"α": r"\alpha ", "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "ℝ": r"\mathbb{R}"}
    | dict.fromkeys("€£¥₹₩₽", "")
)
_RADICAND = r"(?:\(((?:[^()]|\([^()]*\))*)\)|\{([^{}]*)\}|([\d.]+|[a-zA-Zπ]))"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\$)([\d.]+)[kK]$", r"\1 thousand"),
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-z])\.?|\\?\$|\\[()]|&(?==)", ""),
        (r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|(?<!\\)\\[\[\]]", ""),
        (r"^\\boxed\{(.*)\}$", r"\1"),
        (r"\\boxed(?=\{)", ""),  # math-verify would read only that part
        (r"\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?$", ""),
        (r"\\(?:[lL]arge|[hH]uge|bf|rm)\b|\\(?:text)?color\{\w+\}|\\underline|\\$", ""),
        (r"^ *\{([^{}]*)\} *$", r"\1"),
        (r"^\(([\d.]+ [a-z](?:/s)?)\)$", r"\1"),  # a remark such as "(500 m)"
        (r"\{:\}", ":"),
        (r"(\\\\)\[\d+\w\w\]", r"\1"),
        (r"\\varnothing", r"\\emptyset"),
        (r"^\\text\w*\{\([A-E]\) ?\}(?=.*\d)", ""),  # the letter of an option
        (r"^[A-E]: (?=\d)", ""),
        (rf"^(?:{_CURRENCY}|\\text\w*\{{{_CURRENCY} ?\}})(?=[ \\,]*\d)", ""),
        (r"^(\\text\w*\{)?[A-Z][A-Za-z' ]{1,80} (?:is|are|[a-z]{2,}(?:s|ed)) (?=[\d}])", r"\1"),
        (r"\\text\{\}", ""),  # what is left of a sentence's start, such as "She pays"
        (r"(\\mathrm\{[^{}]*)\^\{-\d\}\}$", r"\1⁻}"),  # a unit such as m s^{-1}
        (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
        (
            r"\\(?:math|text)bf ?\{([^{}a-z]*)\}|\\(?:text\w*|mbox) ?\{([^{}a-z]*\d[^{}]*)\}",
            r" \1\2",
        ),
        (r"\\frac(\{\\(?:text|mathrm)\{[^{}]*\}(?:\^\d)?\}){2}$", r"\\text{per}"),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (r"\*\*|`", ""),
        (r"(?<=\d)\{,\}(?=\d{1,2}(?!\d))", "."),
        (r"(?<!\\)\\(?:[,;:! ]|q?quad\b)|~(?!\A)", " "),
        (rf"(?:√|(?<![\\a-z])sqrt) ?{_RADICAND}", r"\\sqrt{\1\2\3}"),
        (rf"∛ ?{_RADICAND}", r"\\sqrt[3]{\1\2\3}"),
        (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1 "),
        (r"(?<![\\a-zA-Z])inf(?:inity)?\b", r"\\infty "),
        (r"\^ ?(-?\d+\.\d+|-\d+|\d\d+)", r"^{\1}"),
        (r"(?<=\d) (?:x|times) (?=\d)", r" \\times "),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"(?<=\d) divided by (?=\d)", " / "),
        (r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}"),
        (r" *(?:\\?%|\\text\{ ?(?:percent|\\?%) ?\}|\bper ?cent\b)", r"\\%"),
    )
]
_GROUPED = re.compile(rf"(?<![\d.,])[1-9]\d{{0,2}}(?:{THOUSANDS}\d{{3}})+(?!\d|,\d{{3}})")
_INDIAN = re.compile(r"(?<![\d.,])[1-9]\d?(?:,\d\d)+,\d{3}(?!,?\d)")
_MIXED = re.compile(
    r"(-?)(\d{1,30})(?: +(?:and )?(\d{1,9})/(\d{1,9})| *\\frac\{(\d{1,9})\}\{(\d{1,9})\})"
)
# A quantity in two units, as in "2 hours and 30 minutes".
IN_TWO_UNITS = (
    r"\d{1,9}+ (?:h(?:ou)?rs?(?: and)? \d\d? min(?:ute)?s?"
    r"|min(?:ute)?s?(?: and)? \d\d? sec(?:ond)?s?"
    r"|f(?:ee|oo)?t(?: and)? \d\d? inch(?:es)?"
    r"|(?:pound|lb)s?(?: and)? \d\d? (?:ounces?|oz))\b"
)
_IN_TWO_UNITS = re.compile(IN_TWO_UNITS)
_REPEATING = re.compile(r"(\d{0,30})\.(\d{0,30})\\(?:overline|bar|dot) ?\{?(\d{1,30})\}?")
_LEADING_WORDS = re.compile(
    r"(?:\\text\w* ?\{[^{}]*(?::|\bis) ?\}:?|[A-Za-z ]{3,60}(?::|\bis\b:?)) *"
)
_LAST_UNIT = re.compile(
    rf"(?:{_TEXT}|(?<=[ /])([A-Za-z]{{3,}})\.?|(?<![\\A-Za-zμ])([A-Za-zμ]{{1,3}})\.?"
    r"|([\u0400-\u1fff\u3000-\ud7ff]+)|\^\{?\\circ\}? ?[CF]?|\\(?:degree|Omega|mu))"
    r"([_^]\{?-?\d\}?)?$"
)
# After a number these change its value, so they are not dropped as units.
_NOT_UNITS = re.compile(
    r"squared|cubed|factorial|hundred|dozen|hal(?:f|ves)|(?:third|fourth|fifth|tenth)s?"
    r"|[ie]|[abcnpqrxyz]{2,3}|.*\b(?:not|wrong|maybe)\b.*"
    r"|.*\b(?:or|and|to|through|if|unless)\b.*\d(?! ?(?:d\.?p|s\.?f|decimal|significant)).*"
)
_IN_DEGREES = re.compile(r" ?(?:\^\{?\\circ\}?|degrees)")
_TIME_OF_DAY = re.compile(r"\d:\d\d [ap]\.?m$", re.IGNORECASE)


class Formula(NamedTuple):
    latex: str
    unit: Unit | None = None  # if it is one that can be converted
    scale: int = 1  # as in "1.5 million"


def is_formula(text: str) -> bool:
    """Whether text is mathematics alone, with no sentence around it."""
    text = _LATEX_WORDS.sub("", text) if "\\" in text else text
    return not _WORD.search(text) and not re.search(r"(?<!\\)\$.*\$|(?<!\\)\\[(\[]|\n", text)


def read_formula(text: str) -> Formula:
    """The formula without markup, separators, a sentence's start and its unit."""
    if _PLAIN.fullmatch(text):
        return Formula(text)
    text = strip_markup(strip_markup(text).strip("\"'"))
    dollars = UNITS["dollar"] if _PRICE.fullmatch(text) else None
    if not re.search(r"[(\[][^()\[\]]*\d,\d", text):  # in (1,000) the comma may part two numbers
        for grouped in (_GROUPED, _INDIAN):
            text = grouped.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    if not text.isascii():
        text = re.sub(f"[{_SUPERSCRIPTS}]+/[₀-₉]+", lambda run: _compatible(run[0]), text)
        text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda run: f"^{{{_compatible(run[0])}}}", text)
        text = re.sub("[₀-₉]+", lambda run: f"_{{{_compatible(run[0])}}}", text)
        text = re.sub("[¼-¾⅐-⅞]", _as_frac, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = " ".join(text.translate(_SYMBOLS).split())
    if (words := _LEADING_WORDS.match(text)) and words.end() < len(text):
        text = text[words.end() :]
    formula = _in_smaller_unit(text) or _without_unit(text)
    latex = _REPEATING.sub(_as_fraction, formula.latex)
    if mixed := _MIXED.fullmatch(latex):
        sign, whole, top, bottom = (part for part in mixed.groups() if part is not None)
        latex = f"{sign}{int(whole) * int(bottom) + int(top)}/{bottom}"
    return formula._replace(latex=latex, unit=formula.unit or dollars)


def _in_smaller_unit(text: str) -> Formula | None:
    words = re.sub(_TEXT, r" \1 ", text).split()
    if not _IN_TWO_UNITS.fullmatch(" ".join(words)):
        return None
    count, larger, *_, rest, smaller = words
    unit = UNITS[smaller]
    return Formula(str(int(count) * UNITS[larger].size / unit.size + int(rest)), unit)


def _without_unit(text: str) -> Formula:
    names: list[str] = []
    rest, is_power = text, False
    while len(names) < 12 and (last := _LAST_UNIT.search(rest, max(0, len(rest) - 80))):
        name = next(filter(None, last.groups()[:4]), "").strip(" .")
        before = rest[: last.start()].rstrip(" /").removesuffix(r"\cdot").rstrip()
        if not _may_be_a_unit(name, is_short=bool(last[3]), before=before, is_inner=bool(names)):
            break
        names[:0], rest, is_power = name.split(), before, is_power or bool(last[5])
    if not re.search(r"\d|\\pi", rest) or rest.endswith(("+", "-", "=", "^", "_", "*", "times")):
        return Formula(text)
    scale = SCALES.get(names[0].lower()) or SCALES.get(names[0][0]) or 1 if names else 1
    unit = UNITS.get(names[0].lower()) if len(names) == 1 and not is_power else None
    if _IN_DEGREES.fullmatch(text, len(rest)):
        return Formula(rest, DEGREE)
    return Formula(rest, unit or (None if is_power else SYMBOLS.get("/".join(names))), scale)


def _may_be_a_unit(name: str, is_short: bool, before: str, is_inner: bool) -> bool:
    """Short names outside `\\text{}` are variables, as in `2t`, unless they are known units."""
    if _NOT_UNITS.fullmatch(name) or _TIME_OF_DAY.search(f"{before} {name}"):
        return False
    if not is_short:
        return True
    if len(name) == 1:  # `5m` is a length, but `3 + 2m` is a formula
        is_known = name.lower() in UNITS or name in "NJKVW" or (name == "a" and is_inner)
        return is_known and bool(re.fullmatch(r"-?[\d.]+(?: ?[A-Za-z]+)*", before))
    is_word = name in ("st", "nd", "rd", "th", "sq", "of", "is", "to")
    return is_word or name.lower() in UNITS or name in SYMBOLS or name in OTHER_UNITS


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def _as_frac(character: re.Match[str]) -> str:
    top, _, bottom = _compatible(character[0]).partition("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    tail = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(f"0{whole}{fixed}") + tail) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
