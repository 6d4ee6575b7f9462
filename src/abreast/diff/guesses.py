"""Faults that the referee can imitate. If the margins vanish under one, the engine has it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace
from PIL import Image

from abreast.diff.reading import Reading, read
from abreast.errors import RequestError
from abreast.images import open_image
from abreast.model import Request
from abreast.row import turn_text

if TYPE_CHECKING:
    from abreast.engine.referee import Dropped, Referee

_SCREENED, _CONFIRMED = 2, 4  # rows on which every guess is tried, and then the best one
_LEFT = 0.4  # of the margins, at most, under a guess that explains them
_CERTAIN = 0.05  # so little is left that no other guess need be tried


@dataclass(frozen=True)
class Guess:
    words: str
    request: Callable[[Request], Request] = lambda request: request
    prompt: Callable[[list[int]], list[int]] = lambda ids: ids
    dropped: "Dropped | None" = None

    def prompt_ids(self, referee: "Referee", request: Request) -> list[int] | None:
        try:
            return self.prompt(referee.prompt_ids(self.request(request)))
        except RequestError:
            return None

    def total_margin(self, referee: "Referee", reading: Reading) -> float:
        request = reading.answer.request()
        prompt = self.prompt_ids(referee, request)
        try:
            again = prompt and read(
                referee,
                reading.answer,
                reading.near_tie,
                self.request(request),
                prompt,
                self.dropped,
            )
        except RequestError:
            again = None
        return float(again.margins.sum()) if again else float("inf")


def prompt_guesses(referee: "Referee") -> list[Guess]:
    def first_again(ids: list[int]) -> list[int]:
        return [ids[0] if referee.bos is None else referee.bos, *ids]

    return [
        Guess("with one more BOS in front", prompt=first_again),
        Guess("without the prompt's first token", prompt=lambda ids: ids[1:]),
        Guess("without the opening of the assistant's turn", _without_generation_prompt),
        Guess("without the chat template", _without_template),
    ]


def vision_guesses(referee: "Referee") -> list[Guess]:
    guesses = [Guess("with the image features dropped", dropped="pooler_output")]
    if referee.has_deepstack:
        guesses.append(Guess("with the deepstack features dropped", dropped="deepstack_features"))
    for colour in ("white", "gray", "black"):
        guesses.append(Guess(f"with a plain {colour} image", _painted(colour)))
    for factor in (2, 4, 8, 16):
        guesses.append(Guess(f"with the image {factor} times smaller", _shrunken(factor)))
    return guesses


def explain(referee: "Referee", readings: list[Reading], guesses: list[Guess]) -> str | None:
    """The evidence for the guess that explains most of the margins, if one does."""
    worst = sorted(readings, key=lambda reading: -reading.margins.sum())[: _SCREENED + _CONFIRMED]
    screened = after = sum(row.margins.sum() for row in worst[:_SCREENED])
    best = None
    for guess in guesses:
        if (left := sum(guess.total_margin(referee, row) for row in worst[:_SCREENED])) < after:
            best, after = guess, left
        if after < _CERTAIN * screened:
            break
    if best is None:
        return None
    after += sum(best.total_margin(referee, row) for row in worst[_SCREENED:])
    before = sum(row.margins.sum() for row in worst)
    if after > _LEFT * before:
        return None
    return (
        f"Read {best.words}, its worst {len(worst)} rows lose {1 - after / before:.0%} "
        "of their margins."
    )


def _without_generation_prompt(request: Request) -> Request:
    options = request.chat_template_kwargs | {"add_generation_prompt": False}
    return replace(request, chat_template_kwargs=options)


def _without_template(request: Request) -> Request:
    text = "\n".join(map(turn_text, request.messages or ()))
    return replace(request, messages=None, prompt=text)


def _painted(colour: str) -> Callable[[Request], Request]:
    return _redrawn(lambda image: Image.new("RGB", image.size, colour))


def _shrunken(factor: int) -> Callable[[Request], Request]:
    return _redrawn(lambda image: image.reduce(factor))


def _redrawn(draw: Callable[[Image.Image], Image.Image]) -> Callable[[Request], Request]:
    def redraw(data: bytes) -> bytes:
        file = io.BytesIO()
        draw(open_image(data)).save(file, "PNG", compress_level=1)
        return file.getvalue()

    return lambda request: replace(request, images=tuple(map(redraw, request.images)))
