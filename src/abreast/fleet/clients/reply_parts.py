"""Makes the reasoning and tool calls of an outside engine's whole reply like the builtin's."""

import msgspec
from msgspec.structs import replace

from abreast.fleet.clients.masking import KeyMask
from abreast.model import Chunk, Request, ToolCall, call_id
from abreast.reasoning import MARKERS
from abreast.wire.failures import Refusal


def set_parts(whole: Chunk, request: Request, mask: KeyMask, launched: bool) -> None:
    """Set the reply's reasoning and content, and hold its calls to what the request allows."""
    if request.messages is None:
        return
    if split := _split_reasoning(whole.text, may_be_open=not request.sampling.is_constrained):
        whole.reasoning, whole.parsed_content = split
    if calls := whole.tool_calls[: None if request.parallel_tool_calls else 1]:
        hidden = mask.in_reply(msgspec.json.encode(calls))  # a stream may have split a key
        calls = msgspec.json.decode(hidden, type=list[ToolCall])
        whole.tool_calls = [
            call if _keeps_id(call, launched) else replace(call, id=call_id(request, index))
            for index, call in enumerate(calls)
        ]
    elif request.tool_choice not in ("auto", "none") and whole.finish_reason == "stop":
        raise Refusal(
            f"tool_choice is {request.tool_choice!r:.80}, but the server's reply has no call that "
            f"can be parsed: {whole.content!r:.200}",
            422,
        )


def _split_reasoning(text: str, may_be_open: bool) -> tuple[str, str] | None:
    """Reasoning and content. With `may_be_open`, the prompt may have held the opening marker."""
    text = text.lstrip()
    for opening, closing in MARKERS.items():
        thought, closed, content = text.removeprefix(opening).partition(closing)
        if text.startswith(opening) or (may_be_open and closed and opening not in thought):
            # gpt-oss has more of its headers between the markers and the text.
            thought = thought.removeprefix("<|message|>").partition("<|end|>")[0]
            return thought.strip(), content.removeprefix("<|message|>").strip()
    return None


def _keeps_id(call: ToolCall, launched: bool) -> bool:
    """Whether to keep the id that the server gave a call.

    A launched engine's ids are random, which would make equal runs differ. Kimi's, such as
    `functions.f:0`, are not random, and are kept.
    """
    return bool(call.id) and (not launched or ":" in call.id)
