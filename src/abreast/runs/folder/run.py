"""`abreast.Run`: reading a run folder."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from abreast.errors import UsageError
from abreast.model import Request, with_sample_seed
from abreast.row import Response, Row
from abreast.runs.folder import schema
from abreast.runs.folder.files import reading
from abreast.runs.folder.rows import image_name, sent_request
from abreast.runs.folder.schema import FORMAT, Result, RunRecord, StoredRow, Summary

T = TypeVar("T")


class Run:
    """A run folder, as `evaluate` and `grade` return it. Files are read when first used.

    The folder holds everything needed to grade a sample again, or to rebuild its request.
    docs/run-folder.md describes its files and their fields.

    Args:
        path: The folder.

    Raises:
        UsageError: From any member, if its file is missing, damaged or of a newer format.
            An interrupted run has no summary or results until it is resumed or graded.

    Example:
        run = abreast.Run("runs/RUN")
        wrong = [result.id for result in run.results() if result.score == 0]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def record(self) -> RunRecord:
        """The settings, versions and fingerprints in run.json."""
        if not (self.path / schema.RECORD).exists():
            refuse_folder_of_runs(self.path)
        version = self._read(schema.RECORD, dict).get("format")
        if version != FORMAT:
            remedy = "upgrade abreast" if isinstance(version, int) else "it is not abreast's"
            raise UsageError(f"{self.path / schema.RECORD} has format {version!r}; {remedy}")
        return self._read(schema.RECORD, RunRecord)

    @cached_property
    def summary(self) -> Summary:
        """The score with its interval, and the counts of samples, from summary.json."""
        return self._read(schema.SUMMARY, Summary)

    @property
    def score(self) -> float | None:
        """The mean score over rows, or None if no sample was scored."""
        return self.summary.score

    def results(self) -> Iterator[Result]:
        """The reply and score of each sample of each row, in input order."""
        return self._read_lines(schema.RESULTS, Result)

    def rows(self) -> Iterator[Row]:
        """The rows that were asked, with their images."""
        return map(self.with_images, self.stored_rows())

    def request(self, row: Row, sample: int) -> Request:
        """The request that the model gets for one sample (counted from 0) of one of `rows()`."""
        return with_sample_seed(sent_request(row, self.record), row.id, sample)

    def stored_rows(self) -> Iterator[StoredRow]:
        """The rows of the latest command, without reading their images."""
        return islice(self.every_stored_row(), self.record.data.rows)

    def every_stored_row(self) -> Iterator[StoredRow]:
        """All of rows.jsonl, including rows past the latest `--limit`, whose replies are kept."""
        return self._read_lines(schema.ROWS, StoredRow)

    def with_images(self, stored: StoredRow) -> Row:
        """A stored row with its image files read in."""
        fields = asdict(stored)
        images = tuple(map(self.image, fields.pop("image_files")))
        if images:
            fields["request"] = replace(stored.request, images=images)
        if names := fields.pop("edited_files"):
            fields["responses"] = tuple(name and Response(image=self.image(name)) for name in names)
        return Row(**fields)

    def image(self, name: str) -> bytes:
        """A file of the images folder."""
        path = self.path / schema.IMAGES / Path(name).name
        with reading(path) as file:
            image = file.read()
        # A link may lead to any of the user's files, which must not reach a report or an export.
        if (path.is_symlink() or path.parent.is_symlink()) and image_name(image) != path.name:
            raise UsageError(f"{path} links to a file that is not this run's image")
        return image

    def _read(self, name: str, kind: type[T]) -> T:
        with reading(self.path / name) as file:
            return msgspec.json.decode(file.read(), type=kind)

    def _read_lines(self, name: str, kind: type[T]) -> Iterator[T]:
        with reading(self.path / name) as file:
            yield from map(msgspec.json.Decoder(kind).decode, file)


def refuse_folder_of_runs(folder: Path) -> None:
    """Raise UsageError if a folder, which was given as one run, has runs inside it."""
    for inner in sorted(folder.glob(f"*/{schema.RECORD}")):
        raise UsageError(f"{folder} holds runs but is not one; name one, such as {inner.parent}")


def results_by_row(run: Run) -> Iterator[tuple[StoredRow, list[Result]]]:
    """Each row of a finished run, with the results of its samples."""
    results, samples = run.results(), run.record.samples
    for row in run.stored_rows():
        of_row = list(islice(results, samples))
        if [result.id for result in of_row] != [row.id] * samples:
            raise UsageError(
                f"{run.path / schema.RESULTS} does not match the run's rows; "
                "`abreast grade` writes it again"
            )
        yield row, of_row
