"""Reads a request's body within the server's limits."""

from typing import Any, TypeVar

import msgspec
from aiohttp import web

from abreast.errors import RequestError, field_problem
from abreast.json_counter import JsonCounter
from abreast.limits import MAX_DEPTH, MAX_VALUES, check_depth, too_deep
from abreast.server.service import SERVICE
from abreast.wire.failures import Refusal

T = TypeVar("T")

MAX_CONTAINERS = 1_000_000  # lists and objects in a body


async def read_bytes(http: web.Request) -> bytes:
    return b"".join(await read_pieces(http))


async def read_record(http: web.Request, kind: type[T]) -> T:
    """A JSON body as a typed record."""
    try:
        return msgspec.json.decode(await read_bytes(http), type=kind)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is malformed: {field_problem(error)}") from None


async def read_pieces(http: web.Request) -> list[bytes]:
    megabytes = http.app[SERVICE].settings.max_body_mb
    pieces: list[bytes] = []
    size, stated = 0, http.content_length or 0
    try:
        while max(size, stated) <= megabytes << 20:
            if not (piece := await http.content.readany()):
                return pieces
            pieces.append(piece)
            size += len(piece)
    except web.RequestPayloadError as error:
        raise RequestError(f"the body cannot be read: {error}") from None
    raise Refusal(f"the body is over the limit of {megabytes} MB (--max-body-mb)", 413)


def decode_object(raw: bytes) -> dict[str, Any]:
    """Decode a JSON object, unless it has too many values or is nested too deeply."""
    if (counter := JsonCounter(MAX_VALUES, MAX_CONTAINERS)).exceeded_by(raw):
        raise RequestError(f"the body has more than {counter.limit}")
    try:
        body = msgspec.json.decode(raw)
    except RecursionError:
        raise too_deep("the body") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    if len(raw) > 1 << 14 or raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
        check_depth(body)
    return body
