"""The sentences and tables of a comparison, shared by the terminal and the page."""

import json
from collections.abc import Iterator
from typing import Any

from abreast.diff.result import Diff, Finding, Gap
from abreast.plurals import counted

_IDS_SHOWN = 12


def headline(diff: Diff) -> str:
    if diff.findings:
        return "Cause: " + "; ".join(dict.fromkeys(map(title, diff.findings))) + "."
    return {
        "failures": "No cause found, but not every sample was answered on both sides.",
        "same": "The sides give the same replies.",
        "rounding": "Only rounding separates the sides.",
        "undecided": "No cause found, but the referee could not rule a fault out.",
    }[diff.verdict]


def title(finding: Finding) -> str:
    return finding.cause + (f", on side {finding.side}" if finding.side else "")


def gap_answer(diff: Diff) -> str:
    gap = diff.gap
    if gap is None:
        return "There are no scores to compare."
    if not (gap.better_on_a or gap.better_on_b):
        rows = "The one row has" if gap.rows == 1 else f"All {gap.rows:,} rows have"
        return f"No. {rows} the same score on both sides."
    low, high = (_difference(end, gap) for end in gap.interval)
    unit = " points" if gap.is_share else ""
    return (
        f"{'Yes.' if gap.real else 'No, it is within chance.'} B minus A is "
        f"{_difference(gap.difference, gap)}{unit} over {counted(gap.rows, 'row')} "
        f"(95% interval {low} to {high}; McNemar p = {gap.p_value:.2g})."
    )


def gap_table(diff: Diff) -> list[tuple[str, ...]]:
    a, b, gap = diff.a, diff.b, diff.gap
    rows: list[tuple[str, ...]] = [("", "A", "B")]
    if gap:
        rows.append(("score", *(format(s.score, ".1%" if gap.is_share else ".4g") for s in (a, b))))
        rows.append(("better rows", f"{len(gap.better_on_a):,}", f"{len(gap.better_on_b):,}"))
    rows += [("cut off", f"{a.cut:,}", f"{b.cut:,}"), ("failed", f"{a.failed:,}", f"{b.failed:,}")]
    return rows + [(name, *map(_value, values)) for name, values in diff.settings.items()]


def gap_remarks(diff: Diff) -> Iterator[str]:
    yield f"{diff.differing:,} of {diff.samples:,} replies differ in their text."
    flips = {"A": diff.gap.better_on_a, "B": diff.gap.better_on_b} if diff.gap else {}
    for side_id, ids in flips.items():
        more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
        if ids:
            yield f"Rows better on {side_id}: {', '.join(map(str, ids[:_IDS_SHOWN]))}{more}."


def referee_answer(diff: Diff) -> str:
    referee = diff.referee
    named = " and ".join(diff.off)
    if referee.problem:
        return f"{named + ', by other evidence. ' if named else ''}No margins: {referee.problem}."
    unnamed = "Not known" if diff.findings or diff.verdict == "undecided" else "Neither"
    ties = " and ".join(f"{tie:.2g} for {kind} rows" for kind, tie in referee.near_tie.items())
    return (
        f"{named or unnamed}. The referee, {referee.model} in {referee.dtype}, read "
        f"{counted(referee.rows, 'row')}. A token's margin is how far its logit lies below the "
        f"referee's choice, and it is wide above {ties}."
    )


def referee_table(diff: Diff) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (
            f"{side_id}, {kind} rows",
            f"{margins.tokens:,}" + " (from text)" * margins.retokenized,
            f"{margins.mean:.4f}",
            f"{margins.worst:.2f}",
            f"{margins.wide:,}",
            f"{margins.allowed:,}",
            "off" if margins.is_off else "",
        )
        for side_id, side in (("A", diff.a), ("B", diff.b))
        for kind, margins in side.margins.items()
    ]
    return rows and [("", "tokens", "mean margin", "worst", "wide", "allowed", ""), *rows]


def finding_lines(finding: Finding) -> list[str]:
    saved = [f"The smallest request that shows it: {finding.request}"] if finding.request else []
    return [*finding.evidence, f"Next: {finding.advice}", *saved]


def _difference(value: float, gap: Gap) -> str:
    return f"{100 * value:+.1f}" if gap.is_share else f"{value:+.3g}"


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if value in (None, "", {}, []):
        return "-"
    return text if len(text) <= 36 else text[:16] + "..." + text[-17:]
