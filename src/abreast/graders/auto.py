"""`auto`: grades a set that mixes choice and open questions, row by row."""

from abreast.data.lone_choices import with_verl_choices
from abreast.graders.grader import NO_LABEL, SEVERAL_ANSWERS, GraderCapabilities, Score
from abreast.graders.label_kinds import label_kind
from abreast.graders.math.grader import MathGrader
from abreast.graders.rules.choice import grade_choice
from abreast.graders.rules.exact import grade_exact
from abreast.row import Response, Row


class AutoGrader:
    """Grades each row by `choice`, `math` or `exact`, whichever fits its label."""

    name = "auto"
    fingerprint = None  # as for `choice` and `exact`

    def __init__(self) -> None:
        self._math = MathGrader()
        self.slots = self._math.slots
        self.capabilities = GraderCapabilities(self._math.capabilities.start, uses_choices=True)

    async def grade(self, row: Row, response: Response) -> Score:
        row = with_verl_choices(row)
        kinds = {label_kind(row, label) for label in row.labels}
        if not kinds:
            return NO_LABEL
        if "math" in kinds:
            return await self._math.grade(row, response)
        if kinds != {"choice"}:
            return grade_exact(row, response)
        as_choice = grade_choice(row, response)
        if row.choices or as_choice.value or as_choice is SEVERAL_ANSWERS:
            return as_choice
        as_text = grade_exact(row, response)  # without choices, "AD" or "C" may be plain text
        return as_text if as_text.value else as_choice

    async def aclose(self) -> None:
        await self._math.aclose()
