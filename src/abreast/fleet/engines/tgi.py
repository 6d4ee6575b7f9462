"""Hugging Face's Text Generation Inference. Written from its source; tested against a stand-in."""

from typing import Any

from msgspec.structs import replace

from abreast.errors import RequestError
from abreast.fleet.engines.dialect import Dialect, Fetch, as_regex, reported
from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo, Request

_UNSUPPORTED = (
    "top_k", "min_p", "presence_penalty", "min_tokens", "stop_token_ids", "ignore_eos",
    "skip_special_tokens", "prompt_logprobs", "logit_bias",
)  # fmt: skip


class TGI(Dialect):
    name = "tgi"

    async def recognizes(self, fetch: Fetch) -> bool:
        return (await fetch("/info")).get("router") == "text-generation-router"

    def fields(self, request: Request) -> dict[str, Any]:
        self.refuse(request, *_UNSUPPORTED, template_options=True)
        if request.reasoning_effort:
            raise RequestError("tgi does not support reasoning_effort")
        sampling, fields = request.sampling, self.standard_fields(request)
        fields["seed"] %= 2**64
        del fields["presence_penalty"]
        if sampling.top_p == 1:  # it takes only values below 1
            del fields["top_p"]
        if sampling.repetition_penalty != 1 and request.messages is None:
            fields["repetition_penalty"] = sampling.repetition_penalty
        elif sampling.repetition_penalty != 1:  # the chat route adds 2 to this field to get it
            fields["presence_penalty"] = sampling.repetition_penalty - 2
        if request.messages is None:  # the completions route would ignore these
            self.refuse(request, "json_schema", "regex", "choice", "logprobs")
        if sampling.json_schema is not None:
            fields["response_format"] = {"type": "json", "value": sampling.json_schema}
        if (regex := as_regex(sampling)) is not None:
            fields["response_format"] = {"type": "regex", "value": regex}
        return fields

    async def describe(
        self, fetch: Fetch, entry: dict[str, Any], info: ModelInfo, settings: FleetSettings
    ) -> ModelInfo:
        server = await fetch("/info")
        return replace(
            info,
            slots=server.get("max_concurrent_requests") or 0,
            context=server.get("max_total_tokens"),
            fingerprint=reported(server.get("model_sha")),
            versions={"tgi": str(server["version"])} if "version" in server else {},
        )
