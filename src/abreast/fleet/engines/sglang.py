"""SGLang. Written from its documented options and wire format; tested against a stand-in."""

import os
import sys
from typing import Any

from msgspec.structs import replace

from abreast.errors import RequestError, UsageError
from abreast.fleet.engines.dialect import Calls, Dialect, Fetch, as_regex, reported
from abreast.fleet.engines.launcher import (
    Launcher,
    adapter_options,
    executable,
    hub_commit,
    outside_launch,
    tool_parser,
)
from abreast.fleet.launch.checkpoint import find_files
from abreast.fleet.launch.devices import Devices
from abreast.fleet.launch.instance import Address, LaunchSpec
from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo, Request
from abreast.wire.control import UPDATE_PATH

_SLOTS = 256
_MEMORY = "mem-fraction-static"
_ADAPTER = "adapter"


class SGLang(Dialect, Launcher):
    name = "sglang"
    # The first grows with every step; the others, which older releases have, as requests end.
    progress_metrics = (
        "sglang:realtime_tokens_total",
        "sglang:generation_tokens_total",
        "sglang:prompt_tokens_total",
    )

    def launch(self, settings: FleetSettings, devices: Devices, address: Address) -> LaunchSpec:
        files = find_files(settings)
        if files and files.adapters and not settings.lora:
            raise UsageError(
                f"{settings.model} is an adapter: for SGLang, give it as --lora, "
                f"and {files.base.name} as the model"
            )
        options: dict[str, Any] = {
            "model-path": settings.model,
            "revision": hub_commit(files, settings),
            "served-model-name": None
            if settings.served_name == settings.model
            else settings.served_name,
            "api-key": address.key,  # it reads none from the environment
            "sampling-defaults": "openai",  # none from the model's files
            "dtype": settings.dtype,
            "context-length": settings.max_context,
            "max-running-requests": _SLOTS,
            "tp-size": settings.tensor_parallel,
            "trust-remote-code": settings.trust_remote_code,
            "lora-paths": settings.lora and f"{_ADAPTER}={settings.lora}",
            "enable-deterministic-inference": settings.deterministic,
            "enable-metrics": True,
            "tool-call-parser": tool_parser(files, "sglang"),
            **adapter_options(files, "tokenizer-path"),
        }
        command = executable(settings, sys.executable)
        program = os.path.basename(command[0])
        if len(command) == 1 and program.startswith("python"):
            command += ["-P", "-m", "sglang.launch_server"]
        elif len(command) == 1 and program == "sglang":
            command += ["serve"]
        environment: dict[str, str | None] = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
        launch = LaunchSpec(command, environment, devices, address)
        return outside_launch(launch, options, _with_memory_share(settings, devices))

    def slots(self, settings: FleetSettings) -> int:
        return settings.engine_count("max-running-requests", _SLOTS)

    def launched_fields(self, settings: FleetSettings) -> dict[str, Any]:
        return {"lora_path": _ADAPTER} if settings.lora else {}

    def fields(self, request: Request) -> dict[str, Any]:
        self.refuse(request, "prompt_logprobs")
        fields = super().fields(request)
        fields.pop("structured_outputs", None)
        continues = fields.get("continue_final_message")
        if fields.get("add_generation_prompt") is False and not continues:
            raise RequestError("sglang does not support add_generation_prompt=false")
        if (regex := as_regex(request.sampling)) is not None:
            fields["regex"] = regex
        if request.messages is not None:  # the chat route reads this option nowhere else
            spaces = {"spaces_between_special_tokens": False}
            fields["chat_template_kwargs"] = spaces | fields.get("chat_template_kwargs", {})
        return fields

    def caveat(self, request: Request) -> str | None:
        if request.sampling.logprobs is None or request.sampling.temperature in (0, 1):
            return None
        return (
            "SGLang's logprobs are after temperature, unless it was started with "
            "SGLANG_RETURN_ORIGINAL_LOGPROB=1"
        )

    def for_stream(self, body: dict[str, Any]) -> dict[str, Any]:
        return super().for_stream(body) | {"return_token_ids": False}  # refused on streams

    def calls_to_load(self, folder: str, version: str) -> Calls:
        return [
            (UPDATE_PATH, {"model_path": folder, "weight_version": version, "flush_cache": True})
        ]

    async def describe(
        self, fetch: Fetch, entry: dict[str, Any], info: ModelInfo, settings: FleetSettings
    ) -> ModelInfo:
        server = await fetch("/server_info") or await fetch("/get_server_info")
        versions = {"sglang": str(server["version"])} if "version" in server else {}
        model = await fetch("/model_info") or await fetch("/get_model_info")
        return replace(
            info,
            slots=server.get("max_running_requests") or 0,
            fingerprint=reported(model.get("model_path"), model.get("weight_version")),
            versions=versions,
        )


def _with_memory_share(settings: FleetSettings, devices: Devices) -> FleetSettings:
    """Turn a replica's share of its GPU into SGLang's option, a share of the memory still free."""
    options = settings.engine_options()
    share = options.get(_MEMORY, 0.8 / devices.replicas_on_device)
    if devices.replicas_on_device == 1 or not isinstance(share, float):
        return settings
    free = 1 - share * devices.running_on_device
    fraction = round(share / free, 3) if share < free else share
    return replace(settings, engine_args=options | {_MEMORY: fraction})
