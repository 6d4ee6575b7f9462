"""Refuses a prompt that cannot fit the context, before the costly work of preparing it.

Tokenizing takes about 150 bytes of memory for each character, and an image's pixel values can be a
thousand times as large as its file. docs/limits.md states these limits.
"""

from typing import Any

from abreast.errors import RequestError
from abreast.images import image_size
from abreast.limits import text_length
from abreast.model import Message

_CHARACTERS_PER_TOKEN = 32  # at most, over a whole prompt; prose has about 4
_SLICE = 2**16  # characters; a longer text has its tokens counted a slice at a time
_CUT_TOKENS = 64  # at most, that cutting a text in two can add
_REQUEST_PIXELS = 500_000_000  # in all of a request's images, which are decoded together
_RESIZED_EDGE = 4096  # pixels, for each edge that a request's image options name
_SIZE_OPTIONS = ("size", "crop_size", "pad_size", "max_image_size")


def check_messages(messages: list[Message], context: int) -> None:
    """Check a chat before the template copies its text."""
    if len(messages) > context:
        raise _too_long(f"{len(messages):,} messages", context)
    _check_characters(text_length(messages, "the prompt"), context)


def check_text(text: str, tokenizer: Any, context: int) -> None:
    """Check a long text, tokenizing little more of it than the context holds."""
    _check_characters(len(text), context)
    tokens = 0
    for start in range(0, len(text), _SLICE) if len(text) > max(_SLICE, context) else ():
        tokens += len(tokenizer.encode(text[start : start + _SLICE])) - _CUT_TOKENS
        if tokens > context:
            raise _too_long(f"more than {tokens:,} tokens", context)


def check_images(
    files: tuple[bytes, ...], options: dict[str, Any], processor: Any, context: int
) -> None:
    """Check images by the sizes in their headers, before any is decoded."""
    if len(files) > context:
        raise _too_long(f"{len(files):,} images", context)
    sizes = [image_size(file) for file in files]
    if (pixels := sum(width * height for width, height in sizes)) > _REQUEST_PIXELS:
        raise RequestError(
            f"the images have {pixels // 10**6:,} megapixels together, "
            f"and a request may have {_REQUEST_PIXELS // 10**6}"
        )
    if (tokens := _image_tokens(sizes, options, processor)) > context:
        raise _too_long(f"{tokens:,} tokens for its {len(files)} images", context)
    # The sizes of Qwen's processors are areas, and the number of tokens bounds them.
    if not hasattr(processor.image_processor, "merge_size"):
        _check_resizing(sizes, options, processor.image_processor)


def _too_long(amount: str, context: int) -> RequestError:
    return RequestError(
        f"the prompt has {amount}, which leaves no room in the context of {context}"
    )


def _check_characters(count: int, context: int) -> None:
    if count > max(_SLICE, _CHARACTERS_PER_TOKEN * context):
        raise _too_long(f"{count:,} characters", context)


def _image_tokens(sizes: list[tuple[int, int]], options: dict[str, Any], processor: Any) -> int:
    """The images' tokens as the processor predicts them, or 0 if it cannot."""
    try:
        shapes = [(height, width) for width, height in sizes]
        return int(sum(processor._get_num_multimodal_tokens(shapes, **options).num_image_tokens))
    except Exception:  # it lacks the method, or will refuse the images with a better message
        return 0


def _check_resizing(
    sizes: list[tuple[int, int]], options: dict[str, Any], image_processor: Any
) -> None:
    """Bound the size to which an image is enlarged."""
    for name in options.keys() & _SIZE_OPTIONS:
        if _longest_edge(options[name]) > (limit := _edge_limit(name, options, image_processor)):
            raise RequestError(f"the image option {name} may be at most {limit} pixels")
    size = options.get("size") or getattr(image_processor, "size", None) or {}
    size = {"shortest_edge": size} if isinstance(size, int) else size
    if (
        hasattr(size, "get")
        and (edge := size.get("shortest_edge"))
        and not size.get("longest_edge")
    ):
        for width, height in sizes:
            if edge**2 * max(width, height) > (2 * _RESIZED_EDGE) ** 2 * min(width, height):
                raise RequestError(f"an image of {width}x{height} is too thin for this model")


def _edge_limit(name: str, options: dict[str, Any], image_processor: Any) -> float:
    """A tile may not grow: it would give no more tokens, so the context would not bound it."""
    if name == "size" and not (isinstance(options[name], dict) and "height" in options[name]):
        return _RESIZED_EDGE
    own = {one: _longest_edge(getattr(image_processor, one, None)) for one in _SIZE_OPTIONS}
    return min(own[name] or max(own.values()) or _RESIZED_EDGE, _RESIZED_EDGE)


def _longest_edge(size: Any) -> float:
    """Of a size in any of transformers' forms. 0 if it names none."""
    if hasattr(size, "get"):
        size = list(dict(size).values())
    edges = size if isinstance(size, list | tuple) else [size]
    return max((edge for edge in edges if isinstance(edge, int | float)), default=0)
