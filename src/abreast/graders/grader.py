"""The Grader interface, shared by evaluation and rewards."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import force_setattr

from abreast.data.cells import as_json
from abreast.errors import AbreastError
from abreast.model import Model
from abreast.row import Response, Row


class Score(Struct, frozen=True, omit_defaults=True):
    """What a Grader gives one response.

    Args:
        value: The score. None means that the response could not be graded, which is never
            counted as a zero.
        answer: The answer that was found, as the response wrote it.
        reason: Why the score is what it is, or why there is none.
        unparsed: Whether the response gave no answer.
        canonical: A form that equal answers share, for majority votes. By default, `answer`.
        details: Anything else to keep, as JSON values, such as a judge's part scores.
        metrics: Further numbers by name, each of which a run averages over its rows. A list has
            one number for each sub-item of the row, and is pooled over all rows' sub-items.

    Raises:
        AbreastError: `value` is neither a finite number nor None, or a metric is not finite.

    Example:
        >>> abreast.Score(1.0, answer="0.75", canonical="3/4")
        >>> abreast.Score(None, reason="the test harness timed out")
    """

    value: float | None
    answer: str | None = None
    reason: str = ""
    unparsed: bool = False
    canonical: str | None = None
    details: dict[str, Any] = {}
    metrics: dict[str, float | tuple[float, ...]] = {}

    def __post_init__(self) -> None:
        """Convert to the plain types that the journal can hold: graders give NumPy's too."""
        if self.value is not None:
            if not (hasattr(self.value, "__float__") and math.isfinite(self.value)):
                raise AbreastError(f"the score {self.value!r:.80} is not a finite number or None")
            force_setattr(self, "value", float(self.value))
        if not (self.answer is None or type(self.answer) is str):
            force_setattr(self, "answer", str(self.answer))
        if not (self.canonical is None or type(self.canonical) is str):
            force_setattr(self, "canonical", str(self.canonical))
        if type(self.reason) is not str or type(self.unparsed) is not bool:
            force_setattr(self, "reason", str(self.reason or ""))
            force_setattr(self, "unparsed", bool(self.unparsed))
        if self.details:
            force_setattr(self, "details", as_json(self.details))
        if self.metrics:
            metrics = {str(name): _metric(name, value) for name, value in self.metrics.items()}
            force_setattr(self, "metrics", metrics)


def _metric(name: str, value: Any) -> float | tuple[float, ...]:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    numbers = list(value) if is_list else [value]
    if not all(hasattr(number, "__float__") and math.isfinite(number) for number in numbers):
        raise AbreastError(f"the metric {name} is {value!r:.80}, and not one or more numbers")
    return tuple(map(float, numbers)) if is_list else float(value)


NO_ANSWER = Score(0.0, reason="no final answer was found", unparsed=True)
SEVERAL_ANSWERS = Score(0.0, reason="more than one answer was given", unparsed=True)
NO_LABEL = Score(None, reason="the row has no label")


@runtime_checkable
class Grader(Protocol):
    """Anything that scores a response to a row. It may be called from any thread and event loop.

    An object with these five members can be passed as `grader=`, and need not inherit from this
    class. For a plain function, see `load_grader`.

    Example:
        >>> class Brief:
        ...     name, fingerprint, slots = "brief", "brief/1", 1
        ...
        ...     async def grade(self, row, response):
        ...         return abreast.Score(len(response.text) < 200)
        ...
        ...     async def aclose(self):
        ...         pass
        >>> abreast.grade("responses.jsonl", grader=Brief())
    """

    @property
    def name(self) -> str:
        """What summaries and logs call it."""

    @property
    def fingerprint(self) -> str | None:
        """Text that changes whenever its scores might. A resumed run keeps its scores while this
        stays the same. With None, it always grades again."""

    @property
    def slots(self) -> int:
        """How many responses it can usefully grade at once."""

    async def grade(self, row: Row, response: Response) -> Score:
        """Score one response. A wrong or missing answer is a Score. An exception means that the
        grader itself is broken, and leaves the response unscored."""

    async def aclose(self) -> None:
        """Release what it holds, such as worker processes."""


class GraderCapabilities(Struct, frozen=True):
    """What a Grader offers beyond the protocol. It declares this as its `capabilities`."""

    start: Callable[[], Awaitable[object]] | None = None  # waits until it can grade, or raises
    score_range: tuple[float, float] = (0, 1)
    model: Model | None = None  # the one that it asks, whose weights its scores depend on
    settings: Any = None  # recorded with a run, and shown by a reward server
    reply_counts: Mapping[str, int] | None = None  # its model's replies so far, by outcome
    uses_choices: bool = False  # it reads `row.choices`, with labels that are their letters
    takes_values: bool = False  # it can also grade a label that means none of the row's choices
    needs_label: bool = True
    reads_sample: bool = True  # False for a function that takes no argument
    check_row: Callable[[Row], object] | None = None  # raises UsageError if it can never grade it
    notes: tuple[str, ...] = ()  # warnings to show with a run's summary


def capabilities_of(grader: Grader) -> GraderCapabilities:
    """What a grader declares, or the defaults if it declares nothing."""
    declared = getattr(grader, "capabilities", None)
    return declared if isinstance(declared, GraderCapabilities) else GraderCapabilities()
