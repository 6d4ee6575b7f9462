"""A model's identity: the weights and settings that decide its replies.

Where possible it is found without loading the model, so that a finished run loads nothing.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import msgspec

from abreast.checkpoint_files import locate
from abreast.errors import UsageError
from abreast.file_hash import digest, file_hash
from abreast.fleet import Fleet
from abreast.fleet.engines.dialect import is_reported
from abreast.fleet.launch.checkpoint import fingerprint_on_disk
from abreast.model import Model

log = logging.getLogger(__name__)
_known_by_name: WeakSet[Model] = WeakSet()  # the fleets that have been warned about

_IDENTITY_SETTINGS = ("engine", "engine_command", "dtype", "max_context", "deterministic")
# Engine arguments that trade speed and memory. Any other is taken to change replies.
_SPEED_ARGUMENTS = {
    "threads", "memory_fraction", "slots", "step_tokens", "cache_tokens", "prefix_cache", "graphs",
    "speculate", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens",
    "mem_fraction_static",
}  # fmt: skip
_MODEL_FILE = re.compile(r"\.(safetensors|bin|pt|pth|gguf|json|jinja|model|txt|py)")
_TRAINER_FILES = ("optimizer", "scheduler", "rng_state", "trainer_state", "training_args")
_SECRET = re.compile(r"(api|hf)[-_](key|token)$")
# The same as an option or a variable in `--engine-command`, such as `env HF_TOKEN=... vllm`.
_SECRET_IN_COMMAND = re.compile(r"((?:api|hf|hub)[-_](?:key|token))([= ]+)\S+", re.I)


def fleet_settings(model: Model) -> dict[str, Any]:
    """A Fleet's settings as JSON values, with keys hidden. Empty for any other Model."""
    settings = getattr(model, "settings", None)
    if not isinstance(settings, msgspec.Struct):
        return {}
    if isinstance(model, Fleet) and (weights := model.updated_weights):
        settings = weights.as_given(model.settings)
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))
    for name in filter(_SECRET.search, plain.get("engine_args", ())):
        plain["engine_args"][name] = "(hidden)"
    if command := plain.get("engine_command"):
        plain["engine_command"] = _SECRET_IN_COMMAND.sub(r"\1\2(hidden)", command)
    return plain


@asynccontextmanager
async def unchanging(*models: Model | None) -> AsyncIterator[None]:
    """Keep the weights of any Fleets among these as they are, while a run uses them."""
    async with AsyncExitStack() as stack:
        for fleet in {model for model in models if isinstance(model, Fleet)}:
            await stack.enter_async_context(fleet.unchanging())
        yield


async def identify(model: Model) -> dict[str, Any]:
    """The model's part of `RunRecord.basis`, which must match for a run to resume."""
    settings = fleet_settings(model)
    updated = model.updated_weights if isinstance(model, Fleet) else None
    if settings.get("url"):
        basis = {"model": (await model.info()).name, "engine": "attached"}
        return basis | (
            {"weights": f"loaded:{await updated.fingerprint.value()}"} if updated else {}
        )
    if not settings.get("model"):
        info = await model.info()
        return {"model": info.name, "engine": info.engine, "dtype": info.dtype}
    basis = await asyncio.to_thread(_launched_identity, settings)
    if not basis["weights"] or basis["lora"] == "":
        await model.info()  # starting the model downloads it
        basis = await asyncio.to_thread(_launched_identity, settings)
    if (basis["weights"] or updated) and isinstance(model, Fleet) and model.workers():
        basis |= await _loaded_identity(model)
    is_remote = settings.get("ray") and not basis["weights"]
    if is_remote and model not in _known_by_name and not (await model.info()).fingerprint:
        _known_by_name.add(model)
        log.warning(
            "%s is only on other nodes, so this run knows it by name and would not notice other "
            "weights: choose a new --out when they change",
            settings["model"],
        )
    return basis


async def _loaded_identity(fleet: Fleet) -> dict[str, Any]:
    """What a started fleet's replicas loaded, if the files on disk are no longer that."""
    loaded = (await fleet.info()).fingerprint
    if not loaded or is_reported(loaded):
        return {}
    updated = fleet.updated_weights
    settings = updated.as_given(fleet.settings) if updated else fleet.settings
    if loaded == await asyncio.to_thread(fingerprint_on_disk, settings):
        return {}
    return {"model": None, "weights": f"loaded:{loaded}", "lora": None}


def _launched_identity(settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("engine_args", {})
    arguments = {name.lstrip("-").replace("-", "_"): value for name, value in given.items()}
    revision = arguments.get("revision", settings.get("revision"))
    weights, *adapters = _base_and_adapters(settings["model"], revision)
    if lora := settings.get("lora"):
        adapters.append(_fingerprint(lora, None))
    return {
        "model": None if weights else settings["model"],  # known by its hash, so it may move
        "weights": weights,
        "lora": "+".join(adapters) if adapters else lora,
        **{name: settings.get(name) for name in _IDENTITY_SETTINGS},
        "engine_args": {k: v for k, v in arguments.items() if k not in _SPEED_ARGUMENTS},
    }


def _base_and_adapters(model: str, revision: str | None) -> list[str]:
    """The model's fingerprint. If it is an adapter, that of its base model comes first."""
    try:
        files = locate(model, revision and str(revision), download=False)
    except UsageError:
        return [""]
    return [_fingerprint(source.name, source.commit) for source in (files.base, *files.adapters)]


def _fingerprint(name: str, revision: str | None) -> str:
    """A hash of a local model's files, or the commit of a hub model in the cache, or else ""."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return "sha256:" + digest({f.name: file_hash(f) for f in _model_files(path)})
        if path.is_file():
            return "sha256:" + file_hash(path)
    except OSError as error:
        raise UsageError(f"cannot read the model {name}: {error}") from None
    from huggingface_hub import try_to_load_from_cache

    for config in ("config.json", "adapter_config.json"):
        with suppress(ValueError):  # not a hub name
            if isinstance(found := try_to_load_from_cache(name, config, revision=revision), str):
                return "commit:" + Path(found).parent.name
    return ""


def _model_files(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if _MODEL_FILE.fullmatch(file.suffix)]
    return [file for file in files if file.is_file() and not file.name.startswith(_TRAINER_FILES)]
