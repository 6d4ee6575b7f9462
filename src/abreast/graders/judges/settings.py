"""The settings that all judges have, and the sampling that follows from them."""

from typing import Any

import msgspec
from msgspec import Struct

from abreast.errors import RequestError, UsageError, field_problem
from abreast.model import Sampling

TEMPERATURE = 0.7  # whenever a judge samples, as in EditScore
_MAX_PASSES = 1024


class JudgeSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that all judges have. docs/judges.md describes them."""

    score_range: int | tuple[int, int]  # the top, or both ends
    passes: int = 1
    temperature: float | None = None
    seed: int = 42
    max_tokens: int = 512
    constrain: bool = True
    retries: int = 2

    def __post_init__(self) -> None:
        low, high = self.ends
        if low >= high:
            raise UsageError(f"the score range must rise, but goes from {low} to {high}")
        for name, least in (("passes", 1), ("max_tokens", 16), ("retries", 0)):
            if getattr(self, name) < least:
                raise UsageError(f"{name} must be at least {least}, not {getattr(self, name)}")
        if self.passes > _MAX_PASSES:
            raise UsageError(f"passes may be at most {_MAX_PASSES:,}, not {self.passes:,}")

    @property
    def ends(self) -> tuple[int, int]:
        return (0, self.score_range) if isinstance(self.score_range, int) else self.score_range


def read_settings(kind: Any, given: dict[str, Any]) -> Any:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad judge setting: {field_problem(error)}") from None


def judge_sampling(settings: JudgeSettings) -> Sampling:
    usual = TEMPERATURE if settings.passes > 1 else 0.0
    try:
        return Sampling(
            temperature=usual if settings.temperature is None else settings.temperature,
            top_p=0.9,
            top_k=20,
            seed=settings.seed + settings.passes - 1,  # the largest, so that its range is checked
            max_tokens=settings.max_tokens,
        )
    except RequestError as error:
        raise UsageError(f"bad judge setting: {error}") from None
