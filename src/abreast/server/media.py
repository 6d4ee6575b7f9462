"""Checks the images, video and sound in a request's body.

Engines get only data URLs, so that a client cannot make one read a file or call an address.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
from PIL import Image

from abreast.errors import RequestError, cause_of
from abreast.limits import MAX_IMAGES, check_limit
from abreast.server.settings import ServerSettings
from abreast.wire.content import data_url, read_data_url

MAX_PIXELS = 1 << 26  # of one image: 8192 x 8192
HEADER_BYTES = 4096  # enough for the header of most images
_FETCH_SECONDS = 30

# The keys whose strings some engine reads as a URL or a path, in a message's part or in the body.
_PART_KEYS = frozenset({
    "url", "path", "image", "image_url", "video", "video_url", "audio", "audio_url", "file_url",
})  # fmt: skip
_BODY_KEYS = ("image_data", "video_data", "audio_data")


class Media(NamedTuple):
    """A place in a body that names an image, a video or a sound."""

    container: Any  # a dict or a list
    key: Any
    is_image: bool  # by its place: a GIF that is sent as a video is not one

    @property
    def url(self) -> str:
        return str(self.container[self.key])


def find_media(body: dict[str, Any]) -> list[Media]:
    found = [one for name in _BODY_KEYS if name in body for one in _strings(body, name, True)]
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list | dict):
            found += _strings(message, "content", False)
    check_limit("the body", len(found), "images", MAX_IMAGES)
    return found


async def inline_media(body: dict[str, Any], settings: ServerSettings) -> list[Media]:
    """Check and return a body's media. Those on allowed hosts are replaced by data URLs."""
    media, budget = find_media(body), settings.max_body_mb << 20
    for one in media:
        if not one.url.startswith("data:"):
            data = await _fetch(one.url, settings.image_hosts, budget)
            budget -= len(data)
            one.container[one.key] = data_url(data)
        if not check_pixels(read_data_url(one.url, HEADER_BYTES)):
            check_pixels(read_data_url(one.url))
    return media


def check_pixels(data: bytes) -> Image.Image | None:
    """Raise if an image has too many pixels. Returns it with only its header read, or None."""
    try:
        header = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        raise RequestError(f"an image is far over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception:  # not a readable image, which the engine will report
        return None
    width, height = header.size
    if width * height > MAX_PIXELS:
        raise RequestError(
            f"an image of {width}x{height} is over the limit of {MAX_PIXELS:,} pixels"
        )
    return header


def _strings(container: Any, key: Any, is_media: bool, is_image: bool = True) -> Iterator[Media]:
    value, is_image = container[key], is_image and not str(key).startswith(("video", "audio"))
    if isinstance(value, str) and is_media:
        yield Media(container, key, is_image)
    elif isinstance(value, list):
        for position in range(len(value)):
            yield from _strings(value, position, is_media, is_image)
    elif isinstance(value, dict):
        for name in value:
            yield from _strings(value, name, name in _PART_KEYS, is_image)


async def _fetch(url: str, hosts: tuple[str, ...], max_bytes: int) -> bytes:
    try:
        parts = urlsplit(url)
        names = {parts.hostname, f"{parts.hostname}:{parts.port}"}
        allowed = parts.scheme in ("http", "https") and "@" not in parts.netloc and names & {*hosts}
    except ValueError:
        allowed = False
    if not allowed:
        raise RequestError(
            f"{url!r:.100} is not a data URL: send data:image/png;base64,... "
            "or start the server with --allow-image-host for a web address's host"
        )
    timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
    data = bytearray()
    try:
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise RequestError(f"cannot fetch {url:.200}: status {response.status}")
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > max_bytes:
                    raise RequestError(f"cannot fetch {url:.200}: it is over the body's limit")
    except TimeoutError:
        raise RequestError(f"cannot fetch {url:.200} within {_FETCH_SECONDS:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise RequestError(f"cannot fetch {url:.200}: {cause_of(error)}") from None
    return bytes(data)
