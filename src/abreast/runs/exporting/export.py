"""`abreast.export`."""

import logging
import os
from pathlib import Path

from abreast.errors import UsageError
from abreast.runs.exporting.conversations import Conversations, Selection
from abreast.runs.exporting.formats import WRITERS
from abreast.runs.folder.files import output_file
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import SUMMARY

log = logging.getLogger(__name__)


def export(
    run: Run | str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    min_score: float | None = None,
    best: int | None = None,
    drop_cut: bool = False,
) -> int:
    """Write a finished run's prompts and replies as conversations to train on (docs/export.md).

    Args:
        run: A `Run`, or its folder.
        to: The file, whose name ends in .jsonl or .parquet.
        min_score: Keep only replies with at least this score.
        best: Keep only so many of each row's replies, with the highest scores.
        drop_cut: Leave out replies that ran out of tokens or turns.

    Returns:
        How many conversations were written.

    Raises:
        UsageError: The run is unfinished, no reply is left, or the file cannot be written.

    Example:
        >>> abreast.export("runs/RUN", "sft.jsonl", min_score=1, best=2)
    """
    run, path = run if isinstance(run, Run) else Run(run), Path(to).expanduser()
    selection = Selection(min_score, best, drop_cut)
    if (write := WRITERS.get(path.suffix.lower())) is None:
        raise UsageError(f"{path}: the file's name must end in {' or '.join(WRITERS)}")
    if run.record and not (run.path / SUMMARY).exists():  # `record` raises if it is not a run
        raise UsageError(f"{run.path} is unfinished: resume it, or grade it as it is")
    if selection.needs_scores and not run.summary.scored:
        raise UsageError(f"{run.path} has no scores to choose by: grade it first")
    conversations = Conversations(run, selection)
    with output_file(path, [run.path]) as file:
        write(file, conversations)
        if not conversations.endings:
            raise UsageError(f"none of the {run.summary.samples:,} samples is left to export")
    if failed := run.summary.failed:
        log.warning("%s failed samples have no reply, and were left out.", f"{failed:,}")
    if cut := conversations.endings["length"]:
        log.warning("%s of the replies were cut off. --drop-cut leaves them out.", f"{cut:,}")
    return conversations.endings.total()
