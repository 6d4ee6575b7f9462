"""Reads the fields that request formats share. A field that is not read is refused by name."""

import secrets
from typing import Any

import msgspec

from abreast.errors import RequestError, field_problem
from abreast.model import Request, Sampling, with_sample_seed

MAX_SAMPLES = 1024  # the largest `n`


def fresh_seed() -> int:
    return secrets.randbits(31)


class Fields:
    """A JSON object whose fields are removed as they are read. A null field counts as absent."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._unread = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._unread:
            return default
        try:
            return msgspec.convert(self._unread.pop(name), kind)
        except msgspec.ValidationError as error:
            raise RequestError(f"{name}: {error}") from None

    def take_all(self, *names: str) -> dict[str, Any]:
        return {name: self._unread.pop(name) for name in names if name in self._unread}

    def refuse_rest(self, neutral: dict[str, tuple[Any, ...]]) -> None:
        """Raise if a field was not read, unless `neutral` lists its value as having no effect."""
        names = [name for name, value in self._unread.items() if value not in neutral.get(name, ())]
        if names:
            raise RequestError(
                f"this engine does not support {', '.join(names):.300}: "
                "leave that out, or serve with --engine vllm"
            )


def take_sampling(fields: Fields, **given: Any) -> Sampling:
    """A Sampling from the fields that vLLM and SGLang name alike, and the values in `given`."""
    values = {"temperature": 1.0} | fields.take_all(
        "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
        "frequency_penalty", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens",
        "logit_bias",
    )  # fmt: skip
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if isinstance(stop := values.get("stop"), str):
        values["stop"] = [stop] if stop else []
    spaces = fields.take("spaces_between_special_tokens", bool)
    if spaces and not values.get("skip_special_tokens", True):
        raise RequestError("the builtin engine supports spaces_between_special_tokens: false only")
    values |= {name: value for name, value in given.items() if value is not None}
    try:
        return msgspec.convert({"seed": fresh_seed()} | values, Sampling, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(field_problem(error)) from None


def sample_count(n: Any) -> int:
    if n is not None and not (type(n) is int and 1 <= n <= MAX_SAMPLES):
        raise RequestError(f"n must be a whole number from 1 to {MAX_SAMPLES}, not {n!r:.40}")
    return n or 1


def samples(request: Request, n: int) -> list[Request]:
    """`n` copies of a request with different seeds. The first keeps its seed, to match `n=1`."""
    return [request, *(with_sample_seed(request, 0, sample) for sample in range(1, n))]


def prompt_list(prompt: Any) -> list[str | list[int]]:
    """A body's prompts as a list. The body may hold text or token ids, or a list of either."""
    one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
    try:
        return msgspec.convert([prompt] if one else prompt, list[str | list[int]])
    except msgspec.ValidationError:
        raise RequestError("the prompt must be text, token ids, or a list of either") from None


def prompts_in(body: dict[str, Any]) -> list[Any]:
    """The raw prompts of a body in any format, unchecked. It is `[None]` for a chat."""
    prompt = body.get("prompt") or body.get("text") or body.get("input_ids")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return prompt
    return [prompt]
