"""Graders by name, and the choice of one from a data set's labels."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from abreast.errors import UsageError
from abreast.graders import rules
from abreast.graders.answers import last_box, undecorated
from abreast.graders.edit import EditJudge
from abreast.graders.function import FunctionGrader, import_grader
from abreast.graders.grader import Grader
from abreast.graders.judge import Judge
from abreast.graders.judging import BaseJudge
from abreast.graders.math import MathGrader, is_formula
from abreast.row import Row

GraderSpec = str | Grader | Callable[..., Any]

BUILTIN: dict[str, Callable[[], Grader]] = {
    "math": MathGrader,
    "math-strict": lambda: MathGrader(strict=True),
    "choice": lambda: rules.RuleGrader("choice", rules.choice),
    "exact": lambda: rules.RuleGrader("exact", rules.exact),
}
JUDGES: dict[str, Callable[..., BaseJudge]] = {"judge": Judge, "edit": EditJudge}


def load_grader(spec: GraderSpec) -> Grader:
    """A Grader from its name, `module:function`, a function, or a Grader. It starts nothing yet."""
    if isinstance(spec, str) and ":" not in spec:
        if spec.lower() in JUDGES:
            raise UsageError(
                f"the {spec} grader needs a model: give --judge-model or --judge-url "
                f"(in Python, grader=abreast.{JUDGES[spec.lower()].__name__}(fleet))"
            )
        if spec.lower() not in BUILTIN:
            raise UsageError(
                f"there is no grader {spec!r}: choose from {', '.join([*BUILTIN, *JUDGES])}, "
                "or name a function as package.module:function or file.py:function"
            )
        return BUILTIN[spec.lower()]()
    found = import_grader(spec) if isinstance(spec, str) else spec
    if isinstance(found, type):
        raise UsageError(f"the grader {found.__name__} is a class: give an instance of it")
    if isinstance(found, Grader):
        return found
    if not callable(found):
        raise UsageError(f"the grader {spec!r} is neither a function nor a Grader")
    return FunctionGrader(found, spec if isinstance(spec, str) else None)


class LabelKinds:
    """Counts what labels look like, one row at a time."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, row: Row) -> None:
        for label in row.labels:
            self._counts["choice" if row.choices else _kind(label)] += 1

    def grader(self) -> str | None:
        """The name of the grader that fits them. None if there were no labels."""
        total = self._counts.total()
        if not total:
            return None
        if self._counts["choice"] == total:
            return "choice"
        return "math" if 2 * self._counts["math"] >= total else "exact"


def _kind(label: str) -> str:
    if re.fullmatch(rf"\(?[{rules.USUAL_LETTERS}][).]?", label, re.IGNORECASE):
        return "choice"
    label = undecorated(last_box(label) or label)
    is_date = re.fullmatch(r"\d+([-/.])\d+\1\d+", label)
    return "math" if re.search(r"[\d\\]", label) and is_formula(label) and not is_date else "exact"
