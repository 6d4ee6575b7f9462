"""The choices of a record that stands alone, as a reward's item does, by the rules for files."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from abreast.data.layouts import find_layout
from abreast.data.layouts.roles import possible_roles
from abreast.data.record import RecordReader
from abreast.data.task import Task
from abreast.errors import UsageError

LIST_NAMES = ("choices", "options")
_READER = RecordReader((), Path(), Task(name="", columns={"answer": "label"}), with_responses=True)


class Found(NamedTuple):
    texts: tuple[str, ...]
    label: Any  # a letter, if there are choices
    columns: list[str]  # that held them


def other_choices(cells: Mapping[str, Any], label: Any) -> Found:
    """The choices that are under none of LIST_NAMES: in A, B, C, or in a layout's own columns.

    If the label does not fit them, those columns hold something else. A file is refused for
    that, but a trainer has no flag that would turn them off.
    """
    return _fitting({name: cell for name, cell in cells.items() if name not in LIST_NAMES}, label)


def verl_choices(extra_info: Any, label: Any) -> Found:
    """The choices that verl's `extra_info` keeps for grading, if the label fits them.

    They are not added to the prompt, since verl sends that as it is.
    """
    if not isinstance(extra_info, Mapping) or not _may_hold_choices(tuple(map(str, extra_info))):
        return Found((), label, [])
    return _fitting(extra_info, label)


@lru_cache(maxsize=256)
def _may_hold_choices(names: tuple[str, ...]) -> bool:
    return "choices" in possible_roles(names) or find_layout(names) is not None


def _fitting(cells: Mapping[str, Any], label: Any) -> Found:
    with suppress(UsageError):
        record = _READER.read({**cells, "label": label})
        if record.choices.texts:
            return Found(record.choices.texts, record.label(), record.used["choices"])
    return Found((), label, [])
