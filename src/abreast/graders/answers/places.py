"""Finds the places that enclose an answer: boxes, `<answer>` elements and JSON fields."""

import re
from collections.abc import Iterator

from msgspec import Struct

from abreast.graders.answers.boxes import boxes
from abreast.graders.answers.mention import Place, Source
from abreast.graders.answers.normalize import normalize

_TAG = re.compile(r"<(/?)(?i:(?:final[_ ]?)?answer)>")
_OPENS_OBJECT = re.compile(r"""\{\s*+(?:\\?["']|[A-Za-z_]++ ?:)""")
_BRACE_OR_COLON = re.compile(r"""\\[\\{}]|\{|\}|:(?<=[Rr"'\s]:)\s{0,9}""")
_KEY = re.compile(
    r"""(?<![\w"'])["']?+(?:(?P<final>final)[_ ]?|correct[_ ]?"""
    r"""|(?P<other>alt(?:ernat(?:iv)?e)?|backup|other)[_ ]?)?answer["']?\s{0,9}$""",
    re.IGNORECASE,
)
_PLAIN_STRING = re.compile(r'"([^"\\\n]*+)"\s*+(?:\}|,\s*+"[\w ]++":)')
_BARE_VALUE = re.compile(r"""(?!["'\[{]|null\b|None\b)(?:[^,{}\n]|,(?=\d)|\{[^{}]*\})+""")
_COMPLETE_VALUE = re.compile(r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|[^"'\[,]+(?=,\s))""")
# JSON would read \frac as a form feed and "rac". Escapes that are meant as such are left alone.
_LATEX_BACKSLASH = re.compile(r"""(\\[\\"'/]|\\u[0-9a-fA-F]{4}|\\n(?!eq?\b|ot\b|u\b))|\\""")
_MAX_VALUE_CHARS = 500
_MAX_FIELDS = 3  # objects, and answers in each, that are read from the end


class _Field(Struct):
    """An answer in a JSON object."""

    value_start: int
    rank: int  # the lowest counts: the least nested, and among those a "final answer"
    is_second_guess: bool  # such as "alternative_answer"


def find_places(text: str, cut: bool) -> list[Place]:
    """The places in order, without those that lie inside another."""
    found = boxes(text) if "\\" in text else []
    enclosing = list(_tags(text, cut)) if "<" in text else []
    if "{" in text and _OPENS_OBJECT.search(text):
        enclosing += _json_fields(text, cut)
    if not (found and enclosing) and len(enclosing) < 2:
        return found or enclosing
    outermost: list[Place] = []
    for place in sorted(found + enclosing, key=lambda place: (place.start, -place.end)):
        if not outermost or place.start >= outermost[-1].end:
            outermost.append(place)
    return outermost


def _tags(text: str, cut: bool) -> Iterator[Place]:
    opening = None
    for tag in _TAG.finditer(text):
        if tag[1] and opening:
            yield Place(opening.start(), tag.end(), text[opening.end() : tag.start()], Source.TAG)
        opening = None if tag[1] else tag
    if opening and not cut:  # `</answer>` is often a stop string, which the reply then lacks
        yield Place(opening.start(), len(text), text[opening.end() :], Source.TAG)


def _json_fields(text: str, cut: bool) -> Iterator[Place]:
    """A place for each object with an answer."""
    depth = start = 0
    fields: list[_Field] = []
    objects = []
    for token in _BRACE_OR_COLON.finditer(text):
        if token[0] == "{":
            start, depth = start if depth else token.start(), depth + 1
        elif token[0] == "}" and depth:
            if not (depth := depth - 1) and fields:
                objects.append((start, token.end(), fields))
                fields = []
        elif depth and token[0][0] == ":" and (key := _answer_key(text, token.start())):
            fields.append(_Field(token.end(), 2 * depth - bool(key["final"]), bool(key["other"])))
    if fields and cut and not _COMPLETE_VALUE.match(text, fields[-1].value_start):
        yield Place(start, len(text), None, Source.JSON)
    elif fields:
        objects.append((start, len(text), fields))
    for start, end, fields in objects[-_MAX_FIELDS:]:
        yield Place(start, end, _answers(text, end, fields), Source.JSON)


def _answer_key(text: str, colon: int) -> re.Match[str] | None:
    """The key before a colon, if it is "answer" or the like, and not a word in some string."""
    if text.endswith(' "answer"', 0, colon):  # as most are spelled, which needs no search
        return _KEY.match(text, colon - len('"answer"'), colon)
    nearby = text[max(0, colon - 16) : colon].lower()
    key = _KEY.search(text, max(0, colon - 24), colon) if "answer" in nearby else None
    if key is None or key[0].rstrip()[-1] in "\"'":
        return key
    before = text[max(0, key.start() - 40) : key.start()].rstrip()
    return key if key[0].islower() and before.endswith(("{", '",', "',")) else None


def _answers(text: str, end: int, fields: list[_Field]) -> str:
    """The values of the best ranked fields and of any second guesses, with "or" between them."""
    if len(fields) == 1:
        start = fields[0].value_start
        return _value(text[start : min(end, start + _MAX_VALUE_CHARS)])
    best = min([field.rank for field in fields if not field.is_second_guess], default=0)
    starts = [field.value_start for field in fields if field.rank == best or field.is_second_guess]
    values = [_value(text[at : min(end, at + _MAX_VALUE_CHARS)]) for at in starts[-_MAX_FIELDS:]]
    return " or ".join(dict.fromkeys(filter(None, values)))


def _value(text: str) -> str:
    """The JSON value with which the text begins, as text. A number keeps its spelling."""
    if string := _PLAIN_STRING.match(text):  # nothing to repair, which is slow
        return normalize(string[1])
    if bare := _BARE_VALUE.match(text):
        return bare[0].strip()
    import json_repair

    escaped = _LATEX_BACKSLASH.sub(lambda match: match[1] or r"\\", text)
    try:
        parsed = json_repair.loads('{"value": ' + escaped)
    except (ValueError, RecursionError):
        return ""
    fields = parsed[0] if isinstance(parsed, list) and parsed else parsed
    value = fields.get("value") if isinstance(fields, dict) else None
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        value = value[0] if len(value) == 1 else f"[{', '.join(map(str, value))}]"
    # JSON can spell half of a surrogate pair, which no file or reply could then hold.
    return "" if value is None else normalize(str(value).encode(errors="replace").decode())
