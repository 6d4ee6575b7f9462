"""GPQA's layout: `Correct Answer` and `Incorrect Answer 1` to `3`, shuffled into choices."""

from hashlib import sha256
from itertools import count, takewhile

from abreast.data.columns import ABSENT, cell_at
from abreast.data.layouts.base import Cells, Layout, Roles, letters_of, text_at
from abreast.errors import UsageError


class GPQA(Layout):
    metadata = r".*_n?ev_\d|.*writer.*|canary_string"  # EV and NEV are its validators

    @staticmethod
    def matches(names: set[str]) -> bool:
        return {"correct_answer", "incorrect_answer_1"} <= names

    def roles(self, cells: Cells) -> Roles:
        if self._seed is None:
            return {}  # we do not know in which order the responses' model saw the choices
        if not (right := text_at(cells, "Correct Answer")):
            raise UsageError("`Correct Answer` is empty")
        numbered = (f"Incorrect Answer {number}" for number in count(1))
        wrong = takewhile(lambda name: cell_at(cells, name) is not ABSENT, numbered)
        columns = ["Correct Answer", *wrong]
        choices = [text for name in columns if (text := text_at(cells, name).strip())]
        # The order depends on the seed and the row's text, and not on the row's position.
        key = (self._seed, text_at(cells, "Question").strip())
        choices.sort(key=lambda choice: sha256(ascii((key, choice)).encode()).digest())
        return {
            "choices": (choices, columns),
            "answer": (letters_of(right, choices), ["Correct Answer"]),
        }
