"""The offline page of a comparison. It has no script, and its template escapes every text."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from abreast.model import Chunk
from abreast.runs.comparison import formats
from abreast.runs.comparison.scores import RowScore, ScoredRun, same_rows, score_range
from abreast.runs.comparison.table import Cell, Table
from abreast.runs.folder.files import output_file
from abreast.runs.folder.run import results_by_row
from abreast.runs.folder.schema import REPORT, Result, StoredRow
from abreast.runs.results.display import (
    PAGES,
    clipped,
    shown_calls,
    shown_prompt,
    split_reasoning,
    thumbnails,
)
from abreast.runs.results.outcomes import is_cut
from abreast.runs.results.wording import number

_FLIPS_SHOWN = 100  # in each direction, for each run
_MAX_CHARS = 6000


@dataclass
class _Flips:
    """The rows on which a run scored higher than the first model, or those with lower scores."""

    cell: Cell
    direction: str
    count: int
    shown: list[dict[str, Any]] = field(default_factory=list)


def write_page(path: Path, table: Table, tasks: dict[str, list[ScoredRun]]) -> None:
    def link(cell: Cell) -> str:
        report = os.path.relpath(Path(cell.run, REPORT).resolve(), path.parent.resolve())
        return "./" + quote(os.fsencode(report))

    flips = (
        found
        for base, *others in tasks.values()
        for run in others
        if (cell := table.cell(run.model, run.task)) and cell.difference
        for found in _flips(cell, base, run)
    )
    plots = [_plot(table, task, runs) for task, runs in tasks.items()]
    page = PAGES.get_template("comparison.html").generate(
        table=table, formats=formats, link=link, plots=plots, flips=flips
    )
    with output_file(path, [run.run.path for runs in tasks.values() for run in runs]) as file:
        file.writelines(piece.encode(errors="replace") for piece in page)


def _plot(table: Table, task: str, runs: list[ScoredRun]) -> dict[str, Any]:
    """Each model's score and interval on a task, as percentages of the width of the axis."""
    cells = [cell for cell in table.cells if cell.task == task]
    values = [end for cell in cells for end in cell.interval or [cell.score]]
    values += score_range(runs[0])
    low, high = min(values), max(values)
    bars = []
    for cell in cells:
        points = (cell.score, *(cell.interval or [cell.score] * 2))
        bars.append((cell, *(round(100 * (x - low) / (high - low or 1), 2) for x in points)))
    in_percent = all(cell.is_percent for cell in cells)
    ticks = [number(low + (high - low) * step / 4, in_percent) for step in range(5)]
    return {"task": task, "bars": bars, "ticks": [tick.replace(".0%", "%") for tick in ticks]}


def _flips(cell: Cell, base: ScoredRun, run: ScoredRun) -> list[_Flips]:
    """The rows that changed most, with a reply from each run."""
    pairs = [(a, b) for a, b in same_rows(base, run) if _change(a, b)]
    pairs.sort(key=lambda pair: -abs(_change(*pair)))
    directions = {
        "better": [pair for pair in pairs if _change(*pair) > 0],
        "worse": [pair for pair in pairs if _change(*pair) < 0],
    }
    shown = [pair for changed in directions.values() for pair in changed[:_FLIPS_SHOWN]]
    before = _read(base, {a.position for a, _ in shown})
    after = _read(run, {b.position for _, b in shown})
    found = []
    for direction, changed in directions.items():
        found.append(flips := _Flips(cell, direction, len(changed)))
        for a, b in changed[:_FLIPS_SHOWN]:
            (row, old), (_, new) = before[a.position], after[b.position]
            sides = [_side(base, a, old, best=direction == "worse")]
            sides.append(_side(run, b, new, best=direction == "better"))
            flips.shown.append(
                {
                    "id": row.id,
                    "prompt": clipped(shown_prompt(row, base.run.record.task), _MAX_CHARS),
                    "label": clipped(" or ".join(row.labels), 200),
                    "images": dict(thumbnails(base.run, row.image_files, 320)).values(),
                    "sides": sides,
                }
            )
    return [flips for flips in found if flips.count]


def _change(before: RowScore, after: RowScore) -> float:
    return 0 if before.score is None or after.score is None else after.score - before.score


def _read(run: ScoredRun, positions: set[int]) -> dict[int, tuple[StoredRow, list[Result]]]:
    return {at: found for at, found in enumerate(results_by_row(run.run)) if at in positions}


def _side(run: ScoredRun, row: RowScore, results: list[Result], best: bool) -> dict[str, Any]:
    """Of a row's samples, the best one stands for the run that won and the worst for the other."""
    scored = [result for result in results if result.score is not None]
    result = (max if best else min)(scored, key=lambda result: result.score or 0)
    reasoning, text = split_reasoning(result.text)
    return {
        "model": run.model,
        "kind": "right" if best else "wrong",
        "score": f"{row.score:.3g}" + f", the mean of {len(scored)}" * (len(scored) > 1),
        "cut": is_cut(result),
        "answer": clipped(result.answer or "", 200),
        "reasoning": clipped(reasoning, _MAX_CHARS),
        "calls": clipped(
            "\n".join(shown_calls(Chunk(tool_calls=result.tool_calls).message())), _MAX_CHARS
        ),
        "text": clipped(text, _MAX_CHARS),
        "why": clipped(result.reason, _MAX_CHARS),
    }
