"""The settings that choose a reply's tokens, and their checks."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from abreast import limits
from abreast.errors import RequestError

MAX_TOP_LOGPROBS = 100


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How tokens are chosen, and when a reply ends. No value comes from the model's files.

    Args:
        temperature: 0 is greedy.
        top_p, top_k, min_p: Filters on the candidate tokens. The defaults turn them off.
        repetition_penalty: Penalizes the tokens of the prompt and of the reply. 1 is off.
        presence_penalty, frequency_penalty: Penalize the tokens of the reply. 0 is off.
        logit_bias: Numbers from -100 to 100 to add to logits, by token id, before the penalties.
        seed: On the builtin engine, the same seed gives the same reply.
        max_tokens: The longest reply. It is reduced to the room left in the context.
            0 only scores the prompt.
        min_tokens: Nothing ends the reply before it has this many tokens.
        stop, stop_token_ids: Strings and tokens that end the reply.
        ignore_eos: Continue past the model's end token.
        skip_special_tokens: Leave special tokens out of the text, except reasoning markers.
        logprobs: Return each output token's logprob, with this many alternatives.
        prompt_logprobs: The same for the prompt's tokens.
        json_schema, regex, choice: Constrain the reply. Give one at most.

    Raises:
        RequestError: A value is out of range, or two values conflict.

    Example:
        Sampling(temperature=0.6, top_p=0.95, max_tokens=256, stop=("Question:",))
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    max_tokens: int = 4096
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    logit_bias: dict[int, float] | None = None

    def __post_init__(self) -> None:
        _check_ranges(_ranged_values(self))
        if self.top_p == 0 or self.repetition_penalty == 0:
            raise RequestError("top_p and repetition_penalty must be above 0")
        if self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})"
            )
        if isinstance(self.stop, str) or "" in self.stop:
            raise RequestError("stop must be a list of strings, none of them empty")
        if self.stop or self.stop_token_ids:
            limits.check_stops(self.stop, self.stop_token_ids)
        if (self.json_schema, self.regex, self.choice).count(None) < 2:
            raise RequestError("give only one of json_schema, regex and choice")
        if self.logit_bias is not None:
            _check_bias(self.logit_bias)
            force_setattr(self, "logit_bias", self.logit_bias or None)

    @property
    def is_constrained(self) -> bool:
        """Whether it has a `json_schema`, a `regex` or a `choice`."""
        return not (self.json_schema is None and self.regex is None and self.choice is None)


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
_ranged_values = attrgetter(*_RANGES)


@lru_cache(maxsize=16)  # a run decodes the same settings with each of its rows
def _check_ranges(values: tuple[float | None, ...]) -> None:
    for (name, (low, high)), value in zip(_RANGES.items(), values, strict=True):
        if value is not None and not low <= value <= high:
            raise RequestError(f"{name} must be between {low} and {high}, not {value}")


def _check_bias(bias: dict[int, float]) -> None:
    limits.check_limit("logit_bias", len(bias), "tokens", limits.MAX_BIASED_TOKENS)
    for token, value in bias.items():
        if not (isinstance(token, int) and 0 <= token < 2**31 and -100 <= value <= 100):
            raise RequestError(
                "logit_bias must map token ids to numbers from -100 to 100, "
                f"not {token!r:.40} to {value}"
            )
