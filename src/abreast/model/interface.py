"""The Model protocol, which engines, remote servers and fleets all implement."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from msgspec import Struct

from abreast.model.reply import Chunk, fold
from abreast.model.request import Request


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A Model's description of itself. A field is None if the Model does not know it.

    Args:
        name: The name under which the model is served and recorded.
        context: The most tokens that a prompt and its reply can have together.
        slots: How many requests it works on at once.
        engine, device, dtype: What runs it, such as "builtin", "cpu" and "float32".
        exact: Whether its tokens and logprobs are independent of the batch.
        notes: Warnings to show to the user and to record with a run.
        versions: The versions of the libraries that affect its answers.
        fingerprint: A hash of the weights, tokenizer and template that it loaded. For a running
            server that gives none, "reported:" and what it says of them, such as their path.
        corrections: How abreast prompts or stops this model otherwise than its files say.
        date: The date that its chat template prints, as YYYY-MM-DD, if it prints one.
        weight_version: A fleet's, as its replies give it.
        labels: The names of a reward model's outputs. Empty for a model that generates.
        fusion: A hash of which layers the builtin engine has replaced with its own.

    Example:
        ModelInfo(name="mine", context=4096, slots=8)
    """

    name: str
    context: int | None
    slots: int
    engine: str | None = None
    device: str | None = None
    dtype: str | None = None
    exact: bool | None = None
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = {}
    fingerprint: str | None = None
    corrections: dict[str, str] = {}
    date: str | None = None
    weight_version: int | str | None = None
    labels: tuple[str, ...] = ()
    fusion: str | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """The engine, device, dtype and versions. Two replicas agree only if these are equal."""
        return self.engine, self.device, self.dtype, *sorted(self.versions.items())


class Model(Protocol):
    """Anything that answers Requests: an engine, a remote server, or a Fleet of them.

    Any object with these methods can be evaluated or used as a judge. It need not be a subclass.

    Example:
        class Parrot:
            async def info(self):
                return ModelInfo(name="parrot", context=None, slots=1)

            async def stream(self, request):
                yield Chunk(text=request.messages[-1]["content"], finish_reason="stop")

            ...  # tokenize, counters and aclose

        abreast.evaluate(Parrot(), "questions.jsonl")
    """

    async def info(self) -> ModelInfo:
        """Describe the model. This waits until the model is ready."""

    def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Answer one request. The last chunk has a finish reason. Closing the stream cancels it.

        Raises:
            RequestError: This request cannot be answered.
            ReplicaError: The model failed, and another try might succeed.
        """

    async def tokenize(self, request: Request) -> list[int]:
        """The token ids that the model would read as this request's prompt."""

    async def counters(self) -> dict[str, int]:
        """Running totals and gauges by name. `tokens` or `layers` grows as work advances."""

    async def aclose(self) -> None:
        """Free the processes and connections that the model holds."""


async def complete(model: Model, request: Request) -> Chunk:
    """The whole reply to one request."""
    async with aclosing(model.stream(request)) as stream:
        return fold([chunk async for chunk in stream])
