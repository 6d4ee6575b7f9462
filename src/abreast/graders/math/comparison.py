"""Decides whether the values that a reply gave equal a label."""

import math
import re
from fractions import Fraction

from abreast.graders.answers.mention import Answer, Link
from abreast.graders.math.formula import Formula, read_formula
from abreast.graders.math.numbers import Number, are_equal, is_rounding, read_number
from abreast.graders.math.units import DEGREE
from abreast.graders.math.workers import WorkerPool

_APPROX = re.compile(r"\\approx|≈|^~")
_DECIMAL_COMMA = re.compile(r"(-?\d+|-?\d{1,3}(?:\.\d{3})+),(\d{1,2}|\d{4,})(\\%)?")
_DOTTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
_INTEGER = re.compile(r"-?\d+(?:\.0*)?")
_IS_LIST = re.compile(r"[,;]|\\(?:pm|mp|cup)\b|\b(?:and|or)\b")
_NOT_ONE_EQUATION = re.compile(r"[,;<>!]|\\(?:[lgn]eq?|in|begin)\b|\band\b")
_RADIAN = Fraction(math.degrees(1))
_MAX_VALUES = 16


class Comparison:
    """One row's labels. `dotted_thousands` says that the reply's language writes 1.000 for 1000."""

    def __init__(self, workers: WorkerPool, labels: list[str], dotted_thousands: bool) -> None:
        self._workers, self._dotted_thousands = workers, dotted_thousands
        self._labels = [reading for label in labels for reading in _readings(label, False)]
        self.takes_list = any(_IS_LIST.search(label.latex) for label in self._labels)
        self.takes_integer = all(_INTEGER.fullmatch(label.latex) for label in self._labels)
        self._takes_equation = any("=" in label.latex for label in self._labels)

    async def verdict(self, answer: Answer) -> tuple[bool, str, str] | None:
        """Whether it is right, the answer and its canonical form. None if it is several guesses."""
        values = answer.values
        for together in (answer.parts, values) if self.takes_list else ():
            if 1 < len(together) <= _MAX_VALUES and answer.link < Link.MAYBE:
                joined = ", ".join(read_formula(value).latex for value in together)
                is_right, canonical = await self._equals_a_label(Formula(joined))
                if is_right:
                    return True, ", ".join(together), canonical
        forms = [form for value in values for form in self._forms(value)]
        if len(forms) > _MAX_VALUES:
            return None
        for other in forms[1:]:
            if not await self._restates(forms[0], other):
                is_list = self.takes_list and answer.link < Link.MAYBE
                return (False, ", ".join(values), ", ".join(sorted(values))) if is_list else None
        verdicts = [await self._equals_a_label(one) for form, _ in forms for one in form]
        return any(is_right for is_right, _ in verdicts), values[0], verdicts[0][1]

    def _forms(self, value: str) -> list[tuple[list[Formula], bool]]:
        """Each side of an approximation, as its readings and whether it is approximate."""
        sides = _APPROX.split(value)
        kept = [(side, at > 0) for at, side in enumerate(sides) if re.search(r"[\dπ]|\\pi", side)]
        return [
            (_readings(self._result(side.strip()), self._dotted_thousands), is_rough)
            for side, is_rough in kept or [(sides[-1], False)]
        ]

    def _result(self, text: str) -> str:
        """The right side of an equation, unless the label is an equation too."""
        if self._takes_equation or "=" not in text:
            return text
        is_one = not _NOT_ONE_EQUATION.search(re.sub(r"\d,\d{3}|\\[,;!]", "", text))
        return text.rpartition("=")[2].strip() if is_one else text

    async def _equals_a_label(self, formula: Formula) -> tuple[bool, str]:
        number, hard = read_number(formula), []
        is_right = False
        for label in self._labels:
            if number and (wanted := read_number(label)):
                is_right = is_right or _same_quantity(label, wanted, formula, number)
            else:
                hard.append(label.latex)
        if number and (is_right or not hard):
            return is_right, str(number.value)[:200]  # as long as a worker's
        is_equal, canonical = await self._workers.call("compare", hard, formula.latex)
        return is_equal, canonical

    async def _restates(
        self, one: tuple[list[Formula], bool], other: tuple[list[Formula], bool]
    ) -> bool:
        """Whether two values are one answer: equal, in other units, or exact and rounded."""
        (a, *_), (b, *_) = one[0], other[0]
        x, y = read_number(a), read_number(b)
        if x and y and (_same_quantity(a, x, b, y) or _is_converted(a, x, b, y)):
            return True
        if not (x and y) and (await self._workers.call("compare", [a.latex], b.latex))[0]:
            return True
        if await self._is_in_radians(a, b) or await self._is_in_radians(b, a):
            return True
        for rounded, is_rough, exact, number in ((x, one[1], b, y), (y, other[1], a, x)):
            is_exact = number is None or (number.places is None and number.written.denominator > 1)
            if rounded and (is_rough or (is_exact and rounded.places)):
                value = number.value if number else await self._evaluate(exact)
                if value is not None and is_rounding(rounded, value, is_rough):
                    return True
        return False

    async def _is_in_radians(self, radians: Formula, degrees: Formula) -> bool:
        if degrees.unit != DEGREE or "\\pi" not in radians.latex:
            return False
        angle, value = read_number(degrees), await self._evaluate(radians)
        return bool(angle and value and abs(angle.value / value - _RADIAN) < 1e-6)

    async def _evaluate(self, formula: Formula) -> Fraction | None:
        value = await self._workers.call("evaluate", formula.latex)
        return None if value is None else Fraction(value)


def _same_quantity(a: Formula, x: Number, b: Formula, y: Number) -> bool:
    """Units count only if both have one, of the same kind."""
    if a.unit and b.unit and a.unit.dimension == b.unit.dimension:
        y = y._replace(written=y.written * b.unit.size / a.unit.size)
    return are_equal(x, y)


def _is_converted(a: Formula, x: Number, b: Formula, y: Number) -> bool:
    """Whether the second is the first in another unit and rounded, as in "5 miles (8 km)"."""
    if not (a.unit and b.unit) or a.unit == b.unit or a.unit.dimension != b.unit.dimension:
        return False
    return is_rounding(y, x.value * a.unit.size / b.unit.size, is_rough=False)


def _readings(text: str, dotted_thousands: bool) -> list[Formula]:
    """What a number may mean in another locale. "12,5" may be a decimal or a list."""
    formula = read_formula(text)
    if "," in formula.latex and (decimal := _DECIMAL_COMMA.fullmatch(formula.latex)):
        latex = f"{decimal[1].replace('.', '')}.{decimal[2]}{decimal[3] or ''}"
        return [formula._replace(latex=latex), formula]
    if _DOTTED_THOUSANDS.fullmatch(formula.latex) and (
        dotted_thousands or formula.latex.count(".") > 1
    ):
        return [formula._replace(latex=formula.latex.replace(".", "")), formula]
    return [formula]
