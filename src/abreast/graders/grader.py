"""The Grader interface, shared by evaluation and rewards."""

import math
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import force_setattr

from abreast.data.cells import as_json
from abreast.errors import AbreastError
from abreast.row import Response, Row


class Score(Struct, frozen=True, omit_defaults=True):
    """A verdict. No verdict is `value=None` with a reason: never a zero, and never a guess."""

    value: float | None
    answer: str | None = None  # as the response wrote it
    reason: str = ""
    unparsed: bool = False  # the response gave no answer
    canonical: str | None = None  # the same for equal answers, in a vote; by default `answer`
    details: dict[str, Any] = {}  # anything else worth keeping, such as a judge's part scores

    def __post_init__(self) -> None:
        """Users' graders give bools and NumPy's numbers, which must survive being journalled."""
        if self.value is not None:
            if not (hasattr(self.value, "__float__") and math.isfinite(self.value)):
                raise AbreastError(f"the score {self.value!r:.80} is not a finite number or None")
            force_setattr(self, "value", float(self.value))
        for name in ("answer", "canonical"):
            if (text := getattr(self, name)) is not None:
                force_setattr(self, name, str(text))
        force_setattr(self, "reason", str(self.reason or ""))
        force_setattr(self, "unparsed", bool(self.unparsed))
        if self.details:
            force_setattr(self, "details", as_json(self.details))


NO_ANSWER = Score(0.0, reason="no final answer was found", unparsed=True)
NO_LABEL = Score(None, reason="the row has no label")


@runtime_checkable
class Grader(Protocol):
    """Scores one response. It may be called from any thread and any event loop."""

    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str | None:
        """Changes whenever verdicts might, so a run can keep its scores. None: never keep them."""

    @property
    def slots(self) -> int:
        """How many responses are worth giving it at once."""

    async def grade(self, row: Row, response: Response) -> Score:
        """Raises only when the grader itself is broken."""

    async def aclose(self) -> None: ...
