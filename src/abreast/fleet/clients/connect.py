"""Finds out what a server is, and makes a Model of it."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from abreast.capabilities import capabilities
from abreast.errors import ReplicaError, UsageError
from abreast.fleet.clients.http import HttpClient
from abreast.fleet.clients.native import NativeClient
from abreast.fleet.clients.openai import OpenAIClient
from abreast.fleet.clients.socket import websocket_works
from abreast.fleet.engines import DIALECTS, Dialect, find_dialect
from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo
from abreast.wire.failures import Refusal

RemoteModel = NativeClient | OpenAIClient


async def connect(http: HttpClient, settings: FleetSettings) -> RemoteModel:
    """The server as a Model. ReplicaError means that it may yet become ready; UsageError, not."""
    await http.check_health()
    entry = await find_model(http, settings.served_name)
    if "abreast" in entry:
        info = await _describe(http, entry, Dialect(), settings)
        if capabilities(info.engine).native:
            return NativeClient(http, info, http.launched or await websocket_works(http))
        dialect = DIALECTS.get(str(info.engine), Dialect()).through_gateway()
        return OpenAIClient(http, info, dialect, {}, is_gateway=True)
    dialect = DIALECTS.get(settings.engine) or await find_dialect(http.fetch, entry)
    info = await _describe(http, entry, dialect, settings)
    remote = OpenAIClient(http, info, dialect, dialect.launched_fields(settings))
    with suppress(ReplicaError):
        await remote.counters()  # finds out whether it has any
    return remote


async def describe_again(remote: RemoteModel, settings: FleetSettings) -> ModelInfo:
    """What a connected server says of itself now."""
    entry = await find_model(remote.http, settings.served_name or (await remote.info()).name)
    dialect = remote.dialect if isinstance(remote, OpenAIClient) else Dialect()
    return await _describe(remote.http, entry, dialect, settings)


async def find_model(
    http: HttpClient, name: str | None, any_will_do: bool = False
) -> dict[str, Any]:
    """The entry of a server's model list with this name, or else its only one."""
    try:
        listed = msgspec.json.decode(await http.read("/v1/models"))["data"]
        entries = {entry["id"]: entry for entry in listed or ()}
    except Refusal as refusal:
        if refusal.status in (401, 403):
            sent = "Authorization" in http.session.headers
            problem = "refuses the API key" if sent else "needs an API key"
            raise UsageError(
                f"{http.url} {problem}: give its key with --url-key, or a judge's with --judge-key"
            ) from None
        raise UsageError(
            f"{http.url} is not an OpenAI-compatible server: /v1/models gives {refusal.status}"
        ) from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise UsageError(
            f"{http.url} is not an OpenAI-compatible server: /v1/models gives no list of models"
        ) from None
    if not entries:
        raise ReplicaError(f"{http.url} lists no model yet")
    if name is None and (len(entries) == 1 or any_will_do):
        name = next(iter(entries))
    if name not in entries:
        problem = f"does not serve {name}" if name else "serves several models, so name one"
        raise UsageError(f"{http.url} {problem}; it serves {', '.join(map(str, entries)):.500}")
    entry = dict(entries[name])
    if base := entries.get(str(entry.get("parent"))):  # an adapter has its base model's context
        entry["max_model_len"] = entry.get("max_model_len") or base.get("max_model_len")
    return entry


async def _describe(
    http: HttpClient, entry: dict[str, Any], dialect: Dialect, settings: FleetSettings
) -> ModelInfo:
    try:
        described = entry.get("abreast")  # an abreast server gives its whole ModelInfo
        if described is None:
            context = entry.get("max_model_len") or settings.max_context
            dtype = None if settings.dtype == "auto" else settings.dtype
            info = ModelInfo(name=entry["id"], context=context, slots=0, engine=dialect.name)
            info = await dialect.describe(http.fetch, entry, info, settings)
            described = asdict(replace(info, context=info.context or context, dtype=dtype))
        info = msgspec.convert(described, ModelInfo, strict=False)
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{http.url} describes itself in an unknown way: {error}") from None
    return replace(info, slots=max(0, info.slots), context=max(0, info.context or 0) or None)
