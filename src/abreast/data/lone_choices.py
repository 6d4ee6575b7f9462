"""The choices of a record that stands alone, as a reward's item does, by the rules for files."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from abreast.data.cells import as_text
from abreast.data.columns import first_filled
from abreast.data.labels import read_label
from abreast.data.layouts import find_layout
from abreast.data.layouts.roles import possible_roles
from abreast.data.record import RecordReader
from abreast.data.task import Task
from abreast.errors import UsageError
from abreast.row import LETTERS, Row

LIST_NAMES = ("choices", "options")
_READER = RecordReader((), Path(), Task(name="", columns={"answer": "label"}), with_responses=True)
_NUMBER_AS_VALUE = (
    "a label could be an index into its options, or the number in one of them, and was graded as "
    "that number. If labels are indexes, use the grader `choice` or `auto`"
)

_warn_once = cache(logging.getLogger(__name__).warning)


class Found(NamedTuple):
    texts: tuple[str, ...]
    label: Any  # a letter, if there are choices


def other_choices(cells: Mapping[str, Any], label: Any) -> Found:
    """The choices that are under none of LIST_NAMES: in A, B, C, or in a layout's own columns.

    If the label does not fit them, those columns hold something else. A file is refused for
    that, but a trainer has no flag that would turn them off.
    """
    return _fitting({name: cell for name, cell in cells.items() if name not in LIST_NAMES}, label)


def optional_choices(cells: Mapping[str, Any], label: Any) -> Found:
    """The choices under any name, if the label fits them, for a grader that compares values.

    A number is an index, as in a file, unless another choice holds that number. It may then be
    the answer itself, and is graded as that, with a warning.
    """
    if not _may_hold_choices(tuple(cells)):
        return Found((), label)
    found = _fitting(cells, label)
    if not any(found.texts):
        return Found((), label)
    if isinstance(label, int | float):
        number = re.compile(rf"(?<![\d.]){re.escape(as_text(label))}(?:\.0+)?(?!\.?\d)")
        holders = [x for x, text in zip(LETTERS, found.texts, strict=False) if number.search(text)]
        if holders and found.label not in holders:
            _warn_once(_NUMBER_AS_VALUE)
            return Found((), label)
    return found


def with_verl_choices(row: Row, takes_values: bool = False) -> Row:
    """The row with the choices that verl's `extra_info` keeps, if it has none and its label fits.

    Graders call this, and not the reader of files, because verl sends its prompt as it is.
    """
    extra_info = row.columns.get("extra_info")
    if row.choices or not (
        isinstance(extra_info, Mapping) and _may_hold_choices(tuple(extra_info))
    ):
        return row
    # `row.label` is text, and only a number in the cell itself can be an index.
    cell = first_filled(row.columns, "reward_model.ground_truth", "label")
    find = optional_choices if takes_values else _fitting
    found = find(extra_info, cell if read_label(cell) == row.label else list(row.labels))
    return replace(row, choices=found.texts, label=found.label) if found.texts else row


@lru_cache(maxsize=256)
def _may_hold_choices(names: tuple[str, ...]) -> bool:
    return "choices" in possible_roles(names) or find_layout(names) is not None


def _fitting(cells: Mapping[str, Any], label: Any) -> Found:
    with suppress(UsageError):
        record = _READER.read({**cells, "label": label})
        if record.choices.texts:
            return Found(record.choices.texts, record.label())
    return Found((), label)
