"""Builds the aiohttp application, and handles listening, authorization and shutdown."""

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

from abreast.errors import UsageError, os_cause
from abreast.fleet.settings import server_url
from abreast.plurals import counted
from abreast.server import admin, inference, native, weights
from abreast.server.metrics import Metrics
from abreast.server.service import SERVICE, Service, error_response, log_unexpected
from abreast.server.settings import ServerSettings, is_loopback
from abreast.wire.failures import Refusal

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for a client that disconnected


def build_app(service: Service) -> web.Application:
    metrics = Metrics(service)
    app = web.Application(middlewares=[_middleware(service.settings, metrics)])
    app[SERVICE] = service
    service.add_routes(app, metrics.registry)
    app.add_routes([*inference.routes, *native.routes, *admin.routes, *weights.routes])
    app.router.add_get("/metrics", metrics.page)
    return app


@contextlib.asynccontextmanager
async def listening(service: Service) -> AsyncIterator[str]:
    """Listen while the block runs, and yield the URL. Requests get 503 until `service.load()`."""
    runner = web.AppRunner(
        build_app(service),
        handler_cancellation=True,  # cancel a request when its client disconnects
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
            raise UsageError(f"cannot listen on {host}:{port}: {os_cause(error)}") from None
        yield server_url(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


async def drain(service: Service) -> bool:
    """Refuse new requests, and wait for the running ones. Returns False if the wait timed out."""
    service.draining = True
    if service.samples:
        log.info("finishing %s before stopping", counted(service.samples, "sample"))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(service.settings.drain_timeout):
            while service.samples:
                await asyncio.sleep(0.05)
    return not service.samples


def _middleware(settings: ServerSettings, metrics: Metrics) -> Middleware:
    """For every route: check the key, turn errors into JSON replies, and time each POST."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, response = time.perf_counter(), None
        try:
            _authorize(request, settings)
            response = await handler(request)
        except web.HTTPClientError as error:
            message = f"{error.reason}: {request.method} {request.raw_path:.200}"
            response = error_response(Refusal(message, error.status))
        except ConnectionResetError:
            response = web.Response(status=_CLIENT_LEFT)
        except Exception as error:
            log_unexpected(error)
            response = error_response(error)
        finally:
            status = _CLIENT_LEFT if response is None else response.status
            if request.method == "POST" and request.match_info.http_exception is None:
                metrics.seconds.labels(request.path, status).observe(time.perf_counter() - started)
        return response

    return middleware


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
