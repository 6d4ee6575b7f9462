"""What a comparison finds: the shape of `--json` and of diff.json. docs/diff.md describes it."""

from typing import Any, Literal

from msgspec import Struct

Cause = Literal["prompt", "sampling", "vision", "model"]
Letter = Literal["A", "B"]
Verdict = Literal["fault", "failures", "same", "rounding", "undecided"]


class Finding(Struct, kw_only=True):
    cause: Cause
    side: Letter | None  # None: the sides differ, and nothing says which of them is right
    evidence: list[str]
    advice: str
    row: str | int | None = None  # the smallest that shows the fault
    tokens: int | None = None  # of its reply that it takes; None is all of them
    request: str | None = None  # the file that holds that request


class Margins(Struct, kw_only=True):
    """How far a side's tokens lie from the referee's own choices, in logits."""

    tokens: int
    mean: float
    worst: float
    wide: int  # tokens beyond a near-tie
    allowed: int  # the most of those that rounding accounts for
    retokenized: bool  # some replies came without token ids

    @property
    def is_off(self) -> bool:
        return self.wide > self.allowed


class SideSummary(Struct, kw_only=True):
    name: str
    run: str
    score: float | None = None  # over the rows that both sides have a score for
    cut: int
    failed: int
    margins: dict[str, Margins] = {}  # of "text" rows and of "image" rows


class Gap(Struct, kw_only=True):
    """B's score less A's, over the rows that both have a score for."""

    rows: int
    difference: float
    interval: tuple[float, float]  # 95%
    p_value: float  # McNemar's exact test
    real: bool
    better_on_a: list[str | int]
    better_on_b: list[str | int]
    is_share: bool  # every score lies between 0 and 1


class RefereeSummary(Struct, kw_only=True):
    model: str | None = None
    dtype: str | None = None
    rows: int = 0
    noise: dict[str, float] = {}  # measured, for "text" rows and "image" rows
    near_tie: dict[str, float] = {}  # the widest margin that counts as rounding
    problem: str | None = None  # why there are no margins


class Diff(Struct, kw_only=True):
    causes: list[Cause]
    off: list[Letter]
    verdict: Verdict
    findings: list[Finding]
    a: SideSummary
    b: SideSummary
    samples: int  # that both sides were asked
    differing: int  # of those, with other text
    gap: Gap | None
    settings: dict[str, tuple[Any, Any]]  # recorded values that differ: A's, then B's
    referee: RefereeSummary
    notes: list[str]
    page: str | None = None
