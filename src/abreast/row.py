"""What is asked and what was answered, as data files give them and graders take them."""

from string import ascii_uppercase
from typing import Any

from msgspec import Struct

from abreast.model import Message, Request

LETTERS = ascii_uppercase  # the names of a row's choices


class Response(Struct, frozen=True, omit_defaults=True):
    """What a model made of a row: text, or an edited image."""

    text: str = ""
    image: bytes | None = None
    cut: bool = False  # the output budget ended it


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One problem. Its request holds the base seed, from which each sample's seed derives."""

    id: str | int
    request: Request
    label: str | tuple[str, ...] | None = None  # several labels: any of them is right
    choices: tuple[str, ...] = ()
    columns: dict[str, Any] = {}  # the source's cells, without images
    responses: tuple[Response | None, ...] = ()  # found in the data; None is a missing one

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    @property
    def prompt(self) -> str:
        """The text of the last user turn, or of a raw prompt."""
        if self.request.messages is None:
            return str(self.request.prompt)
        asked = [turn for turn in self.request.messages if turn["role"] == "user"]
        return turn_text(asked[-1]) if asked else ""


def turn_text(turn: Message, image: str = "") -> str:
    """A turn as one string, with `image` in the place of each image."""
    content = turn.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", image) for part in content)
