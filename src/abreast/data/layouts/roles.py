"""The column names that are recognised for each role: prompt, answer, choices and so on."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any

from abreast.data.columns import ABSENT, cell_at, fold_name, is_blank, keys_by_folded_name
from abreast.errors import UsageError
from abreast.row import LETTERS

# Each string is a group of names of equal rank. The first group with a column in the record is
# used. Two columns of one group with different values are an error.
_USUAL = {
    "prompt": (
        "prompt messages",
        "conversations conversation body.messages body.prompt",
        "question.stem",
        "question problem query instruction input",
        "text",
    ),
    "answer": (
        "reward_model.ground_truth",  # verl grades by it, whatever other columns a row has kept
        "answer_number",  # MGSM
        "answer",
        "answers.text",
        "label ground_truth target gold gold_answer reference answers "
        "final_answer expected expected_answer correct_answer answerkey answer_key golden_answers",
        "solution",
    ),
    "id": ("id", "custom_id", "unique_id", "question_id", "task_id", "uid"),
    "images": (
        "images image",
        "input_image input_images source_image source_images original_image",
        "image_path image_paths image_url image_urls image_file img",
    ),
    "edited": ("edited_image edited_images", "output_image output_images", "edited"),
    "choices": ("choices options", "question.choices", "reward_model.choices"),
    "system": ("system system_prompt",),
    "tools": ("tools",),
    "turns": ("turns",),
    "tool_calls": ("response.body.choices.0.message.tool_calls", "tool_calls"),
    "date": ("contest_date",),
    "response": (
        "response.body.choices.0.message.content response.body.choices.0.text",
        "response responses",
        "completion completions output prediction generation model_output model_response",
        "text",
    ),
}
ROLES = {role: [group.split() for group in groups] for role, groups in _USUAL.items()}
# The names that mark a header or a record. `tools` may also stand beside a file's list of rows.
USUAL_NAMES = {name for groups in ROLES.values() for group in groups for name in group}
USUAL_NAMES -= {"tools", "tool_calls"}
# In these columns, text that starts with "[" is a list that a table wrote out.
LIST_COLUMNS = ("messages", "conversations", "conversation", "answers", "responses", "completions")
# Roles that may take one column for each item: the forms of their names, and what fills the {}.
_LETTER_FORMS = [
    word + mark
    for mark in ("{}", "({})", "{})", "{}.", "{}:", "[{}]")
    for word in ("", "option_", "choice_", "option", "choice")
]
_SERIES = {
    "choices": (_LETTER_FORMS, LETTERS.lower()),
    "images": (["image_{}", "image{}"], "123456789"),
}


def find_column(record: Mapping[str, Any], role: str, named: Mapping[str, str]) -> str | None:
    """The column that plays a role in this record. Naming it "" turns the role off."""
    if role in named:
        return named[role] or None
    for group in _candidates(tuple(record), role):
        if len(group) == 1 and group[0] in record:
            return group[0]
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


def find_series(record: Mapping[str, Any], role: str) -> list[str]:
    """A role's columns in order, such as A, B, C or image_1, image_2."""
    return list(_series(tuple(record), role))


@lru_cache(maxsize=256)
def _series(columns: tuple[str, ...], role: str) -> list[str]:
    keys = keys_by_folded_name(columns)
    forms, places = _SERIES[role]
    for form in forms:
        if names := list(takewhile(keys.__contains__, map(form.format, places))):
            return [keys[name] for name in names]
    return []


@lru_cache(maxsize=256)
def possible_roles(keys: tuple[str, ...]) -> frozenset[str]:
    """The roles that a record with these keys may have a column or a series for."""
    record = dict.fromkeys(keys)
    in_series = {role for role in _SERIES if find_series(record, role)}
    return frozenset(role for role in ROLES if role in in_series or _candidates(keys, role))


@lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...], role: str) -> list[list[str]]:
    """The role's groups, limited to these keys. Cached, as most files have one set of keys."""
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
