"""Compares two sides: whether the gap in score is real, which side is off, and why."""

from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, get_args

from abreast.diff import thresholds
from abreast.diff.causes import settings, stops
from abreast.diff.causes.drift import explain_drift
from abreast.diff.causes.prompt_ids import PromptChecker, PromptPair, against_each_other
from abreast.diff.gap import measure_gap, row_scores
from abreast.diff.refereeing.margins import RefereedReply, summarize
from abreast.diff.refereeing.run import KINDS, RefereeResults, run_referee
from abreast.diff.result import Cause, Diff, Finding, RefereeSummary, SideSummary, Verdict
from abreast.diff.sides import SamplePair, Side, answered
from abreast.errors import RequestError
from abreast.plurals import counted

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

_FARTHER = 3  # if both sides are off, one is blamed when its mean margin is this many times larger


class Comparison:
    """Runs every check on two paired sides, and holds the result as `diff`.

    `referee` is the loaded referee, or the reason why there is none. It reads up to `rows` rows.
    """

    def __init__(self, a: Side, b: Side, referee: "Referee | str", rows: int) -> None:
        self.a, self.b, self.pairs = a, b, answered(a, b)
        self.refereed: RefereeResults | None = None
        self._notes: list[str] = []
        if not self.pairs:
            self._referee = RefereeSummary(problem=_why_no_pairs(a, b))
        elif isinstance(referee, str):
            self._referee = RefereeSummary(problem=referee)
        else:
            self.refereed = run_referee(referee, self.pairs, a.controls + b.controls, rows)
            self._referee = self._describe(self.refereed)
        self.diff = self._conclude(self._findings())

    def _findings(self) -> list[Finding]:
        swapped = [(b, a) for a, b in self.pairs]
        findings = [*settings.differing_requests(self.pairs), *self._prompt_findings()]
        findings += [*stops.check_replies("A", self.pairs), *stops.check_replies("B", swapped)]
        weights = settings.differing_weights(self.a.run, self.b.run)
        if self.refereed and not self._referee.problem:
            # A side that is not greedy always has wide margins, so they are no further evidence.
            not_greedy = {found.side for found in findings if found.advice == stops.DEFAULTS_ADVICE}
            drifts = self._drift_findings(self.refereed)
            for finding in drifts:
                finding.evidence += [weights] if weights and finding.cause == "model" else []
            return findings + [finding for finding in drifts if finding.side not in not_greedy]
        findings += [*stops.check_endings("A", self.pairs), *stops.check_endings("B", swapped)]
        if weights and any(a.text != b.text for a, b in self.pairs):
            advice = "Load the same weights on both sides."
            findings.append(Finding(cause="model", side=None, evidence=[weights], advice=advice))
        if not findings and self._diverge_early():
            self._notes.append("The replies part ways sooner than rounding makes them.")
        return findings

    def _prompt_findings(self) -> list[Finding]:
        """Check each side's prompts against the referee's or, without one, against each other."""
        between, notes = against_each_other(self.pairs)
        if self.refereed is None or not self.refereed.prompts:
            self._notes += notes
            return between
        findings = []
        for side in (self.a, self.b):
            rows = [PromptPair(s, ids, len(ids)) for s, ids in self.refereed.prompts_of(side)]
            found, notes = PromptChecker(side.id, self.refereed.referee).check(rows)
            findings += found
            self._notes += notes
        if {finding.side for finding in findings} == {"A", "B"} and not between:
            why = " ".join(findings[0].evidence[:2])
            self._notes.append(f"The sides agree on their prompts, but not with the referee. {why}")
            return []
        return findings or between

    def _drift_findings(self, refereed: RefereeResults) -> list[Finding]:
        """Explain each side's wide margins. A fault that both share is only noted."""
        replies = [_on_own_prompts(refereed, side) for side in (self.a, self.b)]
        on_a, on_b = explain_drift("A", replies[0]), explain_drift("B", replies[1])
        if not (on_a and on_b and on_a.cause == on_b.cause):
            return [finding for finding in (on_a, on_b) if finding]
        self._notes.append(
            "Both sides lie far from the referee. They share a fault, or --referee should name "
            f"other weights. On A ({on_a.cause}): {' '.join(on_a.evidence[:2])}"
        )
        far_a, far_b = (summarize(rows).mean for rows in replies)
        if max(far_a, far_b) > _FARTHER * min(far_a, far_b):
            return [on_a if far_a > far_b else on_b]
        return [on_a, on_b] if self._diverge_early() else []

    def _diverge_early(self) -> bool:
        greedy = [(a, b.text) for a, b in self.pairs if a.is_greedy and b.is_greedy]
        return thresholds.diverge_early(greedy)

    def _describe(self, refereed: RefereeResults) -> RefereeSummary:
        summary = RefereeSummary(
            model=refereed.referee.name,
            dtype=refereed.referee.dtype,
            rows=refereed.rows,
            noise=refereed.noise,
            near_tie={kind: thresholds.NEAR_TIE * noise for kind, noise in refereed.noise.items()},
        )
        if refereed.problems:
            rows, first = counted(len(refereed.problems), "row"), refereed.problems[0]
            self._notes.append(f"The referee could not read {rows}, such as {first}")
        if not any(sample.is_greedy for pair in self.pairs for sample in pair):
            summary.problem = "margins apply to greedy runs, and these were sampled or constrained"
            if any(sample.result.option_logprobs for pair in self.pairs for sample in pair):
                summary.problem = "margins apply to generated replies, not to picks by likelihood"
        elif not refereed.replies:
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
            samples=len(self.a.samples),
            differing=differing,
            gap=measure_gap(scores),
            settings=settings.differing_settings(self.a.run, self.b.run),
            referee=self._referee,
            notes=self._notes + _failures(self.a) + _failures(self.b) + _regraded(self.pairs),
        )

    def _verdict(self, differing: int, a: SideSummary, b: SideSummary) -> Verdict:
        both = zip(self.a.samples, self.b.samples, strict=True)
        if not self.pairs or any(x.failed != y.failed for x, y in both):
            return "failures"
        if not differing:
            return "same"
        is_sound = all(s.margins and not any(m.is_off for m in s.margins.values()) for s in (a, b))
        return "rounding" if is_sound else "undecided"

    def _summarize(self, side: Side) -> SideSummary:
        replies = self.refereed.replies_of(side) if self.refereed else []
        kinds = {kind: [r for r in replies if r.sample.kind == kind] for kind in KINDS}
        return SideSummary(
            name=side.name,
            run=str(side.run.path),
            cut=sum(sample.result.finish_reason == "length" for sample in side.samples),
            failed=sum(sample.failed for sample in side.samples),
            margins={kind: summarize(rows) for kind, rows in kinds.items() if rows},
        )


def _on_own_prompts(refereed: RefereeResults, side: Side) -> list[RefereedReply]:
    """A side's margins, measured again on its own prompt wherever that is not the referee's.

    A wrong prompt moves every margin, which would hide a second fault.
    """
    replies = []
    for reply in refereed.replies_of(side):
        sample = reply.sample
        if not PromptPair(sample, reply.prompt, len(reply.prompt)).differs:
            replies.append(reply)
        elif sample.prompt_ids:
            with suppress(RequestError):  # it has other image tokens, or another vocabulary
                again = reply.remeasure(prompt=sample.prompt_ids)
                replies += [again] if again else []
    return replies


def _failures(side: Side) -> list[str]:
    failed = [sample.result for sample in side.samples if sample.failed]
    count = f"{len(failed):,} of {len(side.samples):,} samples"
    return [f"{side.id} failed on {count}, such as row {one.id}: {one.error}" for one in failed[:1]]


def _why_no_pairs(a: Side, b: Side) -> str:
    failed = [side.id for side in (a, b) if all(sample.failed for sample in side.samples)]
    return f"every sample failed on {' and '.join(failed) or 'one side or the other'}"


def _regraded(pairs: list[SamplePair]) -> list[str]:
    """A note if equal replies got different scores."""
    scores = [(a.result.score, b.result.score) for a, b in pairs if a.text == b.text]
    count = sum(a != b for a, b in scores if None not in (a, b))
    replies = counted(count, "equal reply has", "equal replies have")
    message = f"{replies} different scores, so the labels or the graders differ."
    return [message] if count else []
