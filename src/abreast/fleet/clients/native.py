"""A server of the builtin engine, as a Model."""

import base64
import copy
from collections.abc import AsyncGenerator, Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from abreast import blocking
from abreast.errors import AbreastError, ReplicaError
from abreast.fleet.clients.http import HttpClient
from abreast.fleet.clients.limits import ReplyLimit
from abreast.fleet.clients.socket import StreamSocket, check_identity
from abreast.model import Chunk, ModelInfo, Request
from abreast.wire import native
from abreast.wire.failures import UNFINISHED, Refusal, error_for


class NativeClient:
    """Every stream shares one WebSocket. If that breaks they all fail, and the next reopens it.

    Without `websocket`, as behind a proxy that passes none, each stream is a POST of its own.
    """

    def __init__(self, http: HttpClient, info: ModelInfo, websocket: bool = True) -> None:
        self.http, self._websocket = http, websocket
        self._socket: StreamSocket | None = None
        self.set_info(info)

    def set_info(self, info: ModelInfo) -> None:
        """Expect this description from the server's later connections."""
        self._info, self._identity = info, native.identity(info)

    async def info(self) -> ModelInfo:
        return self._info

    def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        return blocking.emitted(partial(self.answer, request))

    def answer(
        self, request: Request, emit: Callable[[Chunk], object]
    ) -> Coroutine[Any, Any, None]:
        """Call `emit` with each chunk of the reply. This costs less than a stream."""
        packed = native.pack_request(request)
        limit = ReplyLimit.for_request(request.sampling, len(packed), self._info.context)
        tokens_left = request.sampling.max_tokens - len(request.generated)

        def emit_within_limits(chunk: Chunk) -> None:
            nonlocal tokens_left
            items = len(chunk.logprobs) + len(chunk.prompt_logprobs or ())
            limit.take(len(chunk.text) + items + len(chunk.prompt_token_ids or ()), 1)
            tokens_left -= len(chunk.token_ids)
            if tokens_left < 0:
                raise Refusal("the server's reply does not end: it is past max_tokens", 502)
            emit(chunk)

        if not self._websocket:
            return self._post(packed, copy.copy(limit), emit_within_limits)
        if self._socket is None or self._socket.ended:
            self._socket = StreamSocket(self.http, self._identity)
        return self._socket.answer(packed, emit_within_limits)

    async def tokenize(self, request: Request) -> list[int]:
        reply = await self.http.read(native.TOKENIZE_PATH, native.pack_request(request))
        return list(self._decode(reply, list[int]))

    async def counters(self) -> dict[str, int]:
        return dict(self._decode(await self.http.read(native.COUNTERS_PATH), dict[str, int]))

    async def aclose(self) -> None:
        if self._socket:
            await self._socket.aclose()
        await self.http.aclose()

    async def _post(
        self, packed: bytes, limit: ReplyLimit, emit: Callable[[Chunk], object]
    ) -> None:
        async with self.http.post(native.STREAM_PATH, packed) as response:
            if response.status in (404, 405):
                raise Refusal(
                    f"no WebSocket reaches {self.http.url}, and its abreast is too old to do "
                    "without one: upgrade it, or have the proxy pass WebSockets"
                )
            if response.status != 200:
                raise await self.http.error(response)
            check_identity(self.http, response.headers, self._identity)
            async for events in self.http.events(response, limit):
                for frame in (frame for event in events for frame in self._frames(event)):
                    if frame.chunk is None:
                        raise error_for(*frame.failure or (500, UNFINISHED))
                    emit(frame.chunk)
                    if frame.chunk.finish_reason:
                        return
        raise ReplicaError(UNFINISHED)

    def _frames(self, event: bytes) -> list[native.ReplyFrame]:
        try:
            return native.read_replies(self.http.mask.in_reply(base64.b64decode(event)))
        except (ValueError, RecursionError) as error:
            raise self._malformed(error) from None

    def _decode(self, reply: bytes, kind: Any) -> Any:
        try:
            return msgspec.json.decode(reply, type=kind)
        except ValueError as error:
            raise self._malformed(error) from None

    def _malformed(self, error: Exception) -> AbreastError:
        return ReplicaError(f"{self.http.url} sent a malformed reply: {error}")
