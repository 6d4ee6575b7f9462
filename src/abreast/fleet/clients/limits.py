"""How much a server may send for one request, so that a reply without end fails alone."""

from typing import Self

from abreast.model import Sampling
from abreast.wire.failures import Refusal

_MOST_TOKENS = 1 << 20  # assumed of a prompt or a reply, where the context is not known
# Each allowance is several times what any engine sends.
_SPARE_EVENTS, _TOKEN_EVENTS = 512, 4
_SPARE_BYTES, _PROMPT_TOKEN_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 1 << 20, 16, 2048, 256


class ReplyLimit:
    """The events and bytes that one reply has left."""

    def __init__(self, size: int, events: int = _SPARE_EVENTS, what: str = "a query") -> None:
        self._size, self._events, self._what = size, events, what

    @classmethod
    def for_tokens(cls, prompt: int, budget: int, logprobs: int = 0, scores: int = 0) -> Self:
        """`logprobs` and `scores` count the logprobs of each output token and each prompt token."""
        size = _SPARE_BYTES + prompt * (_PROMPT_TOKEN_BYTES + scores * _LOGPROB_BYTES)
        size += budget * (_TOKEN_BYTES + logprobs * _LOGPROB_BYTES)
        return cls(size, _SPARE_EVENTS + budget * _TOKEN_EVENTS, f"a budget of {budget} tokens")

    @classmethod
    def for_request(cls, sampling: Sampling, request_bytes: int, context: int | None) -> Self:
        most = context or _MOST_TOKENS
        logprobs = 0 if sampling.logprobs is None else sampling.logprobs + 1
        scores = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 1
        # A prompt has fewer tokens than bytes, except that a small image file can give thousands.
        prompt = min(request_bytes + (1 << 14) * bool(scores), most)
        return cls.for_tokens(prompt, min(sampling.max_tokens, most), logprobs, scores)

    def take(self, size: int, events: int = 0) -> None:
        """Count what has arrived. Past the limit the request fails, and is not tried again."""
        self._size -= size
        self._events -= events
        if self._size < 0 or self._events < 0:
            raise Refusal(f"the server's reply does not end: it is too long for {self._what}", 502)
