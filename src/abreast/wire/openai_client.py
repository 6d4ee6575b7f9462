"""Reads what an OpenAI-compatible server sends back, whole or streamed, as Chunks."""

from abreast import reasoning
from abreast.errors import ReplicaError, field_problem
from abreast.model import Chunk, FinishReason, Logprob, ToolCall
from abreast.wire.failures import UNFINISHED, Refusal, event_error
from abreast.wire.openai_calls import CallCollector
from abreast.wire.openai_replies import (
    ChatMessage,
    Choice,
    ChoiceLogprobs,
    Completion,
    PromptLogprobs,
    TokenLogprob,
    Usage,
    decode_completion,
)

UNKNOWN_ID = -1

_FINISH: dict[str, FinishReason] = {
    "stop": "stop", "eos": "stop", "eos_token": "stop", "stop_sequence": "stop", "length": "length",
    "tool_calls": "stop", "function_call": "stop",
}  # fmt: skip
_NO_CHOICE, _NO_USAGE = Choice(), Usage()


class ReplyReader:
    """Reads one reply. Reasoning that the server parsed out goes back into the text, in tags."""

    def __init__(self) -> None:
        self.began = False  # whether any part of the reply has been read
        self._in_reasoning = False
        self._has_message = self._has_text = False
        self._calls = CallCollector()
        self._finished = False
        self._index: int | None = None  # of the choice that the text so far belongs to
        self._refusal = ""

    def read(self, data: bytes) -> Chunk:
        """A whole body or one event's data. Raises ReplicaError if it is malformed."""
        if reported := event_error(data):
            raise reported
        try:
            chunk = self._chunk(self.decode(data))
        except (ValueError, LookupError, RecursionError) as error:
            problem = f"{field_problem(error):.200}, in {data[:200]!r}"
            raise ReplicaError(f"the reply is not in OpenAI's format: {problem}") from None
        self.began = True
        return chunk

    def decode(self, data: bytes) -> Completion:
        return decode_completion(data)

    def check(self, whole: Chunk) -> None:
        """Raise if the folded reply only looks like an answer, so that it is never graded."""
        if whole.finish_reason is None:
            raise ReplicaError(UNFINISHED)
        if not self._has_message:
            raise ReplicaError("the reply has a finish reason, but no message")
        # Null content is an empty answer only if the model stopped at once, or ran out of tokens.
        may_be_empty = whole.finish_reason == "length" or whole.completion_tokens in (0, 1)
        if not (self._has_text or self._calls or may_be_empty):
            raise ReplicaError("the reply's message has no content")

    def _chunk(self, body: Completion) -> Chunk:
        choice, usage = body.choices[0] if body.choices else _NO_CHOICE, body.usage or _NO_USAGE
        token_ids = choice.token_ids or choice.response_token_ids or []
        prompt_ids = body.prompt_token_ids or choice.prompt_token_ids
        scored = body.prompt_logprobs or choice.prompt_logprobs
        details = usage.prompt_tokens_details
        if text := self._text(choice):
            self._check_continues(choice)
        calls, last_text = self._last_parts(choice.finish_reason)
        return Chunk(
            text=text + last_text,
            tool_calls=calls,
            token_ids=token_ids,
            logprobs=_logprobs(choice.logprobs, token_ids) if choice.logprobs else [],
            finish_reason=self._finish(choice.finish_reason) if choice.finish_reason else None,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=details.cached_tokens if details else None,
            prompt_token_ids=prompt_ids,
            prompt_logprobs=_prompt_logprobs(scored, prompt_ids or []) if scored else None,
        )

    def _text(self, choice: Choice) -> str:
        message = choice.message or choice.delta
        if message is None and choice.text is None:
            return ""
        message = message or ChatMessage(choice.text)
        if message.tool_calls or message.function_call:
            self._calls.add(message)
        self._refusal += message.refusal or ""
        thought, answer = message.reasoning or message.reasoning_content, message.content
        self._has_message = True
        self._has_text |= bool(thought) or answer is not None
        text = ""
        if thought:
            text += thought if self._in_reasoning else reasoning.OPEN + thought
            self._in_reasoning = True
        if answer:
            text += reasoning.CLOSE + answer if self._in_reasoning else answer
            self._in_reasoning = False
        return text

    def _check_continues(self, choice: Choice) -> None:
        if self._finished:
            raise ReplicaError("the reply goes on after its finish reason")
        if self._index not in (None, choice.index):
            raise ReplicaError("the reply has text for two choices, though one was asked for")
        self._index = choice.index

    def _last_parts(self, reason: str | None) -> tuple[list[ToolCall], str]:
        """If the reply ends here: its calls, and the text of those that cannot be parsed."""
        if not reason or self._finished:
            return [], ""
        self._finished = True
        if not self._calls:
            return [], ""
        calls, text = self._calls.finish(cut=reason == "length")
        return calls, reasoning.CLOSE + text if self._in_reasoning else text

    def _finish(self, reason: str) -> FinishReason:
        if reason in ("tool_calls", "function_call") and not self._calls:
            raise ReplicaError("the reply says that it called tools, but holds no call")
        if self._refusal:
            raise Refusal(f"the server declined to answer: {self._refusal:.200}")
        if reason == "content_filter":
            raise Refusal("the server's content filter ended the reply")
        if reason not in _FINISH:
            raise ReplicaError(f"the server ended the reply with the reason {reason!r:.200}")
        return _FINISH[reason]


def _logprobs(logprobs: ChoiceLogprobs, token_ids: list[int]) -> list[Logprob]:
    entries = logprobs.content or []
    if tokens := logprobs.tokens:
        tops = logprobs.top_logprobs or [None] * len(tokens)
        entries = [
            TokenLogprob(token, value, None, _best_first(top or {}))
            for token, value, top in zip(tokens, logprobs.token_logprobs or (), tops, strict=True)
        ]
    ids = token_ids if len(token_ids) == len(entries) else [UNKNOWN_ID] * len(entries)
    return [_logprob(entry, token_id) for entry, token_id in zip(entries, ids, strict=True)]


def _best_first(top: dict[str, float]) -> list[TokenLogprob]:
    return [TokenLogprob(token, top[token]) for token in sorted(top, key=lambda t: -top[t])]


def _logprob(entry: TokenLogprob, token_id: int = UNKNOWN_ID) -> Logprob:
    top = tuple(map(_logprob, entry.top_logprobs or ()))
    token_id, data = token_id if entry.id is None else entry.id, bytes(entry.bytes or ())
    partial = data if data and data != entry.token.encode() else None
    return Logprob(token_id, entry.token, entry.logprob, top, partial)


def _prompt_logprobs(positions: PromptLogprobs, prompt_ids: list[int]) -> list[Logprob]:
    """vLLM gives each position's own token and its alternatives in one object, keyed by id."""
    scored = []
    for token_id, options in zip(prompt_ids[1:], positions[1:], strict=True):
        known = {
            key: Logprob(key, option.decoded_token, option.logprob)
            for key, option in (options or {}).items()
        }
        top = tuple(sorted(known.values(), key=lambda option: -option.logprob))
        scored.append(Logprob(token_id, known[token_id].token, known[token_id].logprob, top))
    return scored
