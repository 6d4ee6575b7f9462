"""Compares plain numbers exactly. Most answers are such, and need no SymPy."""

import re
from fractions import Fraction
from typing import NamedTuple

from abreast.graders.math.formula import Formula

# A model may repeat a decimal's period for thousands of places. `int` takes 4,300 digits.
_DIGITS = r"(?:\d{1,60}(?:\.\d{0,4000})?|\.\d{1,4000})"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<top>{_DIGITS})(?: ?/ ?(?P<bottom>{_DIGITS}))?"
    r"|\\frac(?:\{(?P<over>-?\d{1,60})\}\{(?P<under>\d{1,60})\}|(?P<a>\d)(?P<b>\d)))(?P<percent>\\%)?",
    re.ASCII,
)
_PLACES = 6  # to which decimals are rounded, as in math-verify
_RELATIVE_TOLERANCE = Fraction(1, 10_000)
_ROUNDING_TOLERANCE = Fraction(1, 50)


class Number(NamedTuple):
    written: Fraction  # 12.5 for "12.5%"
    factor: Fraction  # a hundredth for a percentage, or the scale of "1.5 million"
    places: int | None  # how many decimal places it has, if it is a decimal

    @property
    def value(self) -> Fraction:
        return self.written * self.factor


def read_number(formula: Formula) -> Number | None:
    """The formula as a whole number, decimal, fraction or percentage. None if it is not one."""
    if not (match := _NUMBER.fullmatch(formula.latex)):
        return None
    top = match["top"] or match["over"] or match["a"]
    bottom = match["bottom"] or match["under"] or match["b"]
    if bottom and not Fraction(bottom):
        return None
    written = Fraction(top) / Fraction(bottom) if bottom else Fraction(top)
    factor = Fraction(1, 100) if match["percent"] else Fraction(formula.scale)
    places = len(top.partition(".")[2]) if "." in top and not bottom else None
    return Number(-written if match["sign"] == "-" else written, factor, places)


def are_equal(a: Number, b: Number) -> bool:
    """Either may leave out the other's percent sign or scale: 12.5% equals 0.125, and 12.5 too."""
    is_decimal = a.places is not None or b.places is not None
    if _are_close(a.value, b.value, is_decimal):
        return True
    return 1 in (a.factor, b.factor) and _are_close(a.written, b.written, is_decimal)


def is_rounding(rounded: Number, exact: Fraction, is_rough: bool) -> bool:
    """Whether `rounded` is `exact` to its last place. Unless it is rough, it must be close too."""
    step = Fraction(1, 10 ** (rounded.places or 0))
    for value in (exact, exact / rounded.factor):
        error = abs(rounded.written - value)
        is_close = error < step and error <= _ROUNDING_TOLERANCE * abs(value)
        if is_close or (is_rough and 2 * error <= step):
            return True
    return False


def _are_close(a: Fraction, b: Fraction, is_decimal: bool) -> bool:
    if a == b or not is_decimal:
        return a == b
    is_near = abs(a - b) <= _RELATIVE_TOLERANCE * max(abs(a), abs(b))
    return is_near and round(a, _PLACES) == round(b, _PLACES)
