"""How `exact` and `math` grade a row with options, whose label is an option's letter.

A reply that names a letter is graded as by `choice`. Any other is compared with the option's text.
"""

from msgspec.structs import replace

from abreast.graders.grader import NO_ANSWER, Score
from abreast.graders.rules.choice import grade_choice, label_letters
from abreast.row import LETTERS, Response, Row


def asks_for_option(row: Row) -> bool:
    """Whether the row has options, and its labels are their letters."""
    letters = LETTERS[: len(row.choices)]
    return bool(letters and row.labels) and all(label_letters(x, letters) for x in row.labels)


def grade_if_lettered(row: Row, response: Response) -> Score | None:
    """The verdict of `choice`, if the reply names an option by its letter."""
    without_texts = replace(row, choices=("",) * len(row.choices))
    is_lettered = grade_choice(without_texts, response) is not NO_ANSWER
    return grade_choice(row, response) if is_lettered else None


def option_texts(row: Row, right: bool = True) -> tuple[str, ...]:
    """The texts of the options that are labels or, with `right=False`, of the others."""
    options = zip(LETTERS, row.choices, strict=False)
    return tuple(text for letter, text in options if text and (letter in row.labels) == right)


def as_open_question(row: Row, labels: tuple[str, ...]) -> Row:
    return Row(id=row.id, request=row.request, label=labels)
