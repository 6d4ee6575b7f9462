"""The routes that generate and tokenize."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from aiohttp import web

from abreast import blocking
from abreast.capabilities import capabilities
from abreast.fleet import Fleet
from abreast.fleet.clients.relay import RelayRequest, RelayResponse
from abreast.limits import check_limit
from abreast.model import Chunk, Model, Request, check_limits, fold
from abreast.server import relay
from abreast.server.bodies import decode_object, read_bytes
from abreast.server.media import inline_media
from abreast.server.service import SERVICE, json_response, log_unexpected
from abreast.wire import sse
from abreast.wire.exchange import Exchange
from abreast.wire.failures import Refusal, error_body
from abreast.wire.fields import Fields, prompts_in, sample_count, samples
from abreast.wire.openai_requests import read_chat_with_tools, refuse_rest
from abreast.wire.openai_server import OpenAIExchange
from abreast.wire.sglang_server import SGLangExchange

routes = web.RouteTableDef()

_MAX_COPIES = 4  # a replica gets a copy of the body for each sample, up to this many largest bodies


@routes.post("/v1/chat/completions")
@routes.post("/v1/completions")
@routes.post("/generate")
async def generate(http: web.Request) -> web.StreamResponse:
    service = http.app[SERVICE]
    info = service.ready_info()
    engine = capabilities(info.engine)
    if service.fleet and not engine.native:
        raw, body = await relay.read_body(http)
        if http.path == "/generate" and not engine.generate_route:
            raise Refusal(f"{info.engine} has no /generate: use /v1/completions", 404)
        prompts, n = _count_samples(http.path, body)
        with service.admitted(prompts * n):
            call = relay.seeded_request(http.path, raw, body, info.name, prompts * n)
            return await _relay(http, service.fleet, call)
    body = decode_object(raw := await read_bytes(http))
    if body.get("model") not in (None, info.name):
        raise Refusal(f"there is no model {body['model']!r:.200} here, only {info.name}", 404)
    prompts, n = _count_samples(http.path, body)
    limit = _MAX_COPIES * service.settings.max_body_mb
    check_limit(f"the body times n={n}", len(raw) * n >> 20, "MB", limit)
    with service.admitted(prompts * n):
        await inline_media(body, service.settings)
        if http.path == "/generate":
            return await _answer(http, service.model, SGLangExchange(body))
        is_chat = http.path == "/v1/chat/completions"
        split = service.settings.reasoning_parser is not None
        return await _answer(http, service.model, OpenAIExchange(body, info.name, is_chat, split))


@routes.post("/tokenize")
async def tokenize(http: web.Request) -> web.StreamResponse:
    service = http.app[SERVICE]
    info = service.ready_info()
    if service.fleet and capabilities(info.engine).tokenize_route:
        raw, body = await relay.read_body(http)
        call = RelayRequest(path=http.path, body=raw, fields=body)
        return await _relay(http, service.fleet, call)
    body = decode_object(await read_bytes(http))
    await inline_media(body, service.settings)
    fields = Fields(body)
    text = fields.take("prompt", str, fields.take("content", str))  # llama-server's name for it
    request = read_chat_with_tools(fields) if text is None else Request(prompt=text)
    refuse_rest(fields, chat=text is None)
    check_limits(request)
    tokens = await service.model.tokenize(request)
    return json_response({"count": len(tokens), "max_model_len": info.context, "tokens": tokens})


def _count_samples(path: str, body: dict[str, Any]) -> tuple[int, int]:
    """How many prompts a body has, and how many samples of each it asks for."""
    fields = body.get("sampling_params") if path == "/generate" else body
    n = sample_count(fields.get("n") if isinstance(fields, dict) else None)
    return 1 if path == "/v1/chat/completions" else len(prompts_in(body)), n


async def _answer(http: web.Request, model: Model, exchange: Exchange) -> web.StreamResponse:
    """Generate every choice on a Model that takes Requests, and format the reply."""
    for prompt in exchange.prompts:
        check_limits(prompt)
    requests = [request for prompt in exchange.prompts for request in samples(prompt, exchange.n)]
    async with aclosing(_merge(model, requests)) as merged:
        if exchange.stream:
            return await _send_events(http, _events(exchange, merged))
        chunks: list[list[Chunk]] = [[] for _ in requests]
        async for choice, chunk in merged:
            chunks[choice].append(chunk)
    return json_response(exchange.reply([fold(reply) for reply in chunks]))


async def _merge(model: Model, requests: list[Request]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Yield all requests' chunks as they arrive, each with its index. An error cancels all."""
    arrivals: asyncio.Queue[tuple[int, Chunk] | asyncio.Task[None]] = asyncio.Queue()

    async def forward(choice: int, request: Request) -> None:
        async with aclosing(model.stream(request)) as stream:
            async for chunk in stream:
                arrivals.put_nowait((choice, chunk))

    tasks = {asyncio.create_task(forward(*pair)) for pair in enumerate(requests)}
    for task in tasks:
        task.add_done_callback(arrivals.put_nowait)
    try:
        while tasks:
            arrival = await arrivals.get()
            if isinstance(arrival, tuple):
                yield arrival
            else:
                tasks.remove(arrival)
                arrival.result()
    finally:
        for task in tasks:
            blocking.abandon(task)


async def _events(
    exchange: Exchange, merged: AsyncGenerator[tuple[int, Chunk], None]
) -> AsyncGenerator[bytes, None]:
    async for choice, chunk in merged:
        for event in exchange.events(choice, chunk):
            yield sse.event(event)
    for event in exchange.last_events():
        yield sse.event(event)


async def _relay(http: web.Request, fleet: Fleet, call: RelayRequest) -> web.StreamResponse:
    """Pass the call to an outside engine, and its reply back to the client."""

    async def produce(emit: Callable[[bytes | RelayResponse], object]) -> None:
        if reply := await fleet.relay(call, emit):
            emit(reply)

    if call.fields.get("stream"):
        return await _send_events(http, blocking.stream(produce))
    events: list[bytes] = []  # in case the engine streams although it was not asked to
    reply = await fleet.relay(call, events.append)
    if reply is None:
        reply = RelayResponse(200, sse.CONTENT_TYPE, b"".join([*events, sse.frame(sse.DONE)]))
    return _to_response(reply)


def _to_response(reply: RelayResponse) -> web.Response:
    return web.Response(body=reply.body, status=reply.status, content_type=reply.content_type)


async def _send_events(
    http: web.Request, events: AsyncGenerator[bytes | RelayResponse, None]
) -> web.StreamResponse:
    """Stream events. Headers wait for the first, so that an early error gets its own status."""
    async with aclosing(events):
        first = await anext(events, b"")
        if isinstance(first, RelayResponse):
            return _to_response(first)
        headers = {"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(http)
        await response.write(first)
        try:
            async for event in events:
                assert isinstance(event, bytes)
                await response.write(event)
        except ConnectionResetError:
            raise  # the client has left
        except Exception as error:
            log_unexpected(error)
            http.app[SERVICE].broken_streams += 1
            await response.write(sse.event(error_body(error)))
        await response.write_eof(sse.frame(sse.DONE))
        return response
