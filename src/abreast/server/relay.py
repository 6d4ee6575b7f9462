"""Prepares a client's body for an outside engine, which otherwise gets it unchanged.

The body is held to the same limits as any request, its images are normalized as a run's are, and
it gets a seed if it has none.
"""

import binascii
import contextlib
from typing import Any

import msgspec
from aiohttp import web

from abreast import limits
from abreast.errors import RequestError
from abreast.fleet.clients.relay import RelayRequest
from abreast.images import in_image_thread, is_normalized, normalize_image
from abreast.server.bodies import decode_object, read_bytes
from abreast.server.media import HEADER_BYTES, Media, check_pixels, find_media, inline_media
from abreast.server.service import SERVICE
from abreast.wire.content import data_url, read_data_url
from abreast.wire.fields import fresh_seed, prompts_in

MAX_CONVERTED_PIXELS = 1 << 30  # of all the images in one body that need normalizing

_HEAD = 2 * HEADER_BYTES  # characters of a data URL, which hold at least its image's header
_PNG_TAIL = 88_000  # characters at a PNG's end, where it may keep up to 64 KB of EXIF data
_BASE64 = b";base64,"
_CONSTRAINTS = (
    "response_format", "structured_outputs", "json_schema", "regex", "grammar", "ebnf",
    "guided_json", "guided_regex", "guided_choice", "guided_grammar",
)  # fmt: skip


async def read_body(http: web.Request) -> tuple[bytes, dict[str, Any]]:
    """The bytes to send on, and their fields, in which long data URLs may be shortened."""
    raw = await read_bytes(http)
    if (body := _decode_shortened(raw)) is not None:
        return raw, body
    body = decode_object(raw)
    media = await inline_media(body, http.app[SERVICE].settings)
    _check_limits(body, media)
    if not media:
        return raw, body
    del raw  # so that a request holds one copy of its images while it waits, here and later
    await in_image_thread(_normalize, media)
    raw = msgspec.json.encode(body)
    for one in media:
        one.container[one.key] = one.url[:: len(one.url) // _HEAD + 1]
    return raw, body


def seeded_request(
    path: str, raw: bytes, body: dict[str, Any], model: str, choices: int
) -> RelayRequest:
    """The call to relay. It gets a seed, so that a retry draws the same sample."""
    additions: dict[str, Any] = {}
    if path == "/generate":
        # Only a single sample gets one, because SGLang would use it for every sample of the call.
        given = body.get("sampling_params") or {}
        if choices == 1 and isinstance(given, dict) and given.get("sampling_seed") is None:
            additions["sampling_params"] = given | {"sampling_seed": fresh_seed()}
    else:
        if body.get("seed") is None:
            additions["seed"] = fresh_seed()
        if body.get("model") is None:
            additions["model"] = model
    return RelayRequest(path=path, body=raw, fields=body, additions=additions, choices=choices)


def _check_limits(body: dict[str, Any], media: list[Media]) -> None:
    if "messages" in body:
        in_urls = sum(len(one.url) for one in media)
        parts = [body["messages"], body.get("tools"), body.get("chat_template_kwargs")]
        limits.check_prompt(parts, ignored_characters=in_urls)
    for prompt in filter(None, prompts_in(body)):
        limits.check_prompt(prompt)
    nested = body.get("sampling_params") or []
    for fields in (body, *(nested if isinstance(nested, list) else [nested])):
        if isinstance(fields, dict):
            limits.check_stops(fields.get("stop"), fields.get("stop_token_ids"))
            for name in fields.keys() & _CONSTRAINTS:
                limits.check_constraint(fields[name])


def _normalize(media: list[Media]) -> None:
    """Replace each image that engines would read in different ways, such as a rotated photo."""
    found = []
    for one in media:
        data = read_data_url(one.url) if one.is_image else b""
        if (header := check_pixels(data)) and not is_normalized(header, data):
            found.append((one, header.width * header.height))
    pixels = sum(count for _, count in found)
    limits.check_limit("the body", pixels, "pixels to convert", MAX_CONVERTED_PIXELS)
    for one, _ in found:
        one.container[one.key] = data_url(normalize_image(read_data_url(one.url)))


def _decode_shortened(raw: bytes) -> dict[str, Any] | None:
    """Decode a body with its data URLs shortened, or return None if it cannot be sent as it is.

    Most images need no change, and their ends show that. Skipping the rest is far quicker than
    decoding megabytes of base64 as JSON.
    """
    if _BASE64 not in raw:
        return None
    with contextlib.suppress(RequestError, binascii.Error):
        shortened, cuts = _shorten(raw)
        body = decode_object(shortened)
        media = find_media(body)
        # If other text was shortened too, its length is unknown.
        if cuts == sum(len(one.url) > _HEAD for one in media) and all(map(_is_ready, media)):
            _check_limits(body, media)
            return body
    return None


def _shorten(raw: bytes) -> tuple[bytes, int]:
    """The body with the middle of each long data URL left out, and how many were that long."""
    pieces, done, cuts = [], 0, 0
    for _ in range(limits.MAX_IMAGES):
        if (start := raw.find(_BASE64, done)) < 0 or (end := raw.find(b'"', start)) < 0:
            break
        head = tail = end
        if end - raw.rfind(b'"', 0, start) - 1 > _HEAD:
            if raw.find(b"\\", start, end) >= 0:
                raise RequestError("with escapes in it, the string may not end at this quote")
            is_png = raw.startswith(b"iVBOR", start + len(_BASE64))
            head, cuts = min(end, start + _HEAD), cuts + 1
            tail = max(head, end - _PNG_TAIL) if is_png else end
        # Keep a sample of the middle, so that routing can tell apart images with equal headers.
        sample = raw[head : tail : (tail - head) // 256 + 1]
        pieces += [raw[done:head], sample, raw[tail:end]]
        done = end
    return b"".join([*pieces, raw[done:]]), cuts


def _is_ready(media: Media) -> bool:
    """Whether a shortened data URL holds an image that is small enough and needs no change."""
    header = check_pixels(read_data_url(media.url, HEADER_BYTES))
    if header is None or not media.is_image:
        return header is not None
    encoded = media.url.partition(_BASE64.decode())[2]
    tail = encoded[-_PNG_TAIL:] if header.format == "PNG" else ""
    return is_normalized(header, binascii.a2b_base64(tail))
