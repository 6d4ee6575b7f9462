"""Finding columns that look like part of the question but did not reach the prompt."""

import re
from collections.abc import Iterator
from functools import lru_cache

from abreast.data.cells import as_list, as_text
from abreast.data.columns import fold_name, is_blank
from abreast.data.layouts import find_layout
from abreast.data.layouts.base import Layout
from abreast.data.layouts.roles import ROLES
from abreast.data.record import Record
from abreast.model import Request
from abreast.row import turn_text

# A column is part of the question if its name ends in one of these words, as `gold_context` does.
_LAST_WORDS = """
    context ctx passage paragraph article document doc story background premise hypothesis
    excerpt snippet scenario caption lecture support supporting source_text input_text
    evidence fact sentence dialog dialogue history transcript turn table schema hint tool function
    starter_code option choice candidate distractor ending incorrect_answer wrong_answer
    image img picture figure diagram video audio attachment
""".split()  # noqa: SIM905
# These count only as a whole name: `revised_question` is another version of the question.
_WHOLE_NAMES = "prompt|question|problem|query|instruction|input|text|op[a-e]|sol"
_WHOLE_NAMES += r"|ans(?:wer)?_?[(\[]?[a-e1-9][)\].:]?|[(\[]?[a-j1-9][)\].:]"  # Answer 1, (a), 1)
_WHOLE_NAMES += r"|(?:source_)?code|program|reference_text|mc_answer"
_WHOLE_NAMES += r"|mc\d_targets|target_scores"  # the choices of TruthfulQA and of BIG-bench
# A name that starts with one of these is about the answer, or is a count or an earlier draft.
_NOT_FIRST = r"(?!(?:answer|correct|gold|num|has|is|output|edited|pre)_(?!context|passage|doc))"
_QUESTION_PART = re.compile(
    rf"(?:{_WHOLE_NAMES}|{_NOT_FIRST}(?:\w+_)?(?:{'|'.join(_LAST_WORDS)})s?"
    r"(?:_(?:text|str|list|path|url|file|info|information)s?|_[a-j])?)(?:_?\d+)?"
)
# Any other column counts if it holds prose or code, unless its name says what else it is.
_SOMETHING_ELSE = re.compile(
    r"(?:^|_)(?:answer|solution|explanation|rationale|reasoning|cot|thought|analysis|output|response"
    r"|completion|prediction|generation|label|target|expected|truth|chosen|rejected|rubric|criteria"
    r"|test|kwarg|meta|metadata|extra|reward|feedback|license|citation|author|url"
    r"|id|category|topic|tag)s?(?:_|\d|$)|^(?:source|note|comment|remark|gold|reference)s?$"
    r"|_(?:question|prompt|problem)$"
)
_PROSE_OR_CODE = re.compile(
    r"\S\s*\n\s*\S|(?:\S+ +){6}\S|(?:\S+ +){2}\S+[.?!]$|[\u0e00-\ud7ff]{12}"
)  # several lines, seven words, a short sentence, or a long run in a script without spaces


def unsent_columns(record: Record, request: Request) -> Iterator[str]:
    """The filled columns of that kind which no role read, and whose text is not in the request."""
    for name, is_named_so in _candidates(tuple(record.cells)):
        if name in record.used.get("prompt", ()):
            continue
        cell, folded = record.cells[name], fold_name(name)
        if is_blank(cell) or isinstance(cell, int | float) or folded in _accounted_for(record):
            continue
        if not (is_named_so or any(_PROSE_OR_CODE.search(text[:200]) for text in _texts(cell))):
            continue
        sent = "\n".join(map(turn_text, request.messages or [{"content": request.prompt}]))
        if any(text not in sent for text in _texts(cell)):
            yield name


@lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...]) -> list[tuple[str, bool]]:
    """The columns that may be part of the question, and whether the name alone says so."""
    folded = {name: fold_name(name)[:100] for name in names}
    if "test_list" in names:  # in MBPP, `code` is the solution
        folded.pop("code", None)
    metadata = (find_layout(names) or Layout).metadata
    return [
        (name, is_named_so)
        for name, plain in folded.items()
        if (is_named_so := bool(_QUESTION_PART.fullmatch(plain)))
        or not (re.fullmatch(metadata, plain) or _SOMETHING_ELSE.search(plain))
    ]


def _accounted_for(record: Record) -> set[str]:
    """The columns that were read, and those of roles that the user turned off."""
    used = (name for names in record.used.values() for name in names)
    off = (role for role in ROLES if record.is_off(role))
    names = [
        *used,
        *record.filled_in,
        *(name for role in off for group in ROLES[role] for name in group),
    ]
    if "images" in record.used:
        names += ROLES["images"][-1]  # such as `image_path`, which names the image that was sent
    # A dot may reach inside a column, or be part of its name, as in `A.`
    return {part for name in map(fold_name, names) for part in (name, name.partition(".")[0])}


def _texts(cell: object) -> Iterator[str]:
    """A cell's texts. "nan" is how pandas writes a missing one."""
    texts = (as_text(item).strip() for item in as_list(cell))
    return (text for text in texts if text != "nan")
