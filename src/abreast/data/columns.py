"""Which of a record's cells is the prompt, which the answer, and so on."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from abreast.errors import UsageError

# The usual names of each role. The first group with a column in the record is used, and two
# columns of one group that disagree are an ambiguity for the user to settle.
_USUAL = {
    "prompt": (
        "prompt messages",
        "conversations conversation body.messages body.prompt",
        "question problem query instruction input",
        "text",
    ),
    "answer": (
        "answer",
        "answers.text",
        "label ground_truth reward_model.ground_truth target gold gold_answer reference answers "
        "final_answer expected expected_answer correct_answer answerkey answer_key",
        "solution",
    ),
    "id": ("id", "custom_id", "unique_id", "question_id", "task_id", "uid"),
    "images": (
        "images image",
        "input_image input_images source_image source_images original_image",
        "image_path image_paths image_url image_urls image_file img",
    ),
    "edited": ("edited_image edited_images", "output_image output_images", "edited"),
    "choices": ("choices options",),
    "system": ("system system_prompt",),
    "response": (
        "response.body.choices.0.message.content response.body.choices.0.text",
        "response responses",
        "completion completions output prediction generation model_output model_response",
        "text",
    ),
}
ROLES = {role: [group.split() for group in groups] for role, groups in _USUAL.items()}
USUAL_NAMES = {name for groups in ROLES.values() for group in groups for name in group}
ABSENT: Any = object()


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """`Ground Truth` and `ground_truth` name the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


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
    if (key := _keys_by_folded_name(tuple(record)).get(fold_name(name))) is not None:
        return record[key]
    outer, dot, inner = name.partition(".")
    cell = cell_at(record, outer) if dot else ABSENT
    if isinstance(cell, list):
        cell = {str(index): item for index, item in enumerate(cell)}
    return cell_at(cell, inner) if isinstance(cell, Mapping) else ABSENT


def find_column(record: Mapping[str, Any], role: str, named: Mapping[str, str]) -> str | None:
    """The column that plays a role in this record. Naming it "" turns the role off."""
    if role in named:
        return named[role] or None
    for group in _candidates(tuple(record), role):
        present = {name: cell for name in group if (cell := cell_at(record, name)) is not ABSENT}
        filled = [name for name, cell in present.items() if not is_blank(cell)]
        for other in filled[1:]:
            if present[other] != present[filled[0]]:
                raise UsageError(
                    f"both {filled[0]!r} and {other!r} could be the {role}. "
                    f"Choose with --column {role}=NAME"
                    + (", or join them with --prompt-template" if role == "prompt" else "")
                )
        if present:
            return (filled or list(present))[0]
    return None


def column_series(record: Mapping[str, Any], patterns: Iterable[str], marks: str) -> list[str]:
    """Columns such as A, B, C or image_1, image_2, in order."""
    keys = _keys_by_folded_name(tuple(record))
    for pattern in patterns:
        names: list[str] = []
        for mark in marks:
            if (key := keys.get(pattern + mark)) is None:
                break
            names.append(key)
        if names:
            return names
    return []


@lru_cache(maxsize=256)
def _keys_by_folded_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold_name(str(key)): key for key in keys}


@lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...], role: str) -> list[list[str]]:
    """The role's groups, cut down to what these keys can hold. Most files have one set of keys."""
    folded = {fold_name(key).partition(".")[0] for key in keys}
    groups = (
        [
            spelling
            for name in group
            if name.partition(".")[0] in folded
            for spelling in [key for key in keys if fold_name(key) == name] or [name]
        ]
        for group in ROLES[role]
    )
    return [group for group in groups if group]
