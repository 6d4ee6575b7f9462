"""A run's score for each row, and which rows of two runs are the same question."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from abreast.file_hash import digest
from abreast.runs.comparison.table import Difference
from abreast.runs.folder.run import Run, results_by_row
from abreast.runs.folder.schema import StoredRow
from abreast.runs.results.paired import SIGNIFICANCE, paired_interval, sign_test

_RESPONSE_ROLES = ("response", "finish_reason")


@dataclass(slots=True)
class RowScore:
    position: int
    score: float | None  # the mean of its scored samples
    label: str | tuple[str, ...] | None
    keys: tuple[str | None, ...]  # two rows are the same question if any of these is equal


class ScoredRun:
    """A finished run in a comparison. `model` and `task` are its labels in the table."""

    def __init__(self, run: Run) -> None:
        self.run, self.record, self.summary = run, run.record, run.summary
        self.model = self.task = ""

    @cached_property
    def rows(self) -> list[RowScore]:
        replies = {
            name for role in _RESPONSE_ROLES for name in self.record.data.columns.get(role, ())
        }
        found = []
        for position, (row, results) in enumerate(results_by_row(self.run)):
            scores = [result.score for result in results if result.score is not None]
            mean = fmean(scores) if scores else None
            found.append(RowScore(position, mean, row.label, _keys(row, replies)))
        return found


def _keys(row: StoredRow, reply_columns: set[str]) -> tuple[str | None, ...]:
    """Hashes of the id with the prompt, the id with the source's cells, and the prompt alone.

    The second holds when a template changes the prompt, and the third when the rows are reordered.
    """
    asked = [row.request.messages or row.request.prompt, row.image_files]
    cells = {name: cell for name, cell in row.columns.items() if name not in reply_columns}
    has_prompt = bool(row.prompt or row.image_files)
    return (
        digest([str(row.id), row.prompt, row.image_files, None if has_prompt else row.label]),
        digest([str(row.id), cells, row.image_files]) if cells else None,
        digest(asked) if has_prompt else None,
    )


def same_rows(first: ScoredRun, other: ScoredRun) -> list[tuple[RowScore, RowScore]]:
    """The rows that both runs have, in the first one's order."""
    matches: dict[int, RowScore] = {}
    for kind in range(3):
        taken = {row.position for row in matches.values()}
        free = {row.keys[kind]: row for row in other.rows if row.position not in taken}
        free.pop(None, None)
        for row in first.rows:
            if row.position not in matches and row.keys[kind] in free:
                matches[row.position] = free.pop(row.keys[kind])
    return [(first.rows[position], matches[position]) for position in sorted(matches)]


def score_range(run: ScoredRun) -> tuple[float, float]:
    grader = run.record.grader
    return grader.score_range if grader else (0, 1)


def same_scale(first: ScoredRun, other: ScoredRun) -> bool:
    """Whether two runs' scores have the same range.

    An older folder records no range, so equal settings of one kind of judge count too.
    """
    a, b = first.record.grader, other.record.grader
    is_same_judge = bool(a and b and a.settings and (a.name, a.settings) == (b.name, b.settings))
    return is_same_judge or score_range(first) == score_range(other)


def difference(first: ScoredRun, other: ScoredRun) -> Difference | None:
    """None if the runs share no scored row, or their scores cannot be subtracted."""
    low, high = score_range(first)
    if first.summary.pairwise or other.summary.pairwise or not same_scale(first, other):
        return None
    pairs = [(a.score, b.score) for a, b in same_rows(first, other)]
    scores = [(a, b) for a, b in pairs if a is not None and b is not None]
    if not scores:
        return None
    changes = [b - a for a, b in scores]
    is_on_scale = all(low <= score <= high for pair in scores for score in pair)
    interval = paired_interval(changes, high - low if is_on_scale else None)
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    p_value = sign_test(better, worse)
    agrees = interval[0] > 0 if better > worse else interval[1] < 0
    return Difference(
        score=fmean(changes),
        interval=interval,
        rows=len(changes),
        better=better,
        worse=worse,
        p_value=p_value,
        real=p_value < SIGNIFICANCE and agrees,
    )
