"""VLMEvalKit's tables: `index`, `question`, `hint`, choices in `A`, `B`..., and base64 images."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from abreast.data.columns import cell_at
from abreast.data.layouts.base import Cells, Layout, Roles, accepted_answers, text_at
from abreast.data.layouts.roles import find_series
from abreast.row import LETTERS

_MISSING = "nan"  # how copies on the hub write an empty cell
_MAX_REFERENCE = 64  # characters; VLMEvalKit takes a longer `image` cell for an image


class VLMEvalKit(Layout):
    # MMMU's kinds of question, MathVerse's other wordings of it, and LLaVA-Bench's reference
    metadata = "(?:img|image)_type|subfield|question_for_eval|query_(?:wo|cot)|gpt4_ans"

    @staticmethod
    def matches(names: set[str]) -> bool:
        if names & {"prompt", "messages"}:
            return False
        return {"index", "question"} <= names and bool(names & {"image", "image_path", "hint", "a"})

    def roles(self, cells: Cells) -> Roles:
        roles: Roles = {}
        question, hint = text_at(cells, "question"), text_at(cells, "hint")
        if question and hint not in ("", _MISSING):
            roles["prompt"] = (f"Hint: {hint}\nQuestion: {question}", ["hint", "question"])
        if (index := _reference(cells)) and index in self._shared_images:
            roles["images"] = (self._shared_images[index], ["image"])
        if letter := text_at(cells, "answer_option"):  # MathVista's `answer` is the choice's text
            roles["answer"] = (letter, ["answer_option"])
        elif "<OR>" in (answer := text_at(cells, "answer")) and "<AND>" not in answer:  # MM-Vet
            roles["answer"] = (answer.split("<OR>"), ["answer"])
        elif answer:
            roles["answer"] = (accepted_answers(cell_at(cells, "answer")), ["answer"])
        return roles | _without_missing(cells)

    @cached_property
    def _shared_images(self) -> dict[str, Any]:
        """The images that other rows refer to by `index`. Only these are kept in memory."""
        wanted = set(filter(None, map(_reference, self._all_cells())))
        return {
            index: cell_at(cells, "image")
            for cells in self._all_cells()
            if (index := text_at(cells, "index")) in wanted
        }

    def _all_cells(self) -> Iterator[Cells]:
        return (cells for _, cells in self._records if isinstance(cells, Mapping))


def _without_missing(cells: Cells) -> Roles:
    """The choices without the missing ones at their end, and no label if that is missing."""
    columns, answer = find_series(cells, "choices"), text_at(cells, "answer")
    roles: Roles = {"answer": (None, ["answer"])} if columns and answer == _MISSING else {}
    options = [text_at(cells, name) for name in columns]
    if _MISSING not in options:
        return roles
    # If the answer points at it, "nan" is a real option.
    while options and options[-1] in ("", _MISSING) and answer != LETTERS[len(options) - 1]:
        options.pop()
    return roles | {"choices": (options, columns)}


def _reference(cells: Cells) -> str:
    """The `image` cell, if it could be the index of the row that holds the image."""
    cell = cell_at(cells, "image")
    if not isinstance(cell, str | int | float) or len(str(cell)) > _MAX_REFERENCE:
        return ""
    return text_at(cells, "image").strip()
