"""A run's numbers. docs/evaluation.md says how each kind of sample enters them."""

import re
from collections import defaultdict
from functools import partial

from abreast.data.cells import as_text
from abreast.data.columns import ABSENT, cell_at
from abreast.runs.folder.schema import Estimate, ReplyEntry, RunRecord, StoredRow, Summary
from abreast.runs.results.metrics import NamedMetrics
from abreast.runs.results.outcomes import Outcome
from abreast.runs.results.pairwise import PairwiseAccuracy
from abreast.runs.results.stats import RunningMean, majority, pass_at
from abreast.tool_schemas import ERROR

_PROBLEMS_SHOWN = 3


class SummaryBuilder:
    """Builds a Summary from a run's rows, which are added one at a time."""

    def __init__(self, record: RunRecord) -> None:
        grader, samples = record.grader, record.samples
        self._summary = Summary(
            model=record.model,
            task=record.task["name"],
            grader=grader.name if grader else None,
            grader_inferred=bool(grader and grader.inferred),
            correct=0 if grader and not grader.model else None,  # a judge's 1 is not "right"
            notes=[*record.notes, *(grader.notes if grader else ())],
        )
        mean = partial(RunningMean, grader.score_range if grader else (0, 1))
        self._score, self._majority, self._metrics = mean(), mean(), NamedMetrics()
        self._pairs = PairwiseAccuracy() if record.task.get("pairwise") else None
        self._total = 0.0
        self._has_votes = False
        self._call_errors, self._first_call_error = 0, ""
        self._calls_in_text = 0
        self._asked_ks = record.task.get("pass_at", [])
        usual_ks = [min(2**power, samples) for power in range(samples.bit_length() + 1)]
        ks = {*self._asked_ks, *(usual_ks if samples > 1 else ())}
        self._pass_at = {k: RunningMean() for k in sorted(ks) if k > 0}
        self._by = {name: defaultdict[str, RunningMean](mean) for name in record.task["by"]}

    def add(self, row: StoredRow, outcomes: list[Outcome]) -> None:
        self._summary.rows += 1
        for outcome in outcomes:
            self._count(row, outcome)
            if outcome.reply.tool_calls:
                self._count_call_errors(row, outcome.reply)
            self._calls_in_text += bool(outcome.reply.turns) and "<tool_call>" in outcome.reply.text
        if self._pairs:
            self._pairs.add(row, outcomes[0].score)
        scores = [o.score.value for o in outcomes if o.score.value is not None]
        if not scores:
            return
        mean = sum(scores) / len(scores)
        self._total += sum(scores)
        self._score.add(mean)
        self._metrics.add(outcome.score for outcome in outcomes)
        for name, groups in self._by.items():
            cell = cell_at(row.columns, name)
            groups["" if cell is ABSENT else as_text(cell)].add(mean)
        for k, passes in self._pass_at.items():
            if k <= len(scores):
                passes.add(pass_at(k, len(scores), scores.count(1)))
        if len(outcomes) > 1:
            self._vote(outcomes)

    def _vote(self, outcomes: list[Outcome]) -> None:
        given = [outcome.score for outcome in outcomes if outcome.score.answer is not None]
        votes = [(s.canonical or s.answer or "", s.value) for s in given if s.value is not None]
        self._has_votes |= bool(votes)
        self._majority.add(majority(votes))

    def summary(self) -> Summary:
        summary = self._summary
        if score := self._score.estimate():
            summary.score, summary.stderr = score.score, score.stderr
            summary.interval = score.interval
            summary.score_if_missing_are_zero = self._total / summary.samples
        if summary.correct is not None:
            summary.pass_at = {k: e for k, mean in self._pass_at.items() if (e := mean.estimate())}
        elif self._asked_ks and summary.grader:
            summary.notes.append("There is no pass@k, which needs scores of right or wrong.")
        if self._call_errors:
            summary.notes.append(
                f"{self._call_errors:,} of {summary.tool_calls:,} tool calls gave the model an "
                f"error. The first, in {self._first_call_error}"
            )
        if self._calls_in_text:
            summary.notes.append(
                f"{self._calls_in_text:,} sample(s) ended with a <tool_call> that stayed text: "
                "it is malformed or cut off, or the server has no parser for tool calls."
            )
        summary.metrics = self._metrics.estimates()
        summary.majority = self._majority.estimate() if self._has_votes else None
        summary.by = {
            name: _sorted_estimates(groups) for name, groups in self._by.items() if groups
        }
        if self._pairs:
            self._pairs.fill_in(summary)
        return summary

    def _count(self, row: StoredRow, outcome: Outcome) -> None:
        summary, reply, value = self._summary, outcome.reply, outcome.score.value
        summary.samples += 1
        summary.scored += value is not None
        summary.cut += outcome.cut
        summary.unparsed += outcome.unparsed
        summary.failed += outcome.failed
        summary.unscored += outcome.unscored
        summary.grader_errors += outcome.grader_error is not None
        summary.reduced_budget += reply.reduced_max_tokens is not None
        summary.out_of_turns += reply.out_of_turns
        summary.turns += 0 if outcome.failed else len(reply.turns)
        summary.tool_calls += len(reply.tool_calls)
        summary.prompt_tokens += reply.prompt_tokens or 0
        summary.completion_tokens += reply.completion_tokens or 0
        if summary.correct is not None and value is not None:
            summary.correct = summary.correct + int(value) if value in (0, 1) else None
        if (outcome.unscored or outcome.failed) and len(summary.problems) < _PROBLEMS_SHOWN:
            summary.problems.append(f"row {row.id}: {outcome.reason}")

    def _count_call_errors(self, row: StoredRow, reply: ReplyEntry) -> None:
        """Count the calls that gave an error, or a broken tool would only lower the score."""
        made = {call.id for call in reply.tool_calls}
        for turn in reply.transcript or ():
            if turn.get("tool_call_id") in made and turn["content"].startswith(ERROR):
                self._call_errors += 1
                cause = turn["content"].removeprefix(ERROR).partition("\n")[0]
                self._first_call_error = self._first_call_error or f"row {row.id}: {cause:.200}"


def natural_order(name: str) -> str:
    """A key for sorting, by which "level 2" comes before "level 10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _sorted_estimates(groups: dict[str, RunningMean]) -> dict[str, Estimate]:
    order = sorted(groups, key=natural_order)
    return {name: estimate for name in order if (estimate := groups[name].estimate())}
