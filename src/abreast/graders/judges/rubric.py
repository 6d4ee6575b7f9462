"""`judge`: a model scores a response by a rubric."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from abreast.data.cells import as_text
from abreast.data.columns import ABSENT, cell_at
from abreast.data.messages import fill, template_fields
from abreast.errors import RequestError
from abreast.graders.grader import Score
from abreast.graders.judges.base import BaseJudge, user_turn
from abreast.graders.judges.settings import JudgeSettings, read_settings
from abreast.graders.judges.verdicts import Verdict
from abreast.model import Chunk, Model, Request
from abreast.reasoning import strip_reasoning
from abreast.row import Response, Row, calls_as_text, conversation_text

_DEFAULT_RUBRIC = "Rate how correct and complete the response is."
_SECTIONS = {"prompt": "task", "label": "reference_answer", "response": "response"}
_ENDING = (
    'Reply with a JSON object alone. Under "reasoning", explain your verdict briefly. Under '
    '"score", give a whole number from {} (worst) to {} (best).'
)
# For the fingerprint. Raise the number when what the judge is shown of a response changes.
_BASIS = [_SECTIONS, _ENDING, 2]


class RubricSettings(JudgeSettings, frozen=True, kw_only=True):
    score_range: int | tuple[int, int] = 10
    rubric: str = _DEFAULT_RUBRIC


class Judge(BaseJudge):
    """A Grader that has a model score text or images by a rubric.

    A Score's value is the judge's own number, not rescaled. It is None if no reply of the judge
    could be read.

    Args:
        model: The judge, such as a Fleet. The caller closes it.
        rubric: What to rate (correctness). It may hold `{prompt}`, `{response}`, `{label}` and any
            `{COLUMN}`. Without `{response}`, the task, label and response are added below it.
            Of an episode, `{prompt}` is the conversation before the last reply.
        score_range: The top of a scale from 0, or both ends (10).
        passes: How many verdicts to average (1). Pass i has the seed + i.
        temperature: 0 for one pass, and 0.7 for several.
        seed: The first pass's seed (42).
        max_tokens: The longest reply (512).
        constrain: Whether replies are held to a JSON schema (True).
        retries: More tries after a reply that cannot be read (2).

    Raises:
        UsageError: A setting is unknown or out of range.

    Example:
        >>> with abreast.Fleet("Qwen/Qwen3-8B") as fleet:
        ...     judge = abreast.Judge(fleet, rubric="Rate how polite it is.", score_range=(1, 5))
        ...     run = abreast.grade("responses.jsonl", grader=judge)
    """

    name = "judge"
    settings: RubricSettings

    def __init__(self, model: Model, **settings: Any) -> None:
        super().__init__(model, read_settings(RubricSettings, settings), 1, _BASIS)
        self.ends = self.settings.ends

    def questions(self, row: Row, response: Response) -> list[Request]:
        from abreast.images import normalize_image

        answer = strip_reasoning(response.text, response.cut)
        last = Chunk(tool_calls=list(response.tool_calls)).message()
        *before, last = response.transcript or [last]
        answer = "\n".join(filter(None, [answer, *calls_as_text(last)]))
        has_more_turns = len(before) > len(row.request.messages or ())
        values = {
            "prompt": conversation_text(before) if has_more_turns else row.prompt,
            "label": " or ".join(row.labels),
            "response": answer or ("(the last image)" if response.image else ""),
        }
        fields = template_fields(self.settings.rubric)
        parts = [fill(self.settings.rubric, lambda name: _value(name, values, row))]
        for name, tag in () if "response" in fields else _SECTIONS.items():
            if name not in fields and (values[name] or name == "response"):
                parts.append(f"<{tag}>\n{values[name]}\n</{tag}>")
        text = "\n\n".join([*parts, _ENDING.format(*self.settings.ends)])
        images = [*row.request.images, *([response.image] if response.image else [])]
        return [user_turn(text, list(map(normalize_image, images)))]

    def conclude(self, passes: Sequence[Sequence[Verdict]]) -> Score:
        scores = [verdict.scores[0] for (verdict,) in passes]
        return Score(fmean(scores), reason=passes[0][0].reasoning, details={"passes": scores})


def _value(name: str, values: dict[str, str], row: Row) -> str:
    if name == "label" and not row.labels:
        raise RequestError("the rubric has {label}, but the row has no label")
    if name in values:
        return values[name]
    if (cell := cell_at(row.columns, name)) is ABSENT:
        raise RequestError(f"the rubric has {{{name}}}, but the row has no such column")
    return as_text(cell)
