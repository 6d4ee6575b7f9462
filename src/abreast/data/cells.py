"""Converting a cell to text, JSON or a list."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from abreast.data.columns import is_blank
from abreast.data.limits import MAX_PYTHON_LIST_CHARACTERS, check_nesting, record_counter
from abreast.errors import UsageError

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_LITERAL_OUTLINE = re.compile(r"(?:[][(){},:'\s\d.eE+-]|True|False|None)*+")


def as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))  # a column with a gap turns whole numbers into floats
    if isinstance(cell, Mapping | list | tuple):
        return json.dumps(as_json(cell), ensure_ascii=False)
    return "" if is_blank(cell) else str(cell)


def as_json(cell: Any) -> Any:
    """A cell as JSON can hold it. Bytes and image objects become null."""
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float):
        return float(cell) if math.isfinite(cell) else None
    if isinstance(cell, Mapping):
        return {str(key): as_json(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [as_json(item) for item in cell]
    if hasattr(cell, "tolist"):
        return as_json(cell.tolist())
    return None if isinstance(cell, bytes) or is_pillow(cell) else str(cell)


def as_list(cell: Any) -> list[Any]:
    """A cell's items. Text may hold a list written as JSON or as a Python literal."""
    if is_blank(cell):
        return []
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        if (counter := record_counter()).exceeded_by(cell):
            raise UsageError(f"a cell has more than {counter.limit}")
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                items = list(parse(cell.strip()))
                check_nesting(items)
                return items
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _python_list(text: str) -> Any:
    outline = _QUOTED.sub("''", text)
    # NumPy prints ['a' 'b'] with no commas, which Python would read as the one string 'ab'.
    if re.search(r"''\s+''", outline):
        raise ValueError(text)
    if len(outline) > MAX_PYTHON_LIST_CHARACTERS:
        if not _LITERAL_OUTLINE.fullmatch(outline):  # a long text that begins with a bracket
            raise ValueError(text)
        raise UsageError(
            f"a list that is not JSON has more than the limit of {MAX_PYTHON_LIST_CHARACTERS:,} "
            "characters outside its strings"
        )
    return ast.literal_eval(text)


def is_pillow(cell: Any) -> bool:
    return hasattr(cell, "getexif")
