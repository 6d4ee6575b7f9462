"""Looking up a record's cell by column name, in any spelling and inside nested objects."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

ABSENT: Any = object()  # what `cell_at` returns for a column that is not there


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """Normalize a column name, so that `Ground Truth` matches `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float):
        return math.isnan(cell)  # how data frames write a missing value
    return cell is None or cell is ABSENT or (isinstance(cell, list | tuple) and not cell)


def cell_at(record: Mapping[str, Any], name: str) -> Any:
    """The cell of a column, or ABSENT. Dots reach inside: `extra_info.split`."""
    if name in record:
        return record[name]
    if (key := keys_by_folded_name(tuple(record)).get(fold_name(name))) is not None:
        return record[key]
    outer, dot, inner = name.partition(".")
    cell = cell_at(record, outer) if dot else ABSENT
    if isinstance(cell, list):
        cell = {str(index): item for index, item in enumerate(cell)}
    return cell_at(cell, inner) if isinstance(cell, Mapping) else ABSENT


def first_filled(record: Mapping[str, Any], *names: str) -> Any:
    """The first of these cells that is not blank, or None. verl keeps them under `extra_info`."""
    cells = (cell_at(record, outer + name) for outer in ("", "extra_info.") for name in names)
    return next((cell for cell in cells if not is_blank(cell)), None)


@lru_cache(maxsize=256)
def keys_by_folded_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold_name(str(key)): key for key in keys}
