"""A plain function of a row and a response, as a Grader."""

from collections.abc import Callable
from typing import Any

from abreast.graders.grader import NO_LABEL, GraderCapabilities, Score
from abreast.row import Response, Row


class RuleGrader:
    """Runs its rule on the caller's event loop, so the rule must be quick.

    `declared` are the fields of its GraderCapabilities.
    """

    fingerprint = None  # scores are not kept, because grading again costs next to nothing
    slots = 1

    def __init__(self, name: str, rule: Callable[[Row, Response], Score], **declared: Any) -> None:
        self.name, self._rule = name, rule
        self.capabilities = GraderCapabilities(**declared)

    async def grade(self, row: Row, response: Response) -> Score:
        lacks_label = self.capabilities.needs_label and not row.labels
        return NO_LABEL if lacks_label else self._rule(row, response)

    async def aclose(self) -> None:
        pass
