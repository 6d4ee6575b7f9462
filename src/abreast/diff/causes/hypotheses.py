"""Faults that the referee can imitate. If the margins vanish under one, the engine has it."""

import io
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace
from PIL import Image

from abreast.diff.refereeing.margins import RefereedReply
from abreast.errors import RequestError
from abreast.images import open_image
from abreast.model import Request
from abreast.row import turn_text

if TYPE_CHECKING:
    from abreast.engine.referee import Dropped, Referee

_SCREENED, _CONFIRMED = 2, 4  # rows for every hypothesis, and more rows for the best one
_MAX_UNEXPLAINED = 0.4  # the share of the margins that an accepted hypothesis may leave
_CERTAIN = 0.05  # a hypothesis that leaves less than this share ends the search


@dataclass(frozen=True)
class Hypothesis:
    """A suspected fault: a change to the request, to the prompt ids or to the image features."""

    description: str
    request: Callable[[Request], Request] = lambda request: request
    prompt: Callable[[list[int]], list[int]] = lambda ids: ids
    dropped: "Dropped | None" = None

    def prompt_ids(self, referee: "Referee", request: Request) -> list[int] | None:
        try:
            return self.prompt(referee.prompt_ids(self.request(request)))
        except RequestError:
            return None

    def total_margin(self, reply: RefereedReply) -> float:
        """The sum of a reply's margins under this fault, or infinity if it cannot be applied."""
        with suppress(RequestError):
            request = self.request(reply.sample.request())
            prompt = self.prompt(reply.referee.prompt_ids(request))
            again = prompt and reply.remeasure(request=request, prompt=prompt, dropped=self.dropped)
            return float(again.margins.sum()) if again else math.inf
        return math.inf


def prompt_hypotheses(referee: "Referee") -> list[Hypothesis]:
    def first_again(ids: list[int]) -> list[int]:
        return [ids[0] if referee.bos is None else referee.bos, *ids]

    return [
        Hypothesis("with one more BOS in front", prompt=first_again),
        Hypothesis("without the prompt's first token", prompt=lambda ids: ids[1:]),
        Hypothesis("without the opening of the assistant's turn", _without_generation_prompt),
        Hypothesis("without the chat template", _without_template),
    ]


def vision_hypotheses(referee: "Referee") -> list[Hypothesis]:
    images = Hypothesis("with the image features dropped", dropped="pooler_output")
    deepstack = Hypothesis("with the deepstack features dropped", dropped="deepstack_features")
    dropped = [images, deepstack] if referee.has_deepstack else [images]
    return [*dropped, *map(_painted, ("white", "gray", "black")), *map(_shrunken, (2, 4, 8, 16))]


def best_hypothesis(replies: list[RefereedReply], hypotheses: list[Hypothesis]) -> str | None:
    """The evidence for the hypothesis that explains most of the margins, if one does."""
    worst = sorted(replies, key=lambda reply: -reply.margins.sum())[: _SCREENED + _CONFIRMED]
    screened = after = sum(row.margins.sum() for row in worst[:_SCREENED])
    best = None
    for hypothesis in hypotheses:
        if (left := sum(map(hypothesis.total_margin, worst[:_SCREENED]))) < after:
            best, after = hypothesis, left
        if after < _CERTAIN * screened:
            break
    if best is None:
        return None
    after += sum(best.total_margin(row) for row in worst[_SCREENED:])
    before = sum(row.margins.sum() for row in worst)
    if after > _MAX_UNEXPLAINED * before:
        return None
    share = f"{1 - after / before:.0%}"
    if len(worst) == 1:
        return f"Read {best.description}, its worst row loses {share} of its margins."
    return f"Read {best.description}, its worst {len(worst)} rows lose {share} of their margins."


def _without_generation_prompt(request: Request) -> Request:
    options = request.chat_template_kwargs | {"add_generation_prompt": False}
    return replace(request, chat_template_kwargs=options)


def _without_template(request: Request) -> Request:
    text = "\n".join(map(turn_text, request.messages or ()))
    return replace(request, messages=None, prompt=text)


def _painted(colour: str) -> Hypothesis:
    return _redrawn(f"with a plain {colour} image", lambda old: Image.new("RGB", old.size, colour))


def _shrunken(factor: int) -> Hypothesis:
    return _redrawn(f"with the image {factor} times smaller", lambda old: old.reduce(factor))


def _redrawn(description: str, draw: Callable[[Image.Image], Image.Image]) -> Hypothesis:
    def redraw(data: bytes) -> bytes:
        file = io.BytesIO()
        draw(open_image(data)).save(file, "PNG", compress_level=1)
        return file.getvalue()

    return Hypothesis(description, lambda old: replace(old, images=tuple(map(redraw, old.images))))
