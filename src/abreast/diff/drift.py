"""Why a side's tokens lie far from the referee's: each stage is tried in turn."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from abreast.diff import limits, stops
from abreast.diff.guesses import explain, prompt_guesses, vision_guesses
from abreast.diff.reading import Penalties, Reading, summarize
from abreast.diff.result import Cause, Finding, Letter

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

_EAGER = (
    "Try eager mode (vLLM: --enforce-eager; SGLang: --disable-cuda-graph; builtin: "
    "--engine-arg graphs=false)"
)
_ADVICE: dict[Cause, str] = {
    "prompt": "Compare the engine's chat template and BOS handling with the model's own files.",
    "sampling": stops.DEFAULTS,
    "vision": f"{_EAGER}, then look at what resizes or converts images on the way.",
    "model": "Check the checkpoint, revision, adapter and quantization that it loaded. "
    f"{_EAGER}, and then another attention backend.",
}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_STRENGTHS = [n / 100 for n in (0, 2, 3, 5, 8, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100, 150, 200)]
_LEFT = 0.3  # of the wide margins, at most, under an explanation


def explain_drift(letter: Letter, readings: list[Reading], referee: "Referee") -> Finding | None:
    text, image = ([r for r in readings if r.answer.kind == kind] for kind in ("text", "image"))
    off = [rows for rows in (text, image) if summarize(rows).is_off]
    if not off and summarize(readings).is_off:
        off = [readings]
    drifting = [reading for rows in off for reading in rows]
    if ending := _odd_endings(letter, readings, referee):
        return ending
    if not drifting:
        return None
    cause, evidence = _stage(drifting, text, image, referee)
    return _finding(cause, letter, drifting, evidence, referee)


def _stage(
    drifting: list[Reading], text: list[Reading], image: list[Reading], referee: "Referee"
) -> tuple[Cause, list[str]]:
    if penalty := _hidden_penalty(drifting):
        return "sampling", [penalty]
    is_controlled = _text_is_sound(text, image)
    if not is_controlled and (guess := explain(referee, drifting, prompt_guesses(referee))):
        return "prompt", [guess]
    if not summarize(text).is_off and image:
        guess = explain(referee, image, vision_guesses(referee))
        control = summarize(text)
        said = f"Only image rows drift: text rows have {control.wide} in {control.tokens:,} tokens."
        if evidence := [said] * is_controlled + ([guess] if guess else []):
            return "vision", evidence
    evidence = ["No penalty and no usual fault of the prompt explains them."]
    if not text:
        evidence.append("Every row has an image, so the vision tower may be the part at fault.")
    if not any(reading.answer.repeat for reading in drifting):
        evidence.append("In a run folder, a hidden temperature looks the same: a live side tells.")
    return "model", evidence


def _text_is_sound(text: list[Reading], image: list[Reading]) -> bool:
    """Whether there is enough text to have shown a drift like the image rows', and it does not."""
    control, drift = summarize(text), summarize(image)
    expected = control.tokens * drift.wide / max(1, drift.tokens)
    return expected >= 3 and control.wide <= expected / 4 and not control.is_off


def _hidden_penalty(readings: list[Reading]) -> str | None:
    def left(penalties: Penalties) -> tuple[int, float]:
        margins = [(r.margins_with(penalties), r.near_tie) for r in readings]
        return sum(int((m > tie).sum()) for m, tie in margins), sum(m.sum() for m, _ in margins)

    asked = best = readings[0].asked
    for _ in range(2):  # the second round finds two penalties together
        best = min(_variations(best), key=lambda penalties: left(penalties)[1])
        if (remaining := left(best)[0]) <= summarize(readings).allowed:
            break
    wide = summarize(readings).wide
    if remaining > _LEFT * wide:
        return None
    changes = zip(_PENALTIES, best, asked, strict=True)
    found = " and ".join(f"{n} {new:g} (asked: {old:g})" for n, new, old in changes if new != old)
    return f"With {found}, {wide - remaining} of the {wide} are the referee's choice or a near-tie."


def _variations(penalties: Penalties) -> Iterator[Penalties]:
    repetition, presence, frequency = penalties
    yield penalties
    for strength in _STRENGTHS:
        yield 1 + strength, presence, frequency
        yield repetition, strength, frequency
        yield repetition, presence, strength


def _odd_endings(letter: Letter, readings: list[Reading], referee: "Referee") -> Finding | None:
    """Stop handling shows once in a reply, so it is counted by the row and not by the token."""
    early = [r for r in readings if r.wide and r.tokens[r.wide[0]] in referee.eos]
    late = [r for r in readings if not r.answer.sampling.ignore_eos and _runs_on(r)]
    others = [r for r in readings if r not in early and r not in late]
    if summarize(others).is_off:  # any drift moves some endings
        return None
    for odd, what in ((early, "end where the referee goes on"), (late, "go on past their end")):
        if len(odd) > 1 and limits.is_common(len(odd), len(readings)):
            said = f"{len(odd)} of {len(readings)} replies {what}."
            finding = _finding("sampling", letter, odd, [said], referee)
            finding.advice = stops.STOPS
            return finding
    return None


def _runs_on(reading: Reading) -> bool:
    first_wide = reading.wide[0] if reading.wide else len(reading.tokens) - 1
    if reading.ends.intersection(reading.tokens[:first_wide]):
        return True
    return bool(reading.wide) and reading.best(first_wide) in reading.ends


def _finding(
    cause: Cause, letter: Letter, readings: list[Reading], why: list[str], referee: "Referee"
) -> Finding:
    finding = Finding(cause=cause, side=letter, evidence=why, advice=_ADVICE[cause])
    shown = [(reading, position) for reading in readings for position in reading.wide[:1]]
    if not shown:
        finding.row = min(readings, key=lambda r: len(r.prompt) + len(r.tokens)).answer.row.id
        return finding
    # Not a borderline token, which another batch might tip the other way, nor a control.
    reading, position = min(
        shown,
        key=lambda at: (
            at[0].answer.is_control,
            at[0].margins[at[1]] < 2 * at[0].near_tie,
            len(at[0].prompt) + at[1],
        ),
    )
    margins, name = summarize(readings), referee.vocabulary.name
    finding.row, finding.tokens = reading.answer.row.id, position + 1
    finding.evidence = [
        f"{margins.wide:,} of {margins.tokens:,} tokens lie beyond a near-tie; rounding accounts "
        f"for {margins.allowed}.",
        *why,
        f"Row {finding.row}, token {position}: it chose {name(reading.tokens[position])!r}, "
        f"{reading.margins[position]:.2f} below the referee's {name(reading.best(position))!r}.",
    ]
    return finding
