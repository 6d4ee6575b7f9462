"""The application, and its life from listening to draining."""

import asyncio
import contextlib
import hmac
import logging
import os
import time
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from abreast.errors import UsageError
from abreast.fleet.settings import server_url
from abreast.server import admin, inference, native
from abreast.server.metrics import Metrics
from abreast.server.service import SERVICE, Service, error_response, log_unexpected
from abreast.server.settings import ServerSettings, is_loopback
from abreast.wire.failures import Refusal

log = logging.getLogger(__name__)


def build_app(service: Service) -> web.Application:
    metrics = Metrics(service)
    app = web.Application(middlewares=[_guard(service.settings, metrics)])
    app[SERVICE] = service
    service.extend(app, metrics.registry)
    app.add_routes([*inference.routes, *native.routes, *admin.routes])
    app.router.add_get("/metrics", metrics.page)
    return app


@contextlib.asynccontextmanager
async def listening(service: Service) -> AsyncIterator[str]:
    """Serve inside the block, and give the address. Until `service.load()`, the answer is 503."""
    runner = web.AppRunner(
        build_app(service),
        handler_cancellation=True,  # a client that leaves cancels its work
        access_log=None,
        shutdown_timeout=0.25,
        read_bufsize=1 << 20,
    )
    await runner.setup()
    host, port = service.settings.host, service.settings.port
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise UsageError(f"cannot listen on {host}:{port}: {cause}") from None
        yield server_url(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


async def drain(service: Service) -> bool:
    """Refuse new work, and wait for what is under way. False if some of it had to be dropped."""
    service.draining = True
    if service.samples:
        log.info("finishing %d samples before stopping", service.samples)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(service.settings.drain_timeout):
            while service.samples:
                await asyncio.sleep(0.05)
    return not service.samples


def _guard(settings: ServerSettings, metrics: Metrics) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, status = time.perf_counter(), 499
        try:
            response = await _respond(request, handler, settings)
            status = response.status
            return response
        finally:
            if request.method == "POST" and request.match_info.http_exception is None:
                metrics.observe(request.path, status, time.perf_counter() - started)

    return guard


async def _respond(
    http: web.Request, handler: Handler, settings: ServerSettings
) -> web.StreamResponse:
    try:
        _authorize(http, settings)
        return await handler(http)
    except web.HTTPClientError as error:
        message = f"{error.reason}: {http.method} {http.raw_path:.200}"
        return error_response(Refusal(message, error.status))
    except ConnectionResetError:
        return web.Response(status=499)
    except Exception as error:
        log_unexpected(error)
        return error_response(error)


def _authorize(http: web.Request, settings: ServerSettings) -> None:
    if settings.api_key and http.path != "/health":
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        same = hmac.compare_digest(os.fsencode(key.strip()), os.fsencode(settings.api_key))
        if not same or scheme.lower() != "bearer":
            raise Refusal("the API key is wrong or missing: send `Authorization: Bearer KEY`", 401)
    elif not settings.no_auth and "Origin" in http.headers:
        # Any web page can make its visitor's browser call a loopback port.
        with contextlib.suppress(ValueError):
            if is_loopback(urlsplit(http.headers["Origin"]).hostname or ""):
                return
        raise Refusal("web pages may call this server only with --api-key or --no-auth", 403)
