r"""Finds LaTeX boxes: `\boxed{}` and `\fbox{}`."""

import re

from abreast.graders.answers.mention import Place

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\b\s*")
_FLAT = re.compile(r"\{([^{}\\]*+)\}")  # as most boxes are
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"(?:[^\s$\\]|\\(?![)\]]))+")  # LaTeX allows \boxed 5


def boxes(text: str) -> list[Place]:
    """The outermost boxes, in order. One that is never closed ends where the next begins."""
    found, position, is_balanced = [], 0, True
    while opening := _BOX.search(text, position):
        box = _read(text, opening, len(text)) if is_balanced else None
        if box is None or box.content is None:
            is_balanced = False  # searching to the end for each box would take quadratic time
            following = _BOX.search(text, opening.end())
            box = _read(text, opening, following.start() if following else len(text))
        position = box.end
        found.append(box)
    return found


def last_box(text: str) -> str | None:
    r"""The inside of the last \boxed{}. None if there is none, or if the last is not closed."""
    if "\\" not in text:
        return None
    openings = list(_BOX.finditer(text))
    return _read(text, openings[-1], len(text)).content if openings else None


def _read(text: str, opening: re.Match[str], limit: int) -> Place:
    start, inside, depth = opening.start(), opening.end(), 0
    if flat := _FLAT.match(text, inside, limit):
        return Place(start, flat.end(), flat[1].strip())
    if not text.startswith("{", inside):
        word = _UNBRACED.match(text, inside, limit)
        return Place(start, word.end(), word[0]) if word else Place(start, inside, None)
    for brace in _BRACE.finditer(text, inside, limit):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return Place(start, brace.end(), text[inside + 1 : brace.start()].strip())
    return Place(start, limit, None)
