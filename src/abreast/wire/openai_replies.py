"""The parts of an OpenAI-compatible reply that we read, as typed records. Others are skipped."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=2**31)]
LogprobValue = Annotated[float, Meta(le=1)]  # above 0 only by rounding, and never NaN


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None  # JSON text or a piece of it; some servers give an object


class CallPiece(Struct, gc=False):
    function: Function | None = None
    index: int | None = None
    id: str | None = None


class ChatMessage(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[CallPiece] | None = None
    function_call: Function | None = None


class TokenLogprob(Struct, gc=False):
    token: str
    logprob: LogprobValue
    id: Count | None = None
    top_logprobs: list["TokenLogprob"] | None = None
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None


class ChoiceLogprobs(Struct, gc=False):
    content: list[TokenLogprob] | None = None
    # The completions route has three lists in its place.
    tokens: list[str] | None = None
    token_logprobs: list[LogprobValue] | None = None
    top_logprobs: list[dict[str, LogprobValue] | None] | None = None


class PromptLogprob(Struct, gc=False):
    logprob: LogprobValue
    decoded_token: str


PromptLogprobs = list[dict[int, PromptLogprob] | None]


class Choice(Struct, gc=False):
    message: ChatMessage | None = None
    delta: ChatMessage | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: ChoiceLogprobs | None = None
    token_ids: list[Count] | None = None
    response_token_ids: list[Count] | None = None  # SGLang's name for them
    prompt_token_ids: list[Count] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    index: int | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Completion(Struct, gc=False):
    """A whole reply, or one event of a stream. We never ask for more than one choice."""

    choices: Annotated[list[Choice], Meta(max_length=1)] | None = None
    usage: Usage | None = None
    prompt_token_ids: list[Count] | None = None
    prompt_logprobs: PromptLogprobs | None = None


# Not strict, so that a count written as 9.0 or "9" is read as 9.
decode_completion = msgspec.json.Decoder(Completion, strict=False).decode
