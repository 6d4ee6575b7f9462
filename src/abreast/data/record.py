"""One record of a source, with its cells looked up by role."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast.data.cells import as_json, as_list, as_text
from abreast.data.choices import Choices, read_choices
from abreast.data.columns import ABSENT, cell_at, fold_name, is_blank
from abreast.data.labels import read_label, unwrap_target
from abreast.data.layouts import LAYOUTS, find_layout
from abreast.data.layouts.base import Cells, Roles
from abreast.data.layouts.roles import LIST_COLUMNS, find_column, find_series, possible_roles
from abreast.data.limits import check_nesting
from abreast.data.messages import are_turns, template_fields
from abreast.data.task import Task, make_sampling
from abreast.errors import UsageError

_NO_CHOICES = Choices([])


class RecordReader:
    """Makes the Records of one source. `records` is that source, and images are in `folder`."""

    def __init__(
        self, records: Iterable[Any], folder: Path, task: Task, with_responses: bool = False
    ) -> None:
        self._named, self._folder = task.columns, folder
        self._fields = set(map(fold_name, template_fields(task.template))) - {"choices"}
        seed = None if with_responses else make_sampling(task.sampling).seed
        self._layouts = {layout: layout(records, seed) for layout in LAYOUTS}

    def read(self, record: Any) -> "Record":
        check_nesting(record)
        if isinstance(record, str) or (isinstance(record, list) and are_turns(record)):
            record = {"prompt": record}
        if not isinstance(record, Mapping):
            raise UsageError(f"a row must be an object with named fields, not {record!r:.60}")
        cells = {str(key): cell for key, cell in record.items()}
        layout = find_layout(tuple(cells))
        roles = self._not_overridden(self._layouts[layout].roles(cells)) if layout else {}
        return Record(cells, roles, self._named, self._folder)

    def _not_overridden(self, roles: Roles) -> Roles:
        """A layout's roles, less those for which the user named another column."""
        kept = {
            role: (value, columns)
            for role, (value, columns) in roles.items()
            if role not in self._named
            or [fold_name(self._named[role])] == list(map(fold_name, columns))
        }
        # A template that names the choices' columns lists them in an order of its own.
        _, choice_columns = kept.get("choices", (None, []))
        if len(choice_columns) > 1 and self._fields & set(map(fold_name, choice_columns)):
            del kept["choices"]
        elif "choices" in kept or "choices" not in self._named:
            return kept
        kept.pop("answer", None)  # it pointed into choices that are not asked
        return kept


class Record:
    """A record's cells by role.

    `built` holds the roles that its layout built, and `named` the columns that the user named.
    """

    def __init__(self, cells: Cells, built: Roles, named: dict[str, str], folder: Path) -> None:
        self.cells, self._built, self.named, self.folder = cells, built, named, folder
        # Most roles are absent from most data, and are not looked for.
        self._possible = possible_roles(tuple(cells)).union(built, named)
        self.filled_in: list[str] = []  # the columns that templates have read
        self.used: dict[str, list[str]] = {}  # the columns that each role has been read from
        self.choices = self._read_choices()
        self.last_reply: str | None = None  # the assistant's turn that ended the conversation
        self.last_calls: Any = None  # that turn's `tool_calls`
        self.later_turns: tuple[str, ...] = ()  # the user's, after the first reply

    def cell(self, role: str) -> Any:
        """The cell that plays a role, or None."""
        if role not in self._possible:
            return None
        if role in self._built:
            value, self.used[role] = self._built[role]
            return value
        name = find_column(self.cells, role, self.named)
        if name is None:
            return None
        self.used[role] = [name]
        cell = cell_at(self.cells, name)
        if isinstance(cell, str) and cell.startswith("[") and fold_name(name) in LIST_COLUMNS:
            return as_list(cell)
        return None if cell is ABSENT else cell

    def cell_or_series(self, role: str) -> list[Any]:
        """A role's one cell or, if it has none, the cells of a series such as image_1, image_2."""
        if role not in self._possible:
            return []
        cell = self.cell(role)
        if role in self.used or role in self.named:
            return [cell]
        if names := find_series(self.cells, role):
            self.used[role] = names
        return [self.cells[name] for name in names]

    def is_off(self, role: str) -> bool:
        """Whether the user or the layout says that the data has no such role."""
        return self.named.get(role) == "" or self._built.get(role) == (None, [])

    def lacks(self, name: str) -> bool:
        return cell_at(self.cells, name) is ABSENT

    def describe_columns(self) -> str:
        return "its columns are " + ", ".join(repr(name[:40]) for name in list(self.cells)[:30])

    def row_id(self, position: int) -> str | int:
        cell = self.cell("id")
        if is_blank(cell):
            return position
        is_whole = type(cell) is int or (isinstance(cell, float) and cell.is_integer())
        return int(cell) if is_whole and abs(cell) < 2**63 else as_text(cell)

    def label(self) -> str | tuple[str, ...] | None:
        cell = unwrap_target(self.cell("answer"))
        if cell == [] and self.used.keys() & {"tools", "tool_calls"}:
            return "[]"  # no call is the right answer
        if is_blank(cell):
            return as_text(self.last_calls) if self.last_calls else read_label(self.last_reply)
        if not self.choices.texts:
            return read_label(cell)
        labels = cell if isinstance(cell, list | tuple) else [cell]
        return read_label([self.choices.letter(label) for label in labels])

    def columns(self) -> dict[str, Any]:
        """The cells that graders and breakdowns may read: all but images and conversations."""
        bulky = [*self.used.get("images", ()), *self.used.get("edited", ())] + [
            name.partition(".")[0]
            for name in self.used.get("prompt", [])
            if "prompt" not in self._built and not isinstance(self.cells.get(name), str)
        ]
        return {key: as_json(cell) for key, cell in self.cells.items() if key not in bulky}

    def _read_choices(self) -> Choices:
        if not (found := self.cell_or_series("choices")):
            return _NO_CHOICES
        is_series = "choices" in self.used and not find_column(self.cells, "choices", self.named)
        if "choices" in self._built or (len(found) == 1 and not is_series):
            return read_choices(found[0])
        while found and is_blank(found[-1]):
            found.pop()
        # Columns a and b may be operands, and (a) and (b) the parts of a question. They count as
        # choices only if the answer is a letter.
        may_be_other = bool(found) and self.used["choices"][0].strip("()[].:") == "a"
        if len(found) < 2 or (may_be_other and not self._answer_is_a_letter()):
            self.used.pop("choices", None)
            found = []
        return Choices(found)

    def _answer_is_a_letter(self) -> bool:
        label = as_text(self.cell("answer")).strip()
        return bool(re.fullmatch(r"[a-z]?|[A-Z](?:[ ,;]*[A-J])*", label))
