"""What a Model answers: a stream of chunks, which fold into the whole reply."""

from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from abreast.errors import ReplicaError
from abreast.model.request import Message

FinishReason = Literal["stop", "length"]


class Logprob(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first
    token_bytes: bytes | None = None  # if it holds part of a character, which `token` cannot show


class ToolCall(Struct, frozen=True):
    """A model's call of a tool. Its name and arguments need not fit any tool that was offered.

    Args:
        name: The function's name.
        arguments: Its arguments by name, as JSON values.
        id: What ties the call to its result. It is unique within a conversation.

    Example:
        messages += [reply.message(), *(call.result("sunny") for call in reply.tool_calls)]
    """

    name: str
    arguments: dict[str, Any] = {}
    id: str = ""

    def result(self, content: str) -> Message:
        """The turn that gives the model this call's result."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}

    def in_message(self) -> dict[str, Any]:
        """This call as an item of an assistant turn's `tool_calls`, in transformers' form."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Chunk(Struct, kw_only=True, omit_defaults=True):
    """A piece of a streamed reply, or a whole reply.

    Attributes:
        text: The new text, with any reasoning and its markers. A call that is in `tool_calls`
            is left out, and one that could not be parsed stays.
        reasoning: The new reasoning, without its markers.
        content: The new text that is not reasoning.
        tool_calls: The new calls of the request's `tools`. Each comes whole.
        parsed_content: `content`, or None from a Model that does not tell it from `text`.
        token_ids: The new tokens. They include the token that stopped the reply.
        logprobs: One for each new token, if `Sampling.logprobs` asked for them.
        finish_reason: "stop" or "length" in a stream's last chunk, and None before it.
        prompt_tokens, completion_tokens, cached_tokens: Counts for the whole reply.
        accepted_tokens: How many of its tokens the builtin engine took from drafts, without a step
            of their own. It depends on timing, so `==` ignores it.
        prompt_token_ids: Set if `Request.return_prompt_token_ids` asked for them.
        prompt_text: Those ids decoded, with their special tokens.
        prompt_logprobs: One for each token of the prompt, from `Request.prompt_logprobs_from`.
        reduced_max_tokens: The budget that was used, if `max_tokens` did not fit the context.
        replica: The number of the fleet's replica that answered.
        weight_version: That of the fleet's weights (`Fleet.update_weights`), which start at 0.
        scores: From a reward model, its output for each of `ModelInfo.labels`.

    Example:
        async for chunk in fleet.stream(request):
            print(chunk.text, end="")
    """

    text: str = ""
    token_ids: list[int] = []
    logprobs: list[Logprob] = []
    reasoning: str = ""
    parsed_content: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: FinishReason | None = None
    # The fields below describe the whole reply, so a later chunk's value replaces an earlier one.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    accepted_tokens: int | None = None
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None
    prompt_logprobs: list[Logprob] | None = None
    reduced_max_tokens: int | None = None
    replica: int | None = None
    weight_version: int | str | None = None
    scores: list[float] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chunk) and _compared(self) == _compared(other)

    def __ne__(self, other: object) -> bool:  # msgspec's own would compare every field
        return not self == other

    @property
    def content(self) -> str:
        return self.text if self.parsed_content is None else self.parsed_content

    def message(self) -> Message:
        """A whole reply as the assistant's turn, to add to `Request.messages` on any engine."""
        turn: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            turn["reasoning_content"] = self.reasoning
        if self.tool_calls:
            turn["tool_calls"] = [call.in_message() for call in self.tool_calls]
        return turn


def fold(chunks: Sequence[Chunk]) -> Chunk:
    """Join a stream's chunks into the whole reply."""
    if len(chunks) == 1:  # as most short replies are
        one = chunks[0]
        return replace(
            one, token_ids=[*one.token_ids], logprobs=[*one.logprobs], tool_calls=[*one.tool_calls]
        )
    whole = Chunk(text="".join([chunk.text for chunk in chunks]))
    for chunk in chunks:
        whole.token_ids += chunk.token_ids
        whole.logprobs += chunk.logprobs
        whole.reasoning += chunk.reasoning
        whole.tool_calls += chunk.tool_calls
        if chunk.parsed_content is not None:
            whole.parsed_content = (whole.parsed_content or "") + chunk.parsed_content
        for name in _LAST_VALUE_WINS:
            if (value := getattr(chunk, name)) is not None:
                setattr(whole, name, value)
    return whole


_compared = attrgetter(*(set(Chunk.__struct_fields__) - {"accepted_tokens"}))
_JOINED = {"text", "token_ids", "logprobs", "reasoning", "parsed_content", "tool_calls"}
_LAST_VALUE_WINS = set(Chunk.__struct_fields__) - _JOINED


class TokenIds:
    """The tokens of a reply under way, in 4 bytes each. In a list, each would take 40."""

    __slots__ = ("_ids",)

    def __init__(self) -> None:
        self._ids = array("I")

    def __len__(self) -> int:
        return len(self._ids)

    def extend(self, ids: Sequence[int]) -> None:
        try:
            self._ids.fromlist(list(ids))
        except OverflowError:
            raise ReplicaError("the reply has a token id below 0 or above 2**32") from None

    def tolist(self) -> list[int]:
        return self._ids.tolist()
