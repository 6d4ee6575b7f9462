"""Did a side read the prompt that it should have? Its ids say so, or else their count."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abreast.diff import limits
from abreast.diff.guesses import prompt_guesses
from abreast.diff.result import Cause, Finding, Letter
from abreast.diff.sides import Answer, Pair, shared_length

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

_SHOWN = 8  # tokens, from the first that differs
_FEW = 8  # tokens by which two tokenizers may differ on one text
_ADVICE: dict[Cause, str] = {
    "prompt": "Compare the engine's chat template, default system prompt and BOS handling with "
    "the model's own files.",
    "vision": "Compare the engine's image options (size limits, splitting) with the model's "
    "processor, and look for anything that resizes or drops images on the way.",
}


@dataclass
class Prompted:
    """A side's prompt beside the one that it is held against: the referee's, or the other's."""

    answer: Answer
    ids: list[int] | None
    count: int

    @property
    def surplus(self) -> int:
        return (self.answer.prompt_tokens or self.count) - self.count

    @property
    def differs(self) -> bool:
        seen = self.answer.prompt_ids
        return seen != self.ids if seen and self.ids else self.surplus != 0


def against_referee(
    letter: Letter, prompts: dict[Answer, list[int]], referee: "Referee"
) -> tuple[list[Finding], list[str]]:
    rows = [Prompted(answer, ids, len(ids)) for answer, ids in prompts.items()]
    return _check(rows, letter, "the referee", referee)


def against_each_other(pairs: list[Pair]) -> tuple[list[Finding], list[str]]:
    rows = [
        Prompted(b, a.prompt_ids, a.prompt_tokens)
        for a, b in pairs
        if a.prompt_tokens and (a.row.request, a.kind) == (b.row.request, b.kind)
    ]
    findings, notes = _check(rows, "B", "A", None)
    for finding in findings:
        finding.side = None
    return findings, notes


def _check(
    rows: list[Prompted], letter: Letter, other: str, referee: "Referee | None"
) -> tuple[list[Finding], list[str]]:
    rows = [row for row in rows if row.answer.prompt_tokens]
    text, image = ([row for row in rows if row.answer.kind == k] for k in ("text", "image"))
    faulty: list[tuple[Cause, list[Prompted]]] = []
    if _is_fault(text, referee):
        faulty.append(("prompt", text))
    if _is_fault(image, referee):
        if _only_words_differ(image, text, referee):
            faulty = [("prompt", rows if faulty else image)]
        else:
            faulty.append(("vision", image))
    findings = [_finding(cause, among, letter, other, referee) for cause, among in faulty]
    odd = [row for row in rows if row.differs]
    if findings or not odd:
        return findings, []
    return [], [
        f"{letter} tokenizes {len(odd)} of {len(rows)} prompts a little differently from {other}, "
        f"as sound tokenizers do now and then. {_first_difference(odd[0], letter, other, referee)}"
    ]


def _is_fault(rows: list[Prompted], referee: "Referee | None") -> bool:
    differing = [row for row in rows if row.differs]
    if any(abs(row.surplus) > max(_FEW, row.count / 20) for row in differing):
        return True
    for row in differing:
        seen, ids = row.answer.prompt_ids, row.ids
        if referee and seen and ids and _names(seen, referee, "") != _names(ids, referee, ""):
            return True
    return bool(differing) and limits.is_common(len(differing), len(rows))


def _only_words_differ(
    image: list[Prompted], text: list[Prompted], referee: "Referee | None"
) -> bool:
    """Whether the image rows differ in their text, and have as many image tokens as they should."""
    token = referee.image_token if referee else None
    known = [(row.answer.prompt_ids, row.ids) for row in image if row.answer.prompt_ids and row.ids]
    if token is not None and known:
        return all(seen.count(token) == ids.count(token) for seen, ids in known)
    surplus = _usual_surplus(image)
    if surplus is None:
        return False
    if text:
        return surplus == _usual_surplus(text)
    # A template adds the same few tokens to every row. Images gain or lose them by the dozen.
    features = min(row.ids.count(token) if row.ids and token else 64 for row in image)
    return -features / 4 < surplus < features / 2


def _usual_surplus(rows: list[Prompted]) -> int | None:
    [(surplus, count)] = Counter(row.surplus for row in rows).most_common(1)
    return surplus if count >= 0.8 * len(rows) else None


def _finding(
    cause: Cause, rows: list[Prompted], letter: Letter, other: str, referee: "Referee | None"
) -> Finding:
    differing = [row for row in rows if row.differs]
    smallest = min(differing, key=lambda row: (not row.answer.prompt_ids, row.count))
    low, high = min(row.surplus for row in differing), max(row.surplus for row in differing)
    by = f"{low:+}" if low == high else f"{low:+} to {high:+}"
    kind = "image rows" if cause == "vision" else "rows"
    evidence = [
        f"{letter} reads another prompt than {other} in {len(differing)} of {len(rows)} {kind} "
        f"({by} tokens).",
        _first_difference(smallest, letter, other, referee),
    ]
    if referee and cause == "prompt" and not smallest.answer.prompt_ids:
        evidence += _likely_prompt(differing, letter, referee)
    row = smallest.answer.row.id
    return Finding(
        cause=cause, side=letter, evidence=evidence, advice=_ADVICE[cause], row=row, tokens=1
    )


def _first_difference(row: Prompted, letter: Letter, other: str, referee: "Referee | None") -> str:
    seen, ids, name = row.answer.prompt_ids, row.ids, row.answer.row.id
    if not (seen and ids):
        count = row.answer.prompt_tokens
        return f"Row {name} has {count} tokens on {letter}, and {row.count} on {other}."
    token = referee.image_token if referee else None
    if token is not None and seen.count(token) != ids.count(token):
        counts = f"{seen.count(token)} image tokens on {letter}, and {ids.count(token)} on {other}"
        return f"Row {name} has {counts}."
    return f"Row {name}, {_from_first(seen, ids, letter, other, referee)}"


def _from_first(
    seen: list[int], ids: list[int], letter: Letter, other: str, referee: "Referee | None"
) -> str:
    at = shared_length(seen, ids)
    start = max(0, at - 1)
    mine, theirs = (_names(tokens[start : at + _SHOWN], referee, "|") for tokens in (seen, ids))
    return f"from token {start}: {letter} has {mine!r} where {other} has {theirs!r}."


def _likely_prompt(rows: list[Prompted], letter: Letter, referee: "Referee") -> list[str]:
    """A run records only how many tokens a prompt had, but few faults give just that many."""
    requests = [(row, row.answer.request()) for row in rows[:3]]
    for guess in prompt_guesses(referee):
        tried = [(row, guess.prompt_ids(referee, request)) for row, request in requests]
        if all(ids and len(ids) == row.answer.prompt_tokens for row, ids in tried):
            row, ids = tried[0]
            where = _from_first(ids or [], row.ids or [], letter, "the referee", referee)
            return [f"The counts are those of a prompt {guess.words}. That would be, {where}"]
    return ["A run holds only the counts. Give this side's URL or engine to see its tokens."]


def _names(ids: list[int], referee: "Referee | None", between: str) -> str:
    size = referee.vocabulary_size if referee else 0
    return between.join(
        referee.vocabulary.name(token) if referee and 0 <= token < size else str(token)
        for token in ids
    )
