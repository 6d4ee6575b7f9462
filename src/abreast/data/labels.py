"""Reading the right answer, or several accepted ones, from a cell."""

import re
from collections.abc import Mapping
from typing import Any

from abreast.data.cells import as_json, as_list, as_text

_WORKED_ANSWER = re.compile(r"(?:^|\s)#### *([^\n]+)\Z")  # GSM8K's way to end a solution
_TARGET = re.compile(r"""\{\s*["']target["']\s*:\s*\[""")


def read_label(cell: Any) -> str | tuple[str, ...] | None:
    """A label as text, or a tuple of labels if any of several is right."""
    cell = unwrap_target(cell)
    if isinstance(cell, list | tuple) and len(cell) > 1:
        return tuple(as_text(item).strip() for item in cell)
    text = as_text(next(iter(cell), None) if isinstance(cell, list | tuple) else cell).strip()
    worked = _WORKED_ANSWER.search(text)
    return worked[1] if worked else text or None


def unwrap_target(cell: Any) -> Any:
    """The answers inside verl's {"target": [...]}, or TriviaQA's object. Others are left whole."""
    if isinstance(cell, Mapping) and {"value", "aliases"} <= cell.keys():
        return list(dict.fromkeys([cell["value"], *as_list(as_json(cell["aliases"]))]))
    if isinstance(cell, str) and _TARGET.match(cell):
        (parsed, *others) = as_list(f"[{cell}]")
        return parsed["target"] if not others and _is_target(parsed) else cell
    return as_json(cell["target"]) if _is_target(cell) else cell


def _is_target(cell: Any) -> bool:
    if not isinstance(cell, Mapping):
        return False
    return [key for key, value in cell.items() if value is not None] == ["target"]
