"""vLLM."""

import json
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from abreast.fleet.engines.dialect import Calls, Dialect, Fetch, reported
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
from abreast.model import MAX_TOP_LOGPROBS, ModelInfo

_SLOTS = 256
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts


class VLLM(Dialect, Launcher):
    name = "vllm"
    progress_metrics = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
    tokenizes_tools = True

    def launch(self, settings: FleetSettings, devices: Devices, address: Address) -> LaunchSpec:
        files, model, lora = find_files(settings), str(settings.model), settings.lora
        if files and files.adapters:  # the model may itself be an adapter
            model, lora = files.base.name, str(files.adapters[-1].folder)
        memory = 0.9 if devices.gpus else 0.5
        options: dict[str, Any] = {
            "served-model-name": settings.served_name,
            "revision": hub_commit(files, settings),
            "generation-config": "vllm",  # no sampling defaults from the model's files
            "dtype": settings.dtype,
            "max-model-len": settings.max_context,
            "max-num-seqs": _SLOTS,
            "max-logprobs": MAX_TOP_LOGPROBS,
            "tensor-parallel-size": settings.tensor_parallel,
            "trust-remote-code": settings.trust_remote_code,
            "gpu-memory-utilization": round(memory / devices.replicas_on_device, 3),
        }
        if settings.tensor_parallel > 1:  # left to itself, it may choose a Ray executor
            options["distributed-executor-backend"] = "mp"
        if parser := settings.engine_options().get("tool-call-parser", tool_parser(files, "vllm")):
            options |= {"enable-auto-tool-choice": True, "tool-call-parser": parser}
        if lora:  # the adapter takes the model's name, so no request can miss it
            options |= {
                "served-model-name": f"{settings.served_name}:base",
                "enable-lora": True,
                "lora-modules": f"{settings.served_name}={lora}",
                "max-lora-rank": _lora_rank(lora),
                **adapter_options(files, "tokenizer"),
            }
        environment: dict[str, str | None] = {
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "VLLM_API_KEY": address.key,
            "VLLM_PORT": None,  # replicas would race for the ports above it
        }
        if settings.deterministic:
            environment["VLLM_BATCH_INVARIANT"] = "1"
        if devices.cores:
            environment["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, devices.cores))
        command = [*executable(settings, "vllm"), "serve", model]
        return outside_launch(LaunchSpec(command, environment, devices, address), options, settings)

    def slots(self, settings: FleetSettings) -> int:
        return settings.engine_count("max-num-seqs", _SLOTS)

    def calls_to_load(self, folder: str, version: str) -> Calls:
        """vLLM has these routes only if VLLM_SERVER_DEV_MODE is set, and no key guards them."""
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        caches = ("prefix", "mm", "encoder")
        return [("/collective_rpc", reload), *((f"/reset_{name}_cache", {}) for name in caches)]

    async def describe(
        self, fetch: Fetch, entry: dict[str, Any], info: ModelInfo, settings: FleetSettings
    ) -> ModelInfo:
        version = str((await fetch("/version")).get("version", ""))
        eager = settings.engine_options().get("enforce-eager")
        notes = []
        if _loses_image_features(version, info.name) and not eager:
            notes.append(
                f"vLLM {version} can silently lose Qwen3-VL's image features unless it runs in "
                "eager mode: use vLLM 0.23 or later, or --engine-arg enforce-eager"
            )
        versions, path = {"vllm": version} if version else {}, reported(entry.get("root"))
        return replace(info, versions=versions, fingerprint=path, notes=tuple(notes))


def _loses_image_features(version: str, model: str) -> bool:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    names = model + str(_read_json(model, "config.json").get("model_type"))
    return (0, 20) <= numbers <= (0, 22, 1) and bool(re.search("qwen3.?vl", names, re.IGNORECASE))


def _lora_rank(adapter: str) -> int:
    """The `--max-lora-rank` that fits an adapter, or 128 if its config cannot be read."""
    rank = _read_json(adapter, "adapter_config.json").get("r", 128)
    return next((allowed for allowed in _LORA_RANKS if allowed >= rank), _LORA_RANKS[-1])


def _read_json(folder: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(folder, name).read_text()))
    except (OSError, ValueError, TypeError):
        return {}
