r"""Finds boxes that hold only a part of an expression, as in `-\boxed{18}` or `2^{\boxed{18}}`."""
# ruff: noqa: RUF001

import re

from abreast.graders.answers.boxes import boxes

_FUNCTION = r"(?:sqrt(?:\[\d\])?|sin|cos|tan|log(?:_\S{1,4})?|ln|exp)"
_OPERATOR_BEFORE = re.compile(
    rf"(?:\\(?:[dtc]?frac|binom|times|cdot|div|pm|mp|{_FUNCTION})|[√∛×÷±^]"
    r"|\}(?=\{)|/(?<=[\d)}]/)|(?:\d|0(?<![\d.]0)\.)\Z"
    r"|[-+*/](?:(?<=[\d)}] .)|(?<=\b[a-z] .))(?= )|[-+](?<=[\d)}].)"
    # A minus that a space follows is a bullet or a dash, unless a formula begins with it.
    r"|-(?<![-:\w]-)(?=\S|\Z)|(?:[=({]|\\\[|\$\$?)\s{0,4}-"
    r") ?(?:[({]|\\left\(|\\\$)?\Z"
)
_NO_OPERATOR = re.compile(
    r"(?:color(?:box)?\{\w+\}\{|(?:step|part|case|problem|question|answer) #?\d+ - )\Z",
    re.IGNORECASE,
)
_OPERATOR_AFTER = re.compile(
    r"\^(?! ?\{? ?(?:\\(?:circ|text|mathrm)|[°o]|st|nd|rd|th))|[²³¹⁰-⁹]|!(?=\$|\\[)\]])|[inxyz]\b"
    r"|[.,]?\d| ?(?:\\(?:pi|sqrt|[dt]?frac|times|cdot|div|pm)(?![a-z])|[π√×÷±]"
    r"|[+/] ?(?:\d|\\boxed)|\+ ?[a-z]\b|(?:squared|cubed|factorial)\b(?! [a-z]))"
)
_EQUALS_A_NUMBER = re.compile(r"(?:[^\n=,$a-z\\]|\\[a-z]+){0,40}+= ?-?[\d\\]")
_LEAD_CHARS = 24
_USUAL_LEADS = ("= ", ": ", "is ", " $", "$$", "\\(", "\\[", "\\[ ", "\n")  # which need no search


def without_partial_boxes(text: str) -> str:
    """The text with such boxes unwrapped, so that the whole expression is what is read."""
    if "\\" not in text:
        return text
    pieces, position = [], 0
    for box in boxes(text):
        if box.content and is_operand(text, box.start, box.end, box.content):
            inside = box.content if box.content.isdigit() else f"{{{box.content}}}"
            pieces += [text[position : box.start], inside]
            position = box.end
    return "".join(pieces) + text[position:]


def is_operand(text: str, start: int, end: int, content: str) -> bool:
    r"""Whether an operator or a digit joins the box between two positions to something else.

    In `2 + \boxed{18} = 20` the box fills a blank, and so is the answer. In `18\boxed{18}` it
    only repeats the number.
    """
    lead = max(0, start - _LEAD_CHARS)
    is_joined = _OPERATOR_AFTER.match(text, end) or (
        not text.endswith(_USUAL_LEADS, 0, start)
        and _OPERATOR_BEFORE.search(text, lead, start)
        and not (_NO_OPERATOR.search(text, lead, start) or text.endswith(content, 0, start))
    )
    return bool(is_joined) and not _EQUALS_A_NUMBER.match(text, end)
