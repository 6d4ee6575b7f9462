"""One sample of one row, as a Solver receives it."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from abreast.errors import ReplicaError
from abreast.fleet.fleet import answer
from abreast.model import Chunk, Model, Request, TokenIds, fold, with_sample_seed
from abreast.row import Row
from abreast.runs.folder.rows import sent_request
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import ReplyEntry, StoredRow
from abreast.runs.samples.progress import Progress
from abreast.runs.samples.window import Window

_FROM_THE_REPLY = {*Chunk.__struct_fields__} & {*ReplyEntry.__struct_fields__}


class LazyRow:
    """A row whose images are read and converted once, and only if a sample needs them."""

    def __init__(self, run: Run, position: int, stored: StoredRow) -> None:
        self._run, self.position, self.stored = run, position, stored
        self._conversion: asyncio.Future[Request] | None = None
        self._loaded: Row | None = None

    @property
    def loaded(self) -> Row:
        # Not a cached_property, which in Python 3.11 holds one lock for all rows.
        self._loaded = self._loaded or self._run.with_images(self.stored)
        return self._loaded

    async def request(self) -> Request:
        if not self.stored.image_files:
            return sent_request(self.stored, self._run.record)
        from abreast.images import in_image_thread

        self._conversion = self._conversion or asyncio.create_task(in_image_thread(self._convert))
        return await self._conversion

    def _convert(self) -> Request:
        row = self._run.with_images(self.stored)
        request = sent_request(row, self._run.record)
        if request.images == row.request.images:  # else it would hold each image in two forms
            self._loaded = row
        return request


@dataclass(slots=True)
class Sample:
    """Gives a sample's request, times its replies, and makes its journal entry."""

    row: LazyRow
    number: int  # among the samples of its row, from 0
    progress: Progress
    window: Window
    replica: int | None = None  # of its last reply
    started: float | None = None  # when its first reply began, in seconds since 1970
    ended: float | None = None  # when its last reply ended

    async def request(self) -> Request:
        """The row's request, with this sample's seed."""
        return with_sample_seed(await self.row.request(), self.row.stored.id, self.number)

    async def complete(self, model: Model, request: Request) -> Chunk:
        """The whole reply to a request. Its tokens and time are counted as this sample's."""
        chunks: list[Chunk] = []
        ids = TokenIds()  # of all chunks but a whole reply in one

        def collect(chunk: Chunk) -> None:
            self.progress.add_chunk(pending, chunk)
            if chunks or not chunk.finish_reason:
                ids.extend(chunk.token_ids)
                chunk = replace(chunk, token_ids=[])
            chunks.append(chunk)

        with self.progress.track(request.sampling.max_tokens) as pending:
            await answer(model, request, collect)
        reply = fold(chunks)
        reply.token_ids += ids.tolist()
        if reply.finish_reason is None:
            raise ReplicaError("the reply broke off with no finish reason")
        self.ended, self.replica = round(time.time(), 3), reply.replica
        self.started = self.started or round(self.ended - pending.seconds, 3)
        return reply

    def entry(self, reply: Chunk | None = None, error: str | None = None) -> ReplyEntry:
        """The journal entry for this sample's reply, or for the error that it failed with."""
        row = self.row
        entry = ReplyEntry(
            row=row.position,
            id=row.stored.id,
            sample=self.number,
            finish_reason="error",
            error=error,
            started=self.started,
            ended=self.ended,
        )
        for name in _FROM_THE_REPLY if reply else ():
            setattr(entry, name, getattr(reply, name))
        return entry
