"""What the server needs to know of a wire format."""

from collections.abc import Sequence
from typing import Any, Protocol

from abreast.model import Chunk, Request

# A streaming client gets tokens this often. Per-token events would cost more than a GPU's step.
STREAM_SECONDS = 0.02


class Exchange(Protocol):
    """One call, read from a body, that writes its own reply."""

    prompts: list[Request]
    n: int  # samples of each prompt; choices are numbered prompt by prompt
    stream: bool

    def reply(self, wholes: Sequence[Chunk]) -> Any:
        """The body, from each choice's whole reply."""

    def events(self, choice: int, chunk: Chunk) -> list[Any]:
        """What a streaming client is sent for this chunk."""

    def last_events(self) -> list[Any]: ...
