"""Finds the guesses that a reply lists under its answer, each alone on a line."""

import re

from abreast.graders.answers.mention import Mention

_WORD = r"[^\W_](?:[^\W_]|['-]){0,24}+"
_BARE_LINE = re.compile(
    r"""[ \t.*_"$]*+\n\s*+(?:[-*•] |\d\d?[.)] )?[*_"]{0,2}"""
    rf"(?P<value>{_WORD}(?: {_WORD}){{0,3}}+)"
    r"""[*_"]{0,2}(?P<stop>[.,;]?) *+(?=\n|\Z)"""
)
# A short line with one of these is a sentence, a heading or a courtesy.
_REMARK = re.compile(
    r"\b(?:i|it|this|that|you|we|is|are|was|has|of|in|on|because|thanks?|hope|cheers|regards|luck"
    r"|done|end|ok|okay|correct|sure|qed|answer|explanation|reason\w*|rationale|solution|why|notes?"
    r"|steps?|sources?|references?|evidence|details|facts|summary|confidence|question|user"
    r"|assistant)\b|[\u3040-\u9fff]{7}",  # and a sentence in a script without spaces
    re.IGNORECASE,
)


def guesses_below(text: str, start: int, end: int) -> list[Mention]:
    """The bare lines that directly follow `start`. One alone must end the reply, with no stop."""
    lines = []
    while (line := _BARE_LINE.match(text, start)) and line.end() <= end and _is_name(line["value"]):
        lines.append(line)
        start = line.end()
    if len(lines) == 1 and (start < len(text) or lines[0]["stop"]):
        return []
    return [Mention(*line.span("value"), (line["value"],)) for line in lines]


def _is_name(words: str) -> bool:
    """True for "Lyon", "New York" and "red fox", but not for "Largest city" or "Thank you"."""
    is_sentence_case = words[0].isupper() and words.rpartition(" ")[2][0].islower()
    return not is_sentence_case and not _REMARK.search(words)
