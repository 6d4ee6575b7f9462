"""A summary in words, the same in the terminal and in the report."""

import re

from abreast.plurals import counted
from abreast.runs.folder.schema import Agreement, Estimate, Summary


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot control a terminal."""
    controls = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: repr(match[0])[1:-1], text)


def title(summary: Summary) -> str:
    return f"{summary.model} on {summary.task}" if summary.model else summary.task


def facts(summary: Summary) -> list[tuple[str, str]]:
    """The lines of the summary table."""
    s = summary
    lines = []
    if s.grader:
        lines += [(name, _agreement(a)) for name, a in s.pairwise.items()] or [("score", _score(s))]
        lines += [(name, _metric(e, s)) for name, e in s.metrics.items()]
        lines += [(f"pass@{k}", estimate(e, True)) for k, e in s.pass_at.items() if k > 1]
        lines += [("majority vote", estimate(s.majority, is_percent(s)))] if s.majority else []
        lines.append(("grader", s.grader + " (inferred from the labels)" * s.grader_inferred))
    right = f", {s.correct:,} right" if s.correct is not None and s.scored else ""
    lines.append(("samples", f"{s.samples:,} from {counted(s.rows, 'row')}{right}"))
    left_out = ", left out of the score" if s.grader else ""
    counts = [
        ("cut off", s.cut, "reached the token limit"),
        ("failed", s.failed, "got no reply" + left_out),
    ]
    if s.out_of_turns or s.turns > s.samples - s.failed:
        lines.append(
            ("episodes", f"{counted(s.turns, 'turn')}, {counted(s.tool_calls, 'tool call')}")
        )
        counts.append(("out of turns", s.out_of_turns, "were stopped by --max-turns"))
    elif s.turns:
        lines.append(("tool calls", f"{s.tool_calls:,}"))
    if s.grader:
        counts.insert(1, ("unparsed", s.unparsed, "gave no answer, counted as wrong"))
        counts.append(("unscored", s.unscored, "got no verdict" + left_out))
    lines += [(name, f"{n:,} of {s.samples:,} {what}" if n else "0") for name, n, what in counts]
    if s.completion_tokens:
        rate = f", {s.tokens_per_second:,.0f} output tokens/s" if s.tokens_per_second else ""
        rate += f", {s.tokens_per_step:.2f} a step" if s.tokens_per_step else ""
        lines.append(("tokens", f"{s.prompt_tokens:,} in, {s.completion_tokens:,} out{rate}"))
    if s.reused:
        lines.append(
            ("resumed", f"{counted(s.reused, 'sample')} reused, {s.generated:,} generated")
        )
    return lines


def remarks(summary: Summary) -> list[str]:
    """The warnings and first errors that are shown under the summary table."""
    lines = list(summary.notes)
    if summary.reduced_budget:
        lines.append(
            f"The output budget (max tokens) was reduced to fit the context for "
            f"{summary.reduced_budget:,} of {counted(summary.samples, 'sample')}."
        )
    if summary.score_if_missing_are_zero is not None and summary.scored < summary.samples:
        floor = number(summary.score_if_missing_are_zero, is_percent(summary))
        lines.append(f"With failed and unscored samples as zero, the score is {floor}.")
    return lines + summary.problems


def estimate(value: Estimate, in_percent: bool) -> str:
    text = number(value.score, in_percent)
    if value.stderr is None or value.interval is None:
        return text
    low, high = (number(end, in_percent) for end in value.interval)
    return f"{text} ± {number(value.stderr, in_percent)} (95% interval {low} to {high})"


def _score(s: Summary) -> str:
    if s.score is None:
        return "none: no sample was scored"
    score = Estimate(score=s.score, stderr=s.stderr, interval=s.interval, rows=s.rows)
    return estimate(score, is_percent(s))


def _metric(value: Estimate, summary: Summary) -> str:
    """A metric need not have the score's scale, nor come with every row."""
    is_proportion = all(0 <= end <= 1 for end in value.interval or [value.score])
    rows = f", on {counted(value.rows, 'row')}" if value.rows < summary.rows else ""
    return estimate(value, is_proportion and is_percent(summary)) + rows


def _agreement(agreement: Agreement) -> str:
    accuracy = "no accuracy" if agreement.accuracy is None else f"{agreement.accuracy:.1%} accuracy"
    left_out = f", {agreement.unscored:,} more left out as unscored" * bool(agreement.unscored)
    return f"{accuracy} on {agreement.pairs - agreement.unscored:,} pairs{left_out}"


def is_percent(summary: Summary) -> bool:
    """Whether the run's score is a share of right answers, and so is shown as a percentage."""
    return summary.correct is not None or bool(summary.pairwise)


def number(value: float, in_percent: bool) -> str:
    return f"{value:.1%}" if in_percent else f"{value:.4g}"
