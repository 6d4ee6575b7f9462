"""The WebSocket that all streams to one builtin server share (`wire/native.py`)."""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohttp

from abreast.errors import AbreastError, ReplicaError
from abreast.fleet.clients.http import QUERY_SECONDS, HttpClient
from abreast.model import Chunk
from abreast.wire import native
from abreast.wire.failures import Busy, error_for

_PING_SECONDS = 5.0


async def websocket_works(http: HttpClient) -> bool:
    """Whether a WebSocket gets through. Some proxies pass its handshake, and nothing after it."""
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(_PING_SECONDS):
            url = http.url + native.STREAM_PATH
            async with http.session.ws_connect(url, autoping=False) as socket:
                await socket.ping()
                return (await socket.receive()).type is aiohttp.WSMsgType.PONG
    return False


def check_identity(http: HttpClient, headers: Mapping[str, str], expected: str) -> None:
    """Raise if another model answers than the one that the server described when we connected."""
    if headers.get(native.IDENTITY_HEADER, expected) != expected:
        raise ReplicaError(f"{http.url} now serves another model")


class _Stream(NamedTuple):
    emit: Callable[[Chunk], object]
    ended: asyncio.Future[None]


class StreamSocket:
    """One connection. Its reader passes each chunk straight to its stream's `emit`."""

    def __init__(self, http: HttpClient, identity: str) -> None:
        self._http, self._identity = http, identity
        self._numbers = itertools.count()
        self._outbox = native.Outbox()
        self._streams: dict[int, _Stream] = {}
        self._loop = asyncio.get_running_loop()
        self.ended = False
        self._task = asyncio.create_task(self._run())

    async def answer(self, packed: bytes, emit: Callable[[Chunk], object]) -> None:
        """Send a request, and wait for its last chunk. If `emit` raises, so does this."""
        number, ended = next(self._numbers), self._loop.create_future()
        self._streams[number] = _Stream(emit, ended)
        self._outbox.put(native.RequestFrame(number, packed))
        del packed  # a copy of every image, which would otherwise stay until the reply ends
        try:
            await ended
        except BaseException:
            self._outbox.put(native.RequestFrame(number))
            raise
        finally:
            del self._streams[number]

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        problem: AbreastError = ReplicaError(f"{self._http.url} closed the connection")
        socket = None
        try:
            with self._http.errors():
                socket = await self._connect()
                check_identity(self._http, socket._response.headers, self._identity)
                await self._exchange(socket)
        except AbreastError as error:
            problem = error
        finally:
            self.ended = True
            for _, ended in self._streams.values():
                if not ended.done():
                    ended.set_exception(copy.copy(problem))
            if socket:
                with contextlib.suppress(TimeoutError):  # a frozen server does not reply
                    async with asyncio.timeout(0.1):
                        await socket.close()

    async def _connect(self) -> aiohttp.ClientWebSocketResponse:
        url = self._http.url + native.STREAM_PATH
        try:
            async with asyncio.timeout(3 * QUERY_SECONDS):
                return await self._http.session.ws_connect(url, max_msg_size=native.MAX_REPLY_BYTES)
        except aiohttp.WSServerHandshakeError as error:
            if error.status == 503:
                raise Busy(f"{self._http.url} is loading or shutting down") from None
            raise

    async def _exchange(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        sender = asyncio.create_task(self._outbox.deliver(socket.send_bytes))
        try:
            while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                self._route(native.read_replies(self._http.mask.in_reply(message.data)))
        except (ValueError, RecursionError) as error:
            raise ReplicaError(f"{self._http.url} sent a malformed message: {error}") from None
        finally:
            sender.cancel()

    def _route(self, frames: list[native.ReplyFrame]) -> None:
        for frame in frames:
            stream = self._streams.get(frame.stream)
            if stream and not stream.ended.done():
                try:
                    self._deliver(frame, stream)
                except Exception as error:  # it ends this stream, and no other
                    stream.ended.set_exception(error)

    def _deliver(self, frame: native.ReplyFrame, stream: _Stream) -> None:
        if (chunk := frame.chunk) is None:
            status, message = frame.failure or (500, "the server sent an empty frame")
            raise error_for(status, self._http.mask.in_text(message)[:2000])
        self._http.progress += bool(chunk.token_ids or chunk.finish_reason)
        stream.emit(chunk)
        if chunk.finish_reason:
            stream.ended.set_result(None)
