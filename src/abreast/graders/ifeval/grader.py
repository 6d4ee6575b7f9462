"""Reads a row's instructions, and gives IFEval's four metrics for a reply."""

import asyncio
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from abreast.data.cells import as_list
from abreast.data.columns import first_filled, is_blank
from abreast.errors import UsageError
from abreast.graders.grader import GraderCapabilities, Score
from abreast.graders.ifeval.instructions import CHECKS
from abreast.reasoning import unstripped_answer
from abreast.row import Response, Row

_COLUMNS = ("instruction_id_list", "kwargs")

Instruction = tuple[str, Callable[[str], bool]]  # its id, and its check with the row's arguments


class IFEvalGrader:
    """Scores 1 if a reply follows all of its row's instructions, read strictly."""

    name = "ifeval"
    fingerprint = "ifeval/1"  # raise it when a verdict can change, so that runs are graded again
    slots = 1  # its work holds the GIL

    def __init__(self) -> None:
        self.capabilities = GraderCapabilities(needs_label=False, check_row=read_instructions)

    async def grade(self, row: Row, response: Response) -> Score:
        try:
            instructions = read_instructions(row)
        except UsageError as error:
            return Score(None, reason=str(error))
        # The loose reading drops a first line, even an empty one.
        text = unstripped_answer(response.text, response.cut)
        return await asyncio.to_thread(_score, instructions, text)  # naming a language is slow

    async def aclose(self) -> None:
        pass


def read_instructions(row: Row) -> list[Instruction]:
    """The row's instructions. Raises UsageError if it has none, or one that cannot be checked."""
    names, arguments = (as_list(first_filled(row.columns, name)) for name in _COLUMNS)
    if not names:
        raise UsageError(
            "the ifeval grader needs the columns instruction_id_list and kwargs. The row has "
            + (", ".join(map(repr, row.columns)) or "no columns")
        )
    if arguments and len(arguments) != len(names):
        raise UsageError(f"there are {len(names)} instructions, but {len(arguments)} in kwargs")
    pairs = zip(map(str, names), arguments or [{}] * len(names), strict=True)
    return [(name, _bind(name, given)) for name, given in pairs]


def _bind(name: str, given: Any) -> Callable[[str], bool]:
    """An instruction's check, with its arguments. A table fills those of other kinds with nulls."""
    if (check := CHECKS.get(name)) is None:
        raise UsageError(f"IFEval has no instruction {name[:80]!r}; it has {', '.join(CHECKS)}")
    if not isinstance(given := given or {}, Mapping):
        raise UsageError(f"the kwargs of {name} must be an object, not {json.dumps(given)[:60]}")
    arguments = {}
    for key, kind in list(check.__annotations__.items())[1:-1]:  # without `text` and `return`
        if is_blank(given.get(key)):
            raise UsageError(f"the kwargs of {name} lack {key!r}")
        try:
            arguments[key] = msgspec.convert(given[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{key} of {name} cannot be {given[key]!r:.60}: {error}") from None
    return partial(check, **arguments)


def _score(instructions: list[Instruction], text: str) -> Score:
    variants = [variant for variant in _loose_variants(text) if variant.strip()]
    strict = [bool(text.strip()) and check(text) for _, check in instructions]
    loose = [any(map(check, variants)) for _, check in instructions]
    broken = [
        name for (name, _), followed in zip(instructions, strict, strict=True) if not followed
    ]
    return Score(
        float(all(strict)),
        reason=f"not followed: {', '.join(broken)}" if broken else "",
        metrics={
            "prompt_strict": all(strict),
            "instruction_strict": tuple(strict),
            "prompt_loose": all(loose),
            "instruction_loose": tuple(loose),
        },
    )


def _loose_variants(text: str) -> list[str]:
    """The reply with and without its first line, its last line and its asterisks."""
    lines = text.split("\n")
    trimmed = [text, *("\n".join(part).strip() for part in (lines[1:], lines[:-1], lines[1:-1]))]
    return list(dict.fromkeys([*trimmed, *(variant.replace("*", "") for variant in trimmed)]))
