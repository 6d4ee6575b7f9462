"""The attempts at one Request, which the caller sees as one reply."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from abreast.capabilities import capabilities
from abreast.errors import ReplicaError
from abreast.fleet.state.request import RequestState
from abreast.fleet.supervision.admission import Admission
from abreast.fleet.supervision.replica import Replica
from abreast.model import Chunk, Request, TokenIds

_HEARTBEAT = Chunk()  # says only that a reply is advancing


class Attempts:
    """Passes each attempt's chunks to `emit`. A later attempt continues from their tokens."""

    # These describe the current attempt.
    _replica: Replica
    _sent: Request
    _last_tokens: float | None  # when tokens last arrived

    def __init__(
        self,
        request: Request,
        state: RequestState,
        admission: Admission,
        emit: Callable[[Chunk], object],
    ) -> None:
        self._request, self._state, self._admission, self._emit = request, state, admission, emit
        self._continues = capabilities(admission.info.engine).continues_replies
        self._generated = TokenIds()  # by these attempts
        self._finished = False

    async def run_on(self, replica: Replica) -> None:
        if self._finished:  # the last attempt was interrupted after its last chunk
            return
        request = self._request
        if self._generated:
            request = replace(request, generated=(*request.generated, *self._generated.tolist()))
        if self._admission.needs_fitting(replica.info):
            request = await self._admission.fit(request, replica.remote, replica.info)
        self._replica, self._sent, self._last_tokens = replica, request, None
        await replica.remote.answer(request, self._take)

    def _take(self, chunk: Chunk) -> None:
        if chunk.weight_version not in (None, self._replica.info.weight_version):
            raise ReplicaError(f"another client has updated the weights of {self._replica.url}")
        if chunk.finish_reason:
            self._finished, budget = True, self._sent.sampling.max_tokens
            if budget < self._request.sampling.max_tokens:
                chunk.reduced_max_tokens = budget
        elif chunk == _HEARTBEAT:
            self._state.note_progress()
            return
        if not self._continues:
            self._state.note_progress(delivered=not self._finished)
        elif chunk.token_ids:
            self._note_tokens(chunk.token_ids)
        chunk.replica = self._replica.index
        chunk.weight_version = self._admission.info.weight_version
        self._emit(chunk)

    def _note_tokens(self, tokens: list[int]) -> None:
        request, left = self._request, 0
        if not self._finished:
            self._generated.extend(tokens)
            left = request.sampling.max_tokens - len(request.generated) - len(self._generated)
        self._state.note_progress(tokens_left=left)
        before, self._last_tokens = self._last_tokens, time.monotonic()
        if before is not None:
            self._replica.load.note_speed((self._last_tokens - before) / len(tokens))
