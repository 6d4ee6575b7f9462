"""A request's tokens and its place in the cache, as the scheduler sees them."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from abreast.engine.scheduling.page_allocator import PAGE


class Pixels(Protocol):
    """The vision tower's arguments for one image. They may have to be made again."""

    def prepare(self) -> bool:
        """Whether they are ready. If not, another thread starts to make them."""

    def take(self) -> dict[str, Any]:
        """Hand them over, or raise the error of making them. Call it once they are ready."""


@dataclass(frozen=True, eq=False)
class PromptImage:
    key: bytes  # a digest of the file and of the processor's options
    positions: NDArray[np.intp]  # of its tokens in the prompt
    pixels: Pixels

    def between(self, start: int, end: int) -> slice:
        """Which of this image's tokens lie in a range of the prompt."""
        return slice(*self.positions.searchsorted((start, end)).tolist())


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: list[int]
    images: tuple[PromptImage, ...] = ()
    rope: NDArray[np.int32] | None = None  # [3, tokens], the M-RoPE positions
    rope_shift: int = 0  # the rotary position of a token after the prompt, less its index
    spans: tuple[range, ...] = ()  # tokens that all see each other, so must share a step
    inputs: dict[str, Any] = field(default_factory=dict)  # images for the model's own forward


class Sequence:
    def __init__(
        self, prompt: Prompt, limit: int, generated: tuple[int, ...] = (), score_from: int = 0
    ) -> None:
        self.prompt = prompt
        self.ids = [*prompt.ids, *generated]  # new tokens are added a few at a time
        self.limit = limit  # the most tokens it may reach, prompt included
        self.prefilled = 0  # counting the steps that are planned, and tokens from the prefix cache
        # The positions whose logits give the logprobs of the prompt's tokens from `score_from` on.
        self.unscored = range(len(prompt.ids) - 1)[score_from - 1 :] if score_from else range(0)
        self.cached: int | None = None  # prompt tokens that the prefix cache first supplied
        self.takes_drafts = limit > len(self.ids) + 1
        self.slot = -1
        self.pages = array("i")
        self.published = 0  # pages entered in the prefix cache
        self.snapshots_at: list[int] = []  # counts of pages after which its state is to be copied
        self._keys: list[bytes] = []

    @property
    def skippable_pages(self) -> int:
        """How many pages the prefix cache may supply: those before the first logits needed."""
        return (self.unscored.start if self.unscored else len(self.ids) - 1) // PAGE

    def page_key(self, index: int) -> bytes:
        """A full page's key in the prefix cache: a digest of all tokens and images up to it."""
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE
            digest = blake2b(self._keys[-1] if self._keys else b"", digest_size=16)
            digest.update(array("i", self.ids[start : start + PAGE]))
            for image in self.prompt.images:
                if start <= image.positions[0] < start + PAGE:
                    digest.update(image.key)
            self._keys.append(digest.digest())
        return self._keys[index]
