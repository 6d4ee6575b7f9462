"""Graders by name."""

from collections.abc import Callable
from typing import Any

from abreast.errors import UsageError
from abreast.graders.auto import AutoGrader
from abreast.graders.calls.grader import expected_calls, grade_calls
from abreast.graders.code.grader import CodeGrader
from abreast.graders.function import FunctionGrader, import_grader
from abreast.graders.grader import Grader
from abreast.graders.ifeval.grader import IFEvalGrader
from abreast.graders.judges.base import BaseJudge
from abreast.graders.judges.edit import EditJudge
from abreast.graders.judges.reward_model import RewardModel
from abreast.graders.judges.rubric import Judge
from abreast.graders.math.grader import MathGrader
from abreast.graders.rules.choice import grade_choice
from abreast.graders.rules.environment import grade_by_environment
from abreast.graders.rules.exact import grade_exact
from abreast.graders.rules.grader import RuleGrader

GraderSpec = str | Grader | Callable[..., Any]

BUILTIN: dict[str, Callable[[], Grader]] = {
    "math": MathGrader,
    "math-strict": lambda: MathGrader(strict=True),
    "choice": lambda: RuleGrader("choice", grade_choice, uses_choices=True),
    "exact": lambda: RuleGrader("exact", grade_exact, uses_choices=True, takes_values=True),
    "auto": AutoGrader,
    "code": CodeGrader,
    "ifeval": IFEvalGrader,
    "tool-calls": lambda: RuleGrader("tool-calls", grade_calls, check_row=expected_calls),
    "environment": lambda: RuleGrader("environment", grade_by_environment, needs_label=False),
}
JUDGES: dict[str, Callable[..., BaseJudge]] = {"judge": Judge, "edit": EditJudge}
WITH_MODEL = JUDGES | {RewardModel.name: RewardModel}


def load_grader(spec: GraderSpec) -> Grader:
    r"""Get a Grader by its name, or make one from a function. No process is started yet.

    Args:
        spec: A built-in grader (`math`, `math-strict`, `choice`, `exact`, `auto`, `code`,
            `ifeval`, `tool-calls`, `environment`); a function, or its name as
            `package.module:function` or `file.py:function`; or a Grader, which is returned as it
            is. A function names its parameters from `response`, `full_response`, `reasoning`,
            `tool_calls`, `transcript`, `reward`, `label`, `prompt`, `images` and `row`.

    Raises:
        UsageError: The name is unknown or is a judge's, which needs a model; the module cannot be
            imported; the function has a parameter that cannot be filled; or `code` has no sandbox.

    Example:
        >>> grader = abreast.load_grader("math")
        >>> row = abreast.Row(id=0, request=abreast.Request(prompt="3 / 4?"), label="3/4")
        >>> (await grader.grade(row, abreast.Response(r"\boxed{0.75}"))).value
        1.0
        >>> await grader.aclose()
    """
    if isinstance(spec, str) and ":" not in spec:
        if spec.lower() in WITH_MODEL:
            raise UsageError(
                f"the {spec} grader needs a model: give --judge-model or --judge-url "
                f"(in Python, grader=abreast.{WITH_MODEL[spec.lower()].__name__}(fleet))"
            )
        if spec.lower() not in BUILTIN:
            raise UsageError(
                f"there is no grader {spec!r}: choose from {', '.join([*BUILTIN, *WITH_MODEL])}, "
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
