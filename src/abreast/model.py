"""The records that every part shares, and the Model interface."""

import hashlib
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import force_setattr

from abreast.errors import RequestError

MAX_TOP_LOGPROBS = 100

Message = dict[str, Any]
"""A chat turn. Content is text, or parts: `{"type": "text", "text": ..}`, `{"type": "image"}`."""

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How tokens are chosen and when to stop. Nothing is inherited from the model's files."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    max_tokens: int = 4096  # reduced to the room left; 0 only scores the prompt
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to give beside each output token
    prompt_logprobs: int | None = None  # the same for the prompt
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (low <= value <= high and math.isfinite(value)):
                raise RequestError(f"{name} must be between {low} and {high}, not {value}")
        if self.top_p == 0 or self.repetition_penalty == 0:
            raise RequestError("top_p and repetition_penalty must be above 0")
        if self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})"
            )
        if isinstance(self.stop, str) or "" in self.stop:
            raise RequestError("stop must be a list of strings, none of them empty")
        if sum(rule is not None for rule in (self.json_schema, self.regex, self.choice)) > 1:
            raise RequestError("give only one of json_schema, regex and choice")


_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, 1000),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**63 - 1),
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One sample to generate. Several samples of a prompt are several Requests (`sample_seed`)."""

    messages: list[Message] | None = None  # goes through the chat template
    prompt: str | list[int] | None = None  # does not: raw text, or token ids
    images: tuple[bytes, ...] = ()  # image files' bytes, one for each image part, in order
    sampling: Sampling = Sampling()
    chat_template_kwargs: dict[str, Any] = {}  # may set add_generation_prompt, tools and so on
    processor_kwargs: dict[str, Any] = {}  # image size, splitting and so on
    # Output of an interrupted attempt. It counts for seed position, penalties, stops, grammar
    # and budget, and the stream holds only what follows the chunks that carried it.
    generated: tuple[int, ...] = ()
    return_prompt_token_ids: bool = False
    # Tokens after the first are gathered for this long before they are sent as one chunk.
    # A fleet of more than four replicas stretches 0.25 or more in proportion, up to 8.
    chunk_seconds: float = 0.25

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("a request needs either messages or a prompt, and not both")
        if not all(isinstance(image, bytes | bytearray | memoryview) for image in self.images):
            raise RequestError("images must be a tuple of image files' bytes: read each file first")
        if self.images:  # they are hashed, and must not change
            force_setattr(self, "images", tuple(map(bytes, self.images)))


class Logprob(Struct, frozen=True, array_like=True):
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


class Chunk(Struct, kw_only=True, omit_defaults=True):
    """A piece of a reply or, folded, all of it. A stream's last chunk has the finish reason."""

    text: str = ""
    token_ids: list[int] = []  # includes the token that stopped the reply
    logprobs: list[Logprob] = []
    finish_reason: FinishReason | None = None
    # The rest describe the whole reply, so a later value replaces an earlier one.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None  # those ids decoded, special tokens too; comes with them
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on
    reduced_max_tokens: int | None = None  # set when the budget did not fit the context
    replica: int | None = None  # which of a fleet's replicas answered


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What a Model says of itself. `None` means that it does not know."""

    name: str
    context: int | None
    slots: int  # how many requests it works on at once
    engine: str | None = None
    device: str | None = None
    dtype: str | None = None
    exact: bool | None = None  # whether tokens and logprobs are independent of the batch
    notes: tuple[str, ...] = ()  # warnings to show the user and to record
    versions: dict[str, str] = {}

    @property
    def kind(self) -> tuple[object, ...]:
        """Replicas of one model give the same tokens only if this is the same."""
        return self.engine, self.device, self.dtype, *sorted(self.versions.items())


class Model(Protocol):
    """Anything that answers Requests: an engine, a server, or a fleet of them."""

    async def info(self) -> ModelInfo: ...

    def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Answer one request, or raise an AbreastError. Closing the stream cancels the work."""

    async def tokenize(self, request: Request) -> list[int]:
        """The token ids that the model would read as this request's prompt."""

    async def counters(self) -> dict[str, int]:
        """Running totals and gauges by name. `tokens` or `layers` grows as work advances."""

    async def aclose(self) -> None: ...


def fold(chunks: Sequence[Chunk]) -> Chunk:
    """Join a stream's chunks into the whole reply."""
    whole = Chunk(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[logprob for chunk in chunks for logprob in chunk.logprobs],
    )
    for name in _LAST_VALUE_WINS:
        values = (getattr(chunk, name) for chunk in reversed(chunks))
        setattr(whole, name, next((value for value in values if value is not None), None))
    return whole


_LAST_VALUE_WINS = set(Chunk.__struct_fields__) - {"text", "token_ids", "logprobs"}


async def complete(model: Model, request: Request) -> Chunk:
    """The whole reply to one request."""
    async with aclosing(model.stream(request)) as stream:
        return fold([chunk async for chunk in stream])


def sample_seed(seed: int, row: str | int, sample: int) -> int:
    """The seed of one sample of one row. It has 31 bits, which every engine accepts."""
    digest = hashlib.blake2b(f"{seed}/{row}/{sample}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
