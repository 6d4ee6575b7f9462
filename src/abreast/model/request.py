"""What a Model is asked."""

from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from abreast import limits
from abreast.errors import RequestError
from abreast.model.sampling import Sampling
from abreast.tool_schemas import ToolSchema, checked_tools

Message = dict[str, Any]
"""A chat turn. Content is text, or parts: `{"type": "text", "text": ..}`, `{"type": "image"}`."""


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One sample to generate. For several samples of a prompt, make several with other seeds.

    Args:
        messages: Chat turns, which go through the chat template.
        prompt: Raw text or token ids, which do not. Give either this or `messages`.
        images: The bytes of an image file for each `{"type": "image"}` part, in order.
        sampling: How tokens are chosen, and when the reply ends.
        tools: The JSON schemas of the functions that the model may call, in OpenAI's form or as
            bare `{"name": .., "description": .., "parameters": ..}`.
        tool_choice: "auto", "none", "required", or the name of the tool that must be called.
        parallel_tool_calls: Whether one reply may have several calls.
        reasoning_effort: Such as "low" or "high", for a model that has this setting.
        chat_template_kwargs: For the template, such as `add_generation_prompt`.
        processor_kwargs: For the image processor, such as `size` or `do_image_splitting`.
        generated: Token ids of an interrupted reply to continue. They count toward the seed's
            position, the penalties, the stops, the constraint and `max_tokens`. The stream has
            only the text and tokens that come after them.
        return_prompt_token_ids: Add the prompt's token ids and their text to the reply.
        chunk_seconds: How long tokens after the first are collected into one chunk. A fleet of
            more than four replicas multiplies a value of 0.25 or more in proportion, up to 8.
        prompt_logprobs_from: The index of the first prompt token that `Sampling.prompt_logprobs`
            is wanted for. The tokens before it can then come from the prefix cache.
        tempered_logprobs: Divide the logits by the temperature for the reply's logprobs, as
            trainers do. Only the builtin engine can.

    Raises:
        RequestError: Both or neither of `messages` and `prompt` are given, an image is not bytes,
            a tool or `tool_choice` is malformed, or `prompt_logprobs_from` is below 1.

    Example:
        Request(messages=[{"role": "user", "content": "Hi"}], sampling=Sampling(max_tokens=8))
    """

    messages: list[Message] | None = None
    prompt: str | list[int] | None = None
    images: tuple[bytes, ...] = ()
    sampling: Sampling = Sampling()
    chat_template_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    generated: tuple[int, ...] = ()
    return_prompt_token_ids: bool = False
    chunk_seconds: float = 0.25
    prompt_logprobs_from: int = 1
    tempered_logprobs: bool = False
    tools: tuple[ToolSchema, ...] = ()
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("a request needs either messages or a prompt, and not both")
        if not isinstance(self.prompt_logprobs_from, int) or self.prompt_logprobs_from < 1:
            raise RequestError("prompt_logprobs_from must be 1 or more: token 0 has no logprob")
        if self.tools != () or self.tool_choice != "auto":
            force_setattr(self, "tools", checked_tools(self.tools, self.tool_choice))
        if self.messages is None and (self.tools or self.reasoning_effort):
            raise RequestError("tools and reasoning_effort need messages, not a raw prompt")
        if type(self.images) is tuple and not self.images:
            return
        if not all(isinstance(image, bytes | bytearray | memoryview) for image in self.images):
            raise RequestError("images must be a tuple of image files' bytes: read each file first")
        # Make them immutable, because caches use their hashes.
        force_setattr(self, "images", tuple(map(bytes, self.images)))


def check_limits(request: Request) -> None:
    """Raise RequestError if a request is too large to send. Its row can still be stored."""
    limits.check_prompt(request.prompt if request.messages is None else request.messages)
    if request.chat_template_kwargs or request.processor_kwargs or request.tools:
        limits.check_prompt([request.chat_template_kwargs, request.processor_kwargs, request.tools])
    if request.images:
        limits.check_limit("the request", len(request.images), "images", limits.MAX_IMAGES)
    if (sampling := request.sampling).is_constrained:
        limits.check_constraint(sampling.json_schema or sampling.regex or sampling.choice)
