"""The graders that only compare text: `choice` and `exact`."""

import re
import unicodedata
from collections.abc import Callable, Iterator

from abreast.graders.answers import final_text, last_box, statements, undecorated
from abreast.graders.grader import NO_ANSWER, NO_LABEL, Score
from abreast.row import LETTERS, Response, Row

USUAL_LETTERS = LETTERS[:10]  # when the choices are part of the prompt's text

# Possessive, because a model that is stuck may write thousands of these marks in a row.
_LEAD = r"""(?:[\s*_$:`"'“‘]|\\\(|\\text\w*\{|(?i:option|choice|letter|therefore|thus)\b,?)*+"""  # noqa: RUF001
# A capital counts unless it begins a word or a phrase, as in "A tall tree" or "I think".
_LETTER = re.compile(
    _LEAD + r"(?:[(\[] ?(?P<enclosed>[A-Za-z]) ?[)\]]|(?P<small>[a-z])(?=\)|\W*$)"
    r"|(?![AI] (?!because|since|as\b|is\b|and\b|or\b)[a-z])"
    r"(?P<capital>[A-Z])(?!(?!选?项)\w|-|['’]\w))"  # noqa: RUF001
)
_ANOTHER = re.compile(
    r"""[*$ )`"']*(?:,|/|or|and|、)[ *$(`"']*([A-Z])(?!'?\w)(?! (?!or\b|and\b)[a-z])"""
)
_PICK = re.compile(
    r"(?i:\b(?:correct|best|right) (?:option|choice|one)\W{0,3}(?:is)?|\bI (?:choose|pick|select))"
    r"|(?=(?:[Oo]ption |[Cc]hoice |\()?\b[A-Z]\W{0,3} is (?:the )?(?:correct|right|best|answer)\b)"
)
_LISTED = re.compile(r"^[ \t*(-]*([A-Z])[.):]", re.MULTILINE)
_REMARK = re.compile(r"\W*(\w+,? )?[A-Z]\W{0,2} [a-z=]")  # "B is too small" picks nothing


class RuleGrader:
    """A rule that is quick enough to run in place."""

    fingerprint = None  # grading again costs nothing
    slots = 1

    def __init__(self, name: str, rule: Callable[[Row, Response], Score]) -> None:
        self.name, self._rule = name, rule

    async def grade(self, row: Row, response: Response) -> Score:
        return self._rule(row, response) if row.labels else NO_LABEL

    async def aclose(self) -> None:
        pass


def exact(row: Row, response: Response) -> Score:
    text = final_text(response)
    labels = {_plain(last_box(label) or label) for label in row.labels}
    answer = text if _plain(text) in labels else last_box(text) or [*statements(text), text][0]
    if not answer:
        return NO_ANSWER
    return Score(float(_plain(answer) in labels), answer, canonical=_plain(answer))


def choice(row: Row, response: Response) -> Score:
    letters = LETTERS[: len(row.choices)] or USUAL_LETTERS
    labels = [label.strip("(). ").upper() for label in row.labels]
    if not all(len(label) == 1 and label in letters for label in labels):
        return Score(None, reason=f"the label is not a letter from A to {letters[-1]}")
    for candidate in _candidates(response):
        named = _named_choices(candidate, row.choices, letters)
        if len(named) == 1:
            return Score(float(named[0] in labels), named[0])
        if named:
            return Score(0.0, reason="more than one choice was named", unparsed=True)
    return NO_ANSWER


def _candidates(response: Response) -> Iterator[str]:
    """The places where a choice may be stated, the most deliberate first."""
    text = final_text(response)
    if box := last_box(text):
        yield box
    yield from statements(text)
    for pick in reversed(list(_PICK.finditer(text))):
        yield text[pick.end() : pick.end() + 200]
    lines = text.splitlines()
    lists_choices = len(set(_LISTED.findall(text))) > 1
    ending = [] if response.cut else lines[-1:]  # where work broke off, it chose nothing
    for line in ending + lines[:1]:
        is_bare = len(line.strip("*()[]. ")) == 1
        is_remark = _REMARK.match(line) and not _LISTED.match(line)
        if is_bare or not (lists_choices or is_remark):
            yield line


def _named_choices(text: str, choices: tuple[str, ...], letters: str) -> list[str]:
    spelled = [x for x, c in zip(letters, choices, strict=False) if _plain(c) == _plain(text)]
    match = _LETTER.match(text)
    letter = match[match.lastgroup or 0].upper() if match else "?"
    if match is None or letter not in letters or (spelled and len(undecorated(text)) > 3):
        return spelled
    other = _ANOTHER.match(text, match.end())
    return [letter, other[1]] if other and other[1] in letters else [letter]


def _plain(text: str) -> str:
    bare = undecorated(unicodedata.normalize("NFKC", text)).strip("\"'“”")
    return " ".join(bare.casefold().split()).removesuffix(".") or text.strip()
