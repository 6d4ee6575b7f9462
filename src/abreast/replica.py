"""The process of a builtin replica, which serves one Engine over HTTP.

A fleet starts it as `python -m abreast.replica HOST PORT SETTINGS_JSON`.
"""

import asyncio
import faulthandler
import gc
import hmac
import os
import sys
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from prometheus_client import CollectorRegistry

from abreast.engine_settings import CONTROL_KEY, REPLICA_KEY, EngineSettings
from abreast.errors import AbreastError, UsageError
from abreast.grammar_trial import enlarge_stacks
from abreast.model import Model
from abreast.server.app import listening
from abreast.server.bodies import read_record
from abreast.server.service import Service, json_response
from abreast.server.settings import ServerSettings
from abreast.wire import control
from abreast.wire.failures import Refusal
from abreast.wire.native import MAX_REQUEST_BYTES


class ReplicaService(Service):
    """Adds the route by which a fleet has its Engine load weights, sleep and wake."""

    def add_routes(self, app: web.Application, registry: CollectorRegistry) -> None:
        app.router.add_post(control.REPLICA_PATH, self._control)

    async def _control(self, http: web.Request) -> web.Response:
        command = await read_record(http, control.Command)
        key = os.environ.get(CONTROL_KEY, "").encode()
        if not (key and hmac.compare_digest(command.key.encode(), key)):
            raise Refusal("only the fleet that launched this replica may change it", 403)
        engine: Any = self.model
        if command.action == "load":
            await engine.load_weights(command.model, command.lora, command.fingerprint)
            await self.load()
        else:
            await (engine.sleep() if command.action == "sleep" else engine.wake())
        return json_response({})


def main(host: str, port: str, settings: str) -> None:
    faulthandler.enable()
    enlarge_stacks()
    gc.disable()  # importing torch makes millions of live objects, which are slow to scan
    from abreast.engine import Engine

    gc.freeze()
    gc.enable()
    try:
        engine = Engine(msgspec.json.decode(settings, type=EngineSettings))
        gc.freeze()
        uvloop.run(_serve(engine, server_settings(host, port)))
    except AbreastError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def server_settings(host: str, port: str) -> ServerSettings:
    key = os.environ.get(REPLICA_KEY)
    return ServerSettings(
        host=host, port=int(port), api_key=key, max_body_mb=MAX_REQUEST_BYTES >> 20
    )


async def _serve(engine: Model, settings: ServerSettings) -> None:
    """Serve until a signal ends the process, or until `counters` raises because the engine died."""
    service = ReplicaService(engine, settings)
    await service.load()
    async with listening(service):
        while True:
            await engine.counters()
            await asyncio.sleep(0.25)


if __name__ == "__main__":
    main(*sys.argv[1:])
