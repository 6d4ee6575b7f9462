"""Infers the grader that fits a label, or a data set's labels."""

import re
from collections import Counter

from abreast.graders.answers.boxes import last_box
from abreast.graders.answers.normalize import strip_markup
from abreast.graders.calls.grader import expects_calls
from abreast.graders.math.formula import is_formula
from abreast.graders.rules.letters import USUAL_LETTERS, label_letters
from abreast.row import Row

_ONE_LETTER = re.compile(rf"\(?[{USUAL_LETTERS}][).]?", re.IGNORECASE)


class LabelKinds:
    """Counts what labels look like, one row at a time. `has_tools`: every row is given some."""

    def __init__(self, has_tools: bool = False) -> None:
        self._has_tools = has_tools
        self._counts: Counter[str] = Counter()
        self._has_choices = False

    def add(self, row: Row) -> None:
        has_calls = any(response.tool_calls for response in row.responses if response)
        if (self._has_tools or row.request.tools or has_calls) and expects_calls(row):
            self._counts["tool-calls"] += 1
            return
        self._has_choices |= bool(row.choices and row.labels)
        self._counts.update(label_kind(row, label) for label in row.labels)

    def grader(self) -> str | None:
        """The name of the grader that fits them. None if there were no labels."""
        if not (total := self._counts.total()):
            return None
        if self._counts["tool-calls"]:
            return "tool-calls"
        if self._counts["choice"] == total:
            return "choice"
        if 2 * self._counts["math"] >= total and not self._has_choices:
            return "math"
        return "auto" if self._counts["choice"] else "exact"


def label_kind(row: Row, label: str) -> str:
    """The name of the grader that fits one label."""
    if row.choices or _ONE_LETTER.fullmatch(label):
        return "choice"
    if label.isdecimal():  # the commonest label, which needs none of the tests below
        return "math"
    if (letters := label_letters(label)) and letters == re.sub("[^A-Z]", "", label):
        return "choice"  # several capitals, in order
    label = strip_markup(last_box(label) or label)
    is_date = re.fullmatch(r"\d+([-/.])\d+\1\d+", label)
    has_math = re.search(r"[\d\\π√+^=]", label)
    return "math" if has_math and is_formula(label) and not is_date else "exact"
