"""Converts between OpenAI's messages, which hold data URLs, and a Request's, which hold bytes."""

import base64
import binascii
from typing import Any

from abreast.errors import RequestError
from abreast.model import Message
from abreast.plurals import counted


def data_url(data: bytes) -> str:
    kind = "jpeg" if data.startswith(b"\xff\xd8") else "png"
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def read_data_url(url: Any, limit: int | None = None) -> bytes:
    """The bytes in a base64 data URL, or about the first `limit` of them."""
    start = url.find(";base64,", 0, 200) if isinstance(url, str) else -1
    if start < 0 or not url.startswith("data:"):
        raise RequestError("an image must be a data URL, such as data:image/png;base64,...")
    start += len(";base64,")
    try:
        return binascii.a2b_base64(url[start : limit and start + limit // 3 * 4])
    except ValueError as error:
        raise RequestError(f"an image's data URL is not valid base64: {error}") from None


def split_images(messages: list[Message]) -> tuple[list[Message], tuple[bytes, ...]]:
    """Take the images out of OpenAI messages. Returns a Request's `messages` and `images`."""
    images: list[bytes] = []

    def convert(part: Any) -> Any:
        match part:
            case {"type": "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "image_url", "image_url": {"url": url} | url}:
                images.append(read_data_url(url))
                return {"type": "image"}
        kind = part.get("type") if isinstance(part, dict) else part
        raise RequestError(f"a content part must be text or image_url, not {kind!r:.80}")

    split = []
    for position, message in enumerate(messages):
        match message:
            case {"role": str(), "content": list(parts)}:
                split.append(message | {"content": [convert(part) for part in parts]})
            case {"role": str(), "content": str()}:
                split.append(message)
            case {"role": "assistant"} if message.get("content") is None:
                split.append(message | {"content": ""})
            case _:
                raise RequestError(f"message {position} needs a role, and text or parts as content")
    return split, tuple(images)


def join_images(messages: list[Message], images: list[bytes]) -> list[Message]:
    """Put images into a Request's messages as data URLs. This reverses `split_images`."""
    if not images and all(type(message.get("content")) is str for message in messages):
        return messages
    joined = [
        message | {"content": [dict(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
    contents = (turn["content"] for turn in joined if isinstance(turn.get("content"), list))
    places = [part for parts in contents for part in parts if part.get("type") == "image"]
    if len(places) != len(images):
        parts = counted(len(places), "image part")
        raise RequestError(f"the messages have {parts}, for {counted(len(images), 'image')}")
    for part, image in zip(places, images, strict=True):
        part.update(type="image_url", image_url={"url": data_url(image)})
    return joined
