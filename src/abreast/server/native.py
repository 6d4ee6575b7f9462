"""The routes under /abreast/, which a Fleet uses on abreast's own servers (`wire/native.py`)."""

import asyncio
import base64
from contextlib import aclosing

import msgspec
from aiohttp import WSMsgType, web

from abreast.errors import RequestError
from abreast.model import Request, check_limits
from abreast.server.bodies import read_bytes
from abreast.server.media import check_pixels, find_media
from abreast.server.service import SERVICE, Service, json_response, log_unexpected
from abreast.wire import native, sse
from abreast.wire.failures import UNFINISHED, message_of, status_of

routes = web.RouteTableDef()

_KEEP_ALIVE_SECONDS = 15  # proxies drop a silent response, nginx after 60 s


@routes.get(native.STREAM_PATH)
async def streams(http: web.Request) -> web.WebSocketResponse:
    service = http.app[SERVICE]
    socket = web.WebSocketResponse(max_msg_size=native.MAX_REQUEST_BYTES, compress=False)
    socket.headers[native.IDENTITY_HEADER] = native.identity(service.ready_info())
    await socket.prepare(http)
    outbox = native.Outbox()
    sender = asyncio.create_task(outbox.deliver(socket.send_bytes))
    running: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, packed: bytes) -> None:
        await _answer(service, outbox, number, packed)
        del running[number]

    try:
        while (message := await socket.receive()).type is WSMsgType.BINARY:
            for frame in native.read_requests(message.data):
                if task := running.pop(frame.stream, None):
                    task.cancel()
                if frame.request is not None:
                    running[frame.stream] = asyncio.create_task(answer(frame.stream, frame.request))
    except msgspec.DecodeError as error:
        await socket.close(code=1007, message=str(error).encode()[:120])
    finally:
        for task in [sender, *running.values()]:
            task.cancel()
    return socket


@routes.post(native.STREAM_PATH)
async def one_stream(http: web.Request) -> web.StreamResponse:
    """One request without a WebSocket, for a client behind a proxy that passes none."""
    service, packed = http.app[SERVICE], await read_bytes(http)
    headers = {"Content-Type": sse.CONTENT_TYPE, "X-Accel-Buffering": "no"}
    headers[native.IDENTITY_HEADER] = native.identity(service.ready_info())
    response, outbox = web.StreamResponse(headers=headers), native.Outbox()
    await response.prepare(http)
    answering = asyncio.create_task(_answer(service, outbox, 0, packed))
    answering.add_done_callback(lambda _: outbox.close())
    sender = asyncio.create_task(
        outbox.deliver(lambda message: response.write(sse.frame(base64.b64encode(message))))
    )
    try:
        while not (await asyncio.wait([sender], timeout=_KEEP_ALIVE_SECONDS))[0]:
            await response.write(b": waiting\n\n")
    finally:
        answering.cancel()
        sender.cancel()
    return response


@routes.post(native.TOKENIZE_PATH)
async def tokenize(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    request = _read(service, await read_bytes(http))
    return json_response(await service.model.tokenize(request))


@routes.get(native.COUNTERS_PATH)
async def counters(http: web.Request) -> web.Response:
    return json_response(await http.app[SERVICE].model.counters())


async def _answer(service: Service, outbox: native.Outbox, number: int, packed: bytes) -> None:
    failure = (500, UNFINISHED)
    try:
        request = _read(service, packed)
        with service.admitted(1):
            async with aclosing(service.model.stream(request)) as stream:
                async for chunk in stream:
                    outbox.put(native.ReplyFrame(number, chunk))
                    if chunk.finish_reason:
                        return
    except Exception as error:  # report every error, or the client would wait for ever
        log_unexpected(error)
        failure = (status_of(error), message_of(error))
    outbox.put(native.ReplyFrame(number, None, failure))


def _read(service: Service, packed: bytes) -> Request:
    service.ready_info()
    if len(packed) > service.settings.max_body_mb << 20:
        raise RequestError(f"the request is over the limit of {service.settings.max_body_mb} MB")
    request = native.unpack_request(packed)
    check_limits(request)
    if request.messages and find_media({"messages": request.messages}):
        raise RequestError('an image part must be {"type": "image"}, with its bytes in images')
    for image in request.images:
        check_pixels(image)
    return request
