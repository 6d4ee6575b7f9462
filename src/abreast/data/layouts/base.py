"""What a layout is: a rule that recognises a data set's columns and builds roles from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from abreast.data.cells import as_list, as_text
from abreast.data.columns import cell_at, is_blank
from abreast.row import LETTERS

Cells = Mapping[str, Any]
# For each role, its value and the columns that it was built from.
Roles = dict[str, tuple[Any, list[str]]]


class Layout(ABC):
    """One instance reads one source.

    `records` is that source, for a layout whose records refer to each other. `seed` decides any
    shuffling. It is None if the data holds responses, whose questions were asked by someone else.
    """

    # A pattern for the published columns that may hold prose, but are no part of the question.
    metadata = ""

    def __init__(self, records: Iterable[tuple[str, Any]], seed: int | None) -> None:
        self._records, self._seed = records, seed

    @staticmethod
    @abstractmethod
    def matches(names: set[str]) -> bool:
        """Whether a record with these column names (see `fold_name`) has this layout."""

    @abstractmethod
    def roles(self, cells: Cells) -> Roles:
        """The roles that the usual column names would miss or get wrong."""


def text_at(cells: Cells, name: str) -> str:
    """A cell as text. A missing or blank cell gives ""."""
    cell = cell_at(cells, name)
    return "" if is_blank(cell) else as_text(cell)


def letters_of(answer: str, choices: list[str]) -> list[str]:
    """The letter of each choice whose text is the answer. Published sets repeat a few choices."""
    return [
        letter
        for letter, choice in zip(LETTERS, choices, strict=False)
        if choice.strip() == answer.strip()
    ]


def accepted_answers(cell: Any) -> Any:
    """Read text such as "['24/7', '3.429']" as a list of answers. "[1, 2]" is one answer."""
    items = as_list(cell)
    is_list = items != [cell] and all(isinstance(item, str) for item in items)
    return items if is_list else cell
