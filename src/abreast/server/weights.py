"""SGLang's routes for new weights and for sleep, as trainers such as slime call them."""

import asyncio
from typing import Any

from aiohttp import web

from abreast.fleet import Fleet
from abreast.server.admin import health
from abreast.server.bodies import read_record
from abreast.server.service import SERVICE, json_response
from abreast.wire import control
from abreast.wire.failures import Refusal

routes = web.RouteTableDef()
routes.get("/health_generate")(health)


@routes.get("/server_info")
@routes.get("/get_server_info")
@routes.get("/model_info")
@routes.get("/get_model_info")
@routes.get("/get_weight_version")
async def describe(http: web.Request) -> web.Response:
    info = http.app[SERVICE].ready_info()
    return json_response(
        {
            "model_path": info.name,
            "weight_version": str(info.weight_version or 0),
            "context_length": info.context,
            "max_running_requests": info.slots,
            "tp_size": 1,
        }
    )


@routes.post(control.UPDATE_PATH)
async def update(http: web.Request) -> web.Response:
    fleet = _fleet(http)
    asked = await read_record(http, control.FromDisk)
    try:
        version = await fleet.update_hashed(asked.model_path, asked.weight_version)
    finally:  # an update finishes even if its client leaves
        await asyncio.shield(http.app[SERVICE].load())
    return _done(f"the weights are now version {version}", num_paused_requests=0)


@routes.post("/pause_generation")
async def pause(http: web.Request) -> web.Response:
    await _fleet(http).pause_requests()
    return _done("no request is under way, and new ones wait")


@routes.post("/continue_generation")
async def resume(http: web.Request) -> web.Response:
    await _fleet(http).resume_requests()
    return _done("generation goes on")


@routes.get("/flush_cache")
@routes.post("/flush_cache")
async def flush_cache(http: web.Request) -> web.Response:
    _fleet(http)
    return _done("nothing was flushed: an update drops the caches itself")


@routes.post(control.SLEEP_PATH)
async def sleep(http: web.Request) -> web.Response:
    await _fleet(http).asleep()
    return _done("the replicas are asleep")


@routes.post(control.WAKE_PATH)
async def wake(http: web.Request) -> web.Response:
    await _fleet(http).awake()
    return _done("the replicas are awake")


def _fleet(http: web.Request) -> Fleet:
    service = http.app[SERVICE]
    if not (service.settings.allow_weight_updates and service.fleet):
        raise Refusal(f"{http.path} needs a server with a MODEL and --allow-weight-updates", 403)
    service.ready_info()
    return service.fleet


def _done(message: str, **more: Any) -> web.Response:
    return json_response({"success": True, "status": "ok", "message": message, **more})
