"""How `exact` and `math` grade a row with options, whose label is an option's letter.

A reply whose answer is a letter is graded as by `choice`. Any other is compared with the
option's text.
"""

from abreast.graders.answers.mention import Source
from abreast.graders.answers.normalize import normalize
from abreast.graders.answers.places import find_places
from abreast.graders.answers.statements import Statements
from abreast.graders.grader import Score
from abreast.graders.rules.choice import find_pick, grade_choice
from abreast.graders.rules.letters import Options, label_letters
from abreast.reasoning import strip_reasoning
from abreast.row import LETTERS, Response, Row


def asks_for_option(row: Row) -> bool:
    """Whether the row has options, and its labels are their letters."""
    letters = LETTERS[: len(row.choices)]
    return bool(letters and row.labels) and all(label_letters(x, letters) for x in row.labels)


def grade_if_lettered(row: Row, response: Response) -> Score | None:
    """The verdict of `choice`, if the reply's answer is a letter.

    Capitals also name points and lines. So several count only if the label has several, and one in
    prose only if the reply marks nothing else as its answer.
    """
    pick = find_pick(response, Options(LETTERS[: len(row.choices)], ()))
    if pick is None or len(pick.values) > max(map(len, row.labels)):
        return None
    if pick.source is Source.PROSE and _marks_an_answer(response):
        return None
    return grade_choice(row, response)


def _marks_an_answer(response: Response) -> bool:
    text = normalize(strip_reasoning(response.text, response.cut))
    return bool(find_places(text, response.cut)) or any(Statements(text).last(0, len(text)))


def option_texts(row: Row, right: bool = True) -> tuple[str, ...]:
    """The texts of the options that are labels or, with `right=False`, of the others."""
    options = zip(LETTERS, row.choices, strict=False)
    return tuple(text for letter, text in options if text and (letter in row.labels) == right)


def as_open_question(row: Row, labels: tuple[str, ...]) -> Row:
    return Row(id=row.id, request=row.request, label=labels)
