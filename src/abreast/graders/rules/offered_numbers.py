"""Finds a number that a reply offers beside an option, as in "B or 135"."""

import re
from collections.abc import Iterator
from fractions import Fraction

from abreast.graders.answers.links import OR, may_hedge
from abreast.graders.answers.mention import Mention

_NUMBER = r"-?\d{1,15}+(?:\.\d{1,15}+|/[1-9]\d{0,14}+)?+"
_OPTION = re.compile(rf"\$?{_NUMBER}\$?")
_MARKED = rf"(?:\\boxed\{{|\\\(|[*$]){{0,4}}+({_NUMBER})(?:\\\)|[}}*$]){{0,4}}+"
# The number must stand alone: with a unit or in a formula, it may restate the option.
_OFFERED = re.compile(
    rf"{OR} (?:(?:maybe|perhaps|possibly) )?({_MARKED})(?=$|\n|[.,](?!\d)| {OR})"
    rf"|(?:^|: |\bis |(?=\\boxed))({_MARKED})(?= {OR})"
)


def offered_numbers(text: str, start: int, end: int, options: dict[str, str]) -> Iterator[Mention]:
    """The numbers next to an "or", each as the letter of its option, or as itself if it has none.

    `options` has each letter's text. Unless all those texts are plain numbers, nothing is found,
    since nothing then shows whether a number differs from an option.
    """
    if not (
        options and may_hedge(text[start:end]) and all(map(_OPTION.fullmatch, options.values()))
    ):
        return
    for match in _OFFERED.finditer(text, start, end):
        marked = match.lastindex or 0
        number = match[marked + 1]
        yield Mention(*match.span(marked), (_letter(number, options) or number,))


def _letter(number: str, options: dict[str, str]) -> str | None:
    """The option whose value the number is, exactly or rounded to the decimals that it has."""
    errors = {x: abs(Fraction(own.strip("$")) - Fraction(number)) for x, own in options.items()}
    nearest = min(errors, key=errors.__getitem__)
    decimals = len(number.partition(".")[2])
    return (
        nearest if errors[nearest] <= (Fraction(1, 2 * 10**decimals) if decimals else 0) else None
    )
