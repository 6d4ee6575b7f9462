"""Answering OpenAI chat and completions calls."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from abreast.model import Chunk, Logprob, Request, fold
from abreast.wire.exchange import STREAM_SECONDS
from abreast.wire.fields import Fields, prompt_list, sample_count
from abreast.wire.openai_requests import ROOM_LEFT, read_chat, read_sampling, refuse_rest

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class OpenAIExchange:
    """An Exchange. A whole reply's choice is written as a streamed one, from the folded chunks."""

    def __init__(self, body: dict[str, Any], model: str, chat: bool) -> None:
        fields = Fields(body)
        self.n = sample_count(fields.take("n", Any))
        self.stream: bool = fields.take("stream", bool, False)
        self._chat = chat
        self._echo = not chat and fields.take("echo", bool, False)
        self._token_ids = fields.take("return_token_ids", bool, False)
        self._usage = fields.take("stream_options", dict[str, Any], {}).get("include_usage")
        self._prompt_logprobs = body.get("prompt_logprobs") is not None
        if chat:
            prompts = [read_chat(fields)]
        else:
            prompts = [Request(prompt=one) for one in prompt_list(fields.take("prompt", Any))]
        self._sampling = read_sampling(fields, chat, self._echo)
        refuse_rest(fields, chat)
        shared: dict[str, Any] = {"chunk_seconds": STREAM_SECONDS} if self.stream else {}
        shared["return_prompt_token_ids"] = self._token_ids or self._echo
        self.prompts = [replace(one, sampling=self._sampling, **shared) for one in prompts]

        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._offsets: dict[int, int] = {}  # of each choice that has begun: its tokens' length
        self._counts: dict[int, Chunk] = {}  # of each streamed choice: what it says of the whole

    def reply(self, wholes: Sequence[Chunk]) -> Any:
        choices = [self._choice(index, whole) for index, whole in enumerate(wholes)]
        body = self._head | {"choices": choices, "usage": self._total(wholes)}
        return body | self._about_prompt(wholes[0]) if self._chat else body

    def events(self, choice: int, chunk: Chunk) -> list[Any]:
        chunk = fold([self._counts.get(choice, Chunk()), chunk])
        self._counts[choice] = replace(chunk, text="", token_ids=[], logprobs=[])
        if not (chunk.text or chunk.token_ids or chunk.finish_reason):
            return []
        first = choice not in self._offsets
        body = self._head | {"choices": [self._choice(choice, chunk)]}
        return [body | self._about_prompt(chunk) if first and self._chat else body]

    def last_events(self) -> list[Any]:
        if not self._usage:
            return []
        wholes = [self._counts[choice] for choice in sorted(self._counts)]
        return [self._head | {"choices": [], "usage": self._total(wholes)}]

    def _choice(self, index: int, chunk: Chunk) -> dict[str, Any]:
        first = index not in self._offsets
        self._offsets.setdefault(index, 0)
        choice: dict[str, Any] = {"index": index, "logprobs": None}
        choice["finish_reason"] = chunk.finish_reason
        if self._chat:
            choice |= self._chat_content(chunk, first)
        else:
            choice |= self._text_content(index, chunk, first)
        if self._token_ids:
            choice["token_ids"] = chunk.token_ids
        reduced = chunk.finish_reason and chunk.reduced_max_tokens
        if reduced and self._sampling.max_tokens != ROOM_LEFT:
            choice["reduced_max_tokens"] = reduced
        return choice

    def _chat_content(self, chunk: Chunk, first: bool) -> dict[str, Any]:
        message = ({"role": "assistant"} if first else {}) | {"content": chunk.text}
        content: dict[str, Any] = {"delta" if self.stream else "message": message}
        if self._sampling.logprobs is not None:
            content["logprobs"] = {
                "content": [
                    _entry(logprob) | {"top_logprobs": [_entry(top) for top in logprob.top]}
                    for logprob in chunk.logprobs
                ]
            }
        return content

    def _text_content(self, index: int, chunk: Chunk, first: bool) -> dict[str, Any]:
        text = chunk.text
        scored = chunk.logprobs
        opening: list[str] = []  # the prompt's first token, which has no logprob
        if first and self._echo:
            prompt = self.prompts[index // self.n].prompt
            echoed = prompt if isinstance(prompt, str) else chunk.prompt_text or ""
            text, scored = echoed + text, [*(chunk.prompt_logprobs or ()), *scored]
            opening = [_first_token(chunk.prompt_text or echoed, chunk.prompt_logprobs or [])]
        content: dict[str, Any] = {"text": text} | (self._about_prompt(chunk) if first else {})
        if self._sampling.logprobs is not None:
            tokens = opening + [logprob.token for logprob in scored]
            offsets = []
            for token in tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += len(token)
            blank = [None] * len(opening)
            content["logprobs"] = {
                "tokens": tokens,
                "text_offset": offsets,
                "token_logprobs": [*blank, *map(_value, scored)],
                "top_logprobs": [*blank, *map(_by_token, scored)],
            }
        return content

    def _about_prompt(self, chunk: Chunk) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._token_ids:
            about["prompt_token_ids"] = chunk.prompt_token_ids
        if self._prompt_logprobs:
            about["prompt_logprobs"] = [None, *map(_by_id, chunk.prompt_logprobs or ())]
        return about

    def _total(self, wholes: Sequence[Chunk]) -> dict[str, Any]:
        prompts = wholes[:: self.n]
        read = sum(whole.prompt_tokens or 0 for whole in prompts)
        written = sum(whole.completion_tokens or 0 for whole in wholes)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(w.cached_tokens or 0 for w in prompts)},
        }


def _first_token(prompt: str, others: list[Logprob]) -> str:
    """The text before the prompt's later tokens. Tokens that split a character cannot be found."""
    rest = "".join(logprob.token for logprob in others)
    if prompt.endswith(rest):
        return prompt.removesuffix(rest)
    return prompt[: max(0, prompt.find(rest.partition("\ufffd")[0]))]


def _value(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)


def _entry(logprob: Logprob) -> dict[str, Any]:
    token = logprob.token
    return {"token": token, "logprob": _value(logprob), "bytes": list(token.encode())}


def _by_token(logprob: Logprob) -> dict[str, float]:
    # Different ids can have one text. The likeliest wins, which is what greedy checks need.
    values: dict[str, float] = {}
    for option in (*logprob.top, logprob):
        values.setdefault(option.token, _value(option))
    return values


def _by_id(logprob: Logprob) -> dict[str, Any]:
    ranks = {top.token_id: rank for rank, top in enumerate(logprob.top, 1)}
    return {
        str(option.token_id): {
            "logprob": _value(option),
            "rank": ranks.get(option.token_id),
            "decoded_token": option.token,
        }
        for option in (logprob, *logprob.top)
    }
