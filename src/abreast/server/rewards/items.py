"""A JSON item of a reward request, as the Row and Response that a Grader takes."""

import re
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from abreast import reasoning
from abreast.data.cells import as_list
from abreast.data.choices import read_choices
from abreast.data.columns import is_blank
from abreast.data.labels import read_label, unwrap_target
from abreast.data.lone_choices import LIST_NAMES, optional_choices, other_choices, with_verl_choices
from abreast.data.responses import is_cut, stated_cut
from abreast.data.tool_calls import read_calls
from abreast.errors import RequestError, UsageError
from abreast.graders.grader import GraderCapabilities
from abreast.limits import MAX_PROMPT, check_limit, check_prompt, text_length
from abreast.model import Request
from abreast.row import Response, Row
from abreast.server.media import check_pixels
from abreast.wire.content import read_data_url, split_images

_LABELS = ("label", "ground_truth", "answer")
_MAX_LABELS = 10_000
_MAX_CHOICES_CHARS = 100_000
_MAX_IMAGES = 256
_NOT_COLUMNS = ("response", "prompt", "images", "edited_image")


def read_item(item: Any, position: int, grader: GraderCapabilities) -> tuple[Row, Response]:
    """The item's Row and Response. Its other fields become columns, for rubrics and functions."""
    if not isinstance(item, dict):
        raise RequestError("an item must be a JSON object")
    _check_sizes(item)
    request, edited = _request(item), item.get("edited_image")
    label = _first(item, _LABELS)
    choices: tuple[str, ...] = ()
    columns = {name: value for name, value in item.items() if name not in _NOT_COLUMNS}
    if grader.takes_values:
        choices, label = optional_choices(columns, label)
    elif grader.uses_choices and as_list(cell := _first(item, LIST_NAMES)):
        choices, label = _read_choices(cell, unwrap_target(label))
    elif grader.uses_choices and columns.keys() - _LABELS:
        choices, label = other_choices(columns, label)
    row = Row(
        id=item["id"] if isinstance(item.get("id"), str | int) else position,
        request=request,
        label=read_label(label),
        choices=choices,
        columns=columns,
    )
    graded_by = with_verl_choices(row).choices
    check_limit("choices", sum(map(len, graded_by)), "characters", _MAX_CHOICES_CHARS)
    text = item.get("response", "" if edited else None)
    if not isinstance(text, str):
        raise RequestError("an item needs `response` as text, or an `edited_image`")
    text = reasoning.after_prompt(row.prompt, text)
    try:
        calls = read_calls(item.get("response_tool_calls"))
    except UsageError as error:
        raise RequestError(f"`response_tool_calls`: {error}") from None
    return row, Response(text, _image(edited) if edited else None, is_cut(item), tool_calls=calls)


def with_finish_reason(item: Any, has_end_tokens: bool) -> Any:
    """The item, marked as cut if its trainer keeps end tokens and its response has none.

    An item that says how its response ended is believed.
    """
    if not (has_end_tokens and isinstance(item, dict) and isinstance(item.get("response"), str)):
        return item
    has_ended = reasoning.strip_end_tokens(item["response"]) != item["response"]
    is_known = has_ended or stated_cut(item) is not None
    return item if is_known else item | {"finish_reason": "length"}


def has_images(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.get("images") or item.get("edited_image"))


def _first(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((item[name] for name in names if not is_blank(item.get(name))), None)


def _check_sizes(item: dict[str, Any]) -> None:
    if isinstance(response := item.get("response"), str):
        check_limit("the response", len(response), "characters", MAX_PROMPT)
    if isinstance(prompt := item.get("prompt"), str):
        check_prompt(prompt)
    if isinstance(label := unwrap_target(_first(item, _LABELS)), list):
        check_limit("the label", len(label), "alternatives", _MAX_LABELS)
    if choices := _first(item, LIST_NAMES):
        check_limit("choices", text_length(choices, "choices"), "characters", _MAX_CHOICES_CHARS)


def _read_choices(cell: Any, label: Any) -> tuple[tuple[str, ...], Any]:
    """The choices, and the label as a letter. TRL passes both on as its data set has them."""
    try:
        choices = read_choices(cell)
        return choices.texts, list(map(choices.letter, as_list(label))) or None
    except UsageError as error:  # drop its remedy, which is a flag of `eval`
        raise RequestError(re.sub(r"\. [^.]*--column choices=$", "", str(error))) from None


def _request(item: dict[str, Any]) -> Request:
    prompt = item.get("prompt") or item.get("instruction") or ""
    if not isinstance(urls := item.get("images") or [], list):
        raise RequestError("`images` must be a list")
    check_limit("the item", len(urls), "images", _MAX_IMAGES)
    images = tuple(map(_image, urls))
    if isinstance(prompt, str):
        return Request(prompt=prompt, images=images)
    if not isinstance(prompt, list):
        raise RequestError("`prompt` must be text or a list of messages")
    messages, inline = split_images(list(map(_without_placeholders, prompt)))
    check_limit("the item", len(urls) + len(inline), "images", _MAX_IMAGES)
    check_prompt(messages)
    for image in inline:
        check_pixels(image)
    request = Request(messages=messages, images=(*images, *inline))
    with suppress(RequestError, UsageError):  # a column of this name may hold anything
        request = replace(request, tools=tuple(as_list(item.get("tools"))))
    return request


def _without_placeholders(message: Any) -> Any:
    """The message without images that only the trainer can open. Data URLs are kept."""

    def is_usable(part: Any) -> bool:
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                return url.startswith("data:")
        return isinstance(part, dict) and part.get("type") == "text"

    if isinstance(message, dict) and isinstance(message.get("content"), list):
        return message | {"content": list(filter(is_usable, message["content"]))}
    return message


def _image(url: Any) -> bytes:
    check_pixels(data := read_data_url(url))
    return data
