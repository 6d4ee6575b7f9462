"""The three questions in turn: is the gap real, which side is off, and why."""

from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, get_args

from abreast.diff import limits, prompts, recorded, stops
from abreast.diff.drift import explain_drift
from abreast.diff.gap import measure_gap, row_scores
from abreast.diff.hearing import KINDS, Hearing, hear
from abreast.diff.reading import Reading, read, summarize
from abreast.diff.result import Cause, Diff, Finding, RefereeSummary, SideSummary, Verdict
from abreast.diff.sides import Pair, Side, answered
from abreast.errors import RequestError

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

_FURTHER = 3  # times as far from the referee as the other side, when both are off


class Comparison:
    """Of two sides that are paired up. `referee` is the loaded one, or why there is none."""

    def __init__(self, a: Side, b: Side, referee: "Referee | str", rows: int) -> None:
        self.a, self.b, self.pairs = a, b, answered(a, b)
        self.hearing: Hearing | None = None
        self._notes: list[str] = []
        if isinstance(referee, str):
            self._referee = RefereeSummary(problem=referee)
        else:
            self.hearing = hear(referee, self.pairs, a.controls + b.controls, rows)
            self._referee = self._describe(self.hearing)
        self.diff = self._conclude(self._findings())

    def _findings(self) -> list[Finding]:
        turned = [(b, a) for a, b in self.pairs]
        findings = [*recorded.differing_requests(self.pairs), *self._prompt_findings()]
        findings += [*stops.check_replies("A", self.pairs), *stops.check_replies("B", turned)]
        weights = recorded.differing_weights(self.a.run, self.b.run)
        if self.hearing and not self._referee.problem:
            # A side that samples drifts everywhere, which says nothing more.
            settled = {finding.side for finding in findings if finding.advice == stops.DEFAULTS}
            drifts = self._drift_findings(self.hearing)
            for finding in drifts:
                finding.evidence += [weights] if weights and finding.cause == "model" else []
            return findings + [finding for finding in drifts if finding.side not in settled]
        findings += [*stops.check_endings("A", self.pairs), *stops.check_endings("B", turned)]
        if weights and any(a.text != b.text for a, b in self.pairs):
            advice = "Load the same weights on both sides."
            findings.append(Finding(cause="model", side=None, evidence=[weights], advice=advice))
        if not findings and self._part_early():
            self._notes.append("The replies part ways sooner than rounding makes them.")
        return findings

    def _prompt_findings(self) -> list[Finding]:
        between, notes = prompts.against_each_other(self.pairs)
        if self.hearing is None or not self.hearing.prompts:
            self._notes += notes
            return between
        findings = []
        for side in (self.a, self.b):
            known = self.hearing.prompts_of(side)
            found, notes = prompts.against_referee(side.letter, known, self.hearing.referee)
            findings += found
            self._notes += notes
        if {finding.side for finding in findings} == {"A", "B"} and not between:
            said = " ".join(findings[0].evidence[:2])
            self._notes.append(
                f"The sides agree on their prompts, but not with the referee. {said}"
            )
            return []
        return findings or between

    def _drift_findings(self, hearing: Hearing) -> list[Finding]:
        readings = [_on_own_prompts(hearing, side) for side in (self.a, self.b)]
        on_a, on_b = (
            explain_drift(side.letter, rows, hearing.referee)
            for side, rows in zip((self.a, self.b), readings, strict=True)
        )
        if not (on_a and on_b and on_a.cause == on_b.cause):
            return [finding for finding in (on_a, on_b) if finding]
        self._notes.append(
            "Both sides lie far from the referee. They share a fault, or --referee should name "
            f"other weights. On A ({on_a.cause}): {' '.join(on_a.evidence[:2])}"
        )
        far_a, far_b = (summarize(rows).mean for rows in readings)
        if max(far_a, far_b) > _FURTHER * min(far_a, far_b):
            return [on_a if far_a > far_b else on_b]
        return [on_a, on_b] if self._part_early() else []

    def _part_early(self) -> bool:
        return limits.part_early((a, b.text) for a, b in self.pairs if a.is_greedy and b.is_greedy)

    def _describe(self, hearing: Hearing) -> RefereeSummary:
        summary = RefereeSummary(
            model=hearing.referee.name,
            dtype=hearing.referee.dtype,
            rows=hearing.rows,
            noise=hearing.noise,
            near_tie={kind: limits.NEAR_TIE * noise for kind, noise in hearing.noise.items()},
        )
        if hearing.problems:
            count, first = len(hearing.problems), hearing.problems[0]
            self._notes.append(f"The referee could not read {count} rows, such as {first}")
        if not any(answer.is_greedy for pair in self.pairs for answer in pair):
            summary.problem = "margins apply to greedy runs, and these were sampled or constrained"
        elif not hearing.readings:
            summary.problem = "there is no reply that it could read"
        return summary

    def _conclude(self, findings: list[Finding]) -> Diff:
        scores = row_scores(self.pairs)
        a, b = self._summarize(self.a), self._summarize(self.b)
        if scores:
            a.score, b.score = map(fmean, zip(*scores.values(), strict=True))
        differing = sum(x.text != y.text for x, y in self.pairs)
        return Diff(
            causes=[c for c in get_args(Cause) if any(c == found.cause for found in findings)],
            off=sorted({finding.side for finding in findings if finding.side}),
            verdict="fault" if findings else self._verdict(differing, a, b),
            findings=findings,
            a=a,
            b=b,
            samples=len(self.a.answers),
            differing=differing,
            gap=measure_gap(scores),
            settings=recorded.differing_settings(self.a.run, self.b.run),
            referee=self._referee,
            notes=self._notes + _failures(self.a) + _failures(self.b) + _regraded(self.pairs),
        )

    def _verdict(self, differing: int, a: SideSummary, b: SideSummary) -> Verdict:
        both = zip(self.a.answers, self.b.answers, strict=True)
        if not self.pairs or any(x.failed != y.failed for x, y in both):
            return "failures"
        if not differing:
            return "same"
        is_sound = all(s.margins and not any(m.is_off for m in s.margins.values()) for s in (a, b))
        return "rounding" if is_sound else "undecided"

    def _summarize(self, side: Side) -> SideSummary:
        readings = self.hearing.readings_of(side) if self.hearing else []
        kinds = {kind: [r for r in readings if r.answer.kind == kind] for kind in KINDS}
        return SideSummary(
            name=side.name,
            run=str(side.run.path),
            cut=sum(answer.result.finish_reason == "length" for answer in side.answers),
            failed=sum(answer.failed for answer in side.answers),
            margins={kind: summarize(rows) for kind, rows in kinds.items() if rows},
        )


def _on_own_prompts(hearing: Hearing, side: Side) -> list[Reading]:
    """A wrong prompt moves every margin. Read on the side's own, they show a second fault."""
    readings = []
    for reading in hearing.readings_of(side):
        answer = reading.answer
        if not prompts.Prompted(answer, reading.prompt, len(reading.prompt)).differs:
            readings.append(reading)
        elif answer.prompt_ids:
            with suppress(RequestError):  # it has other image tokens, or another vocabulary
                again = read(hearing.referee, answer, reading.near_tie, prompt=answer.prompt_ids)
                readings += [again] if again else []
    return readings


def _failures(side: Side) -> list[str]:
    failed = [answer.result for answer in side.answers if answer.failed]
    return [f"{side.letter} failed on row {first.id}: {first.error}" for first in failed[:1]]


def _regraded(pairs: list[Pair]) -> list[str]:
    scores = [(a.result.score, b.result.score) for a, b in pairs if a.text == b.text]
    count = sum(a != b for a, b in scores if None not in (a, b))
    said = f"{count:,} equal replies have different scores, so the labels or the graders differ."
    return [said] if count else []
