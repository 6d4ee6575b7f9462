"""How requests are worded for an outside engine, and how it is asked to describe itself."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from abreast.dates import with_date_string
from abreast.errors import RequestError
from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo, Request, Sampling
from abreast.reasoning import effort_options
from abreast.wire.openai_client import ReplyReader
from abreast.wire.tools import tool_fields

Fetch = Callable[..., Awaitable[dict[str, Any]]]
"""`fetch(path, body=None)` gives a route's JSON object, or an empty one if there is none."""

Calls = list[tuple[str, object]]
"""The paths and JSON bodies of POSTs, in order."""

_REPORTED = "reported:"


class Dialect:
    """How one engine's server differs from OpenAI's API. This base, vLLM's, is the default."""

    name: str | None = None
    progress_metrics: tuple[str, ...] = ()  # Prometheus counters that grow with every step
    tokenizes_tools = False  # so `tokenize` shows whether its chat template ignores them

    def fields(self, request: Request) -> dict[str, Any]:
        """Everything in a body but the model and the prompt. No sampling field is left out."""
        sampling = request.sampling
        fields = self.standard_fields(request) | {
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "min_tokens": sampling.min_tokens,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": sampling.ignore_eos,
            "skip_special_tokens": sampling.skip_special_tokens,
            "spaces_between_special_tokens": False,
            "return_token_ids": True,
        }
        if sampling.prompt_logprobs is not None:
            fields["prompt_logprobs"] = sampling.prompt_logprobs
        if sampling.regex is not None:
            fields["structured_outputs"] = {"regex": sampling.regex}
        if sampling.choice is not None:
            fields["structured_outputs"] = {"choice": sampling.choice}
        if request.processor_kwargs:
            fields["mm_processor_kwargs"] = request.processor_kwargs
        return fields | self.template_fields(request)

    def launched_fields(self, settings: FleetSettings) -> dict[str, Any]:
        """What every body needs because of how the server was launched."""
        return {}

    def for_stream(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def route(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The path for a body, and the body as that path takes it."""
        return "/v1/chat/completions" if "messages" in body else "/v1/completions", body

    def reader(self) -> ReplyReader:
        return ReplyReader()

    def through_gateway(self) -> "Dialect":
        """The dialect for this engine behind `abreast serve`, which relays only OpenAI's routes."""
        return self

    def calls_to_load(self, folder: str, version: str) -> Calls:
        """What makes a running server load a checkpoint, if `Capabilities.takes_updates`."""
        raise NotImplementedError

    def caveat(self, request: Request) -> str | None:
        """A warning, if a server that we did not launch may not do as the request says."""
        return None

    async def recognizes(self, fetch: Fetch) -> bool:
        """Whether a server is this engine's, for one whose model list does not name the engine."""
        return False

    async def describe(
        self, fetch: Fetch, entry: dict[str, Any], info: ModelInfo, settings: FleetSettings
    ) -> ModelInfo:
        """Add to `info`, which was made from the model list's `entry`. Its `slots` are 0."""
        return info

    async def tokenize(self, fetch: Fetch, body: dict[str, Any]) -> Any:
        return (await fetch("/tokenize", body)).get("tokens")

    def is_refusal(self, message: str) -> bool:
        """Whether a 500 with this message is really the request's fault."""
        return False

    def refuse(self, request: Request, *names: str, template_options: bool = False) -> None:
        """Raise if the request sets any of these sampling fields, or any processor option."""
        used = [n for n in names if getattr(request.sampling, n) != getattr(Sampling(), n)]
        used += ["chat_template_kwargs"] * bool(template_options and request.chat_template_kwargs)
        if used := used + ["processor_kwargs"] * bool(request.processor_kwargs):
            raise RequestError(f"{self.name} does not support {', '.join(used)}")

    def standard_fields(self, request: Request) -> dict[str, Any]:
        """The fields that OpenAI's own API has."""
        sampling = request.sampling
        names = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")
        fields = {name: getattr(sampling, name) for name in (*names, "max_tokens")}
        if sampling.stop:  # reasoning models refuse even an empty list
            fields["stop"] = sampling.stop
        if sampling.logit_bias:
            fields["logit_bias"] = sampling.logit_bias
        if sampling.logprobs is not None and request.messages is None:
            fields["logprobs"] = sampling.logprobs
        elif sampling.logprobs is not None:
            fields |= {"logprobs": True, "top_logprobs": sampling.logprobs}
        if sampling.json_schema is not None:
            schema = {"name": "reply", "schema": sampling.json_schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields | tool_fields(request)

    def template_fields(self, request: Request) -> dict[str, Any]:
        """The chat template's options. A few of them belong at the top level of a body."""
        rest = dict(with_date_string(request.chat_template_kwargs))
        names = ("add_generation_prompt", "continue_final_message", "tools")
        fields = {name: rest.pop(name) for name in names if name in rest}
        if request.tools:
            fields["tools"] = request.tools
        if effort := request.reasoning_effort:  # not every server passes it to the template
            rest = effort_options(effort) | rest
        if fields.get("continue_final_message"):  # vLLM refuses it beside the default, true
            fields.setdefault("add_generation_prompt", False)
        return fields | ({"chat_template_kwargs": rest} if rest else {})


def as_regex(sampling: Sampling) -> str | None:
    """The `regex`, or one that matches just the texts of `choice`, or None if it has neither."""
    if sampling.choice is None:
        return sampling.regex
    return "|".join(map(re.escape, sampling.choice))


def penalty_window(sampling: Sampling) -> int:
    """llama.cpp's `repeat_last_n`, so that penalties see the whole context as on other engines.

    -1 once meant that, but llama-server now refuses it, and Ollama takes it for 0. A request gets
    a buffer of this many tokens, so it is 0 where there is no penalty.
    """
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    return 0 if penalties == (1, 0, 0) else 1 << 20


def reported(*facts: object) -> str | None:
    """A fingerprint from what a server says of its weights, such as their path.

    It is weaker than a hash: it may differ for equal weights, and it misses an overwritten file.
    """
    return _REPORTED + " ".join(f"{fact!s:.300}" for fact in facts if fact) if facts[0] else None


def is_reported(fingerprint: str | None) -> bool:
    return (fingerprint or "").startswith(_REPORTED)
