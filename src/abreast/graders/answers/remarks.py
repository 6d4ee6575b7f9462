"""Finds where a reply's answer in bold is followed only by remarks, such as a check or a note."""

import re
from collections.abc import Iterator

from abreast.graders.answers.wording import CORRECTION, SENTENCE_BREAK

_MAX_CHARS = 600
_REMARK = re.compile(
    r"\n\n[*_#> ]*+(?i:notes?|(?:quick |sanity )?check(?:ing)?|verif\w+|explanation|breakdown"
    r"|(?:to|let's|we can) (?:double-)?(?:check|verify|confirm)"
    r"|here(?:'s| is) (?:why|how|the break))"
    r"|(?<=[.!*])\s++[*_]?\((?=[A-Z][^\n]*\)[.*_]*$)"
)
_GOES_ON = re.compile(r"\b(?:so|thus|therefore|hence|leav\w+)\b|\S\n\n[^-]", re.IGNORECASE)
_BOLD_AFTER_WORDS = re.compile(r"\*\*(?<=[a-z] ..)[^*:\n]{1,30}\*\*(?!:)")
_WORKS_ON = re.compile(
    r"[=\n]|\b(?:He|She|They|We|Then|After|Now|Next|Finally|(?:Alt|T)ogether|Overall"
    r"|In (?:all|total)|left|remain\w*|gives|makes|means|brings)\b"
)


def remark_starts(text: str) -> Iterator[int]:
    """The positions from which the rest of a reply may be only remarks.

    They follow a word such as "Check", or the sentence that has the reply's only bold text.
    """
    if "**" not in text:
        return
    for remark in _REMARK.finditer(text, max(0, len(text) - _MAX_CHARS)):
        if not _goes_on(text[remark.end() :].replace(":**\n\n", " ").replace(":\n\n", " ")):
            yield remark.start()
    bold = _BOLD_AFTER_WORDS.search(text) if text.count("**") == 2 else None
    if bold and (end := SENTENCE_BREAK.search(text, bold.end())):
        rest = text[end.start() :]
        if not (_goes_on(rest) or _WORKS_ON.search(rest)):
            yield end.start()


def _goes_on(text: str) -> bool:
    """Whether the words conclude or correct something, or begin another paragraph."""
    return bool(_GOES_ON.search(text) or CORRECTION.search(text))
