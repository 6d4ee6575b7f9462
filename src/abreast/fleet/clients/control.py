"""Tells one server to load other weights, to sleep or to wake."""

import contextlib
from typing import Any

import msgspec

from abreast.errors import RequestError, UsageError
from abreast.fleet.clients.connect import RemoteModel, describe_again
from abreast.fleet.clients.native import NativeClient
from abreast.fleet.engines.dialect import Calls
from abreast.fleet.launch.checkpoint import find_files
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.weights import Weights
from abreast.model import ModelInfo
from abreast.wire import control
from abreast.wire.failures import Refusal

_SECONDS = 1800.0  # unless a start timeout is given. A watchdog ends the wait for a frozen server.


class NoRoute(UsageError):
    """The server cannot make this change while it runs."""


class Control:
    """Each method raises UsageError if the server refuses, and ReplicaError if it fails.

    `settings` are those that the server was launched with, and `key` is a builtin replica's.
    """

    def __init__(self, remote: RemoteModel, settings: FleetSettings, key: str | None) -> None:
        self._remote, self._settings, self._key = remote, settings, key or ""
        self.is_abreast = isinstance(remote, NativeClient) or remote.is_gateway
        self._is_replica = isinstance(remote, NativeClient) and remote.http.launched

    async def load(self, weights: Weights, folder: str, info: ModelInfo) -> ModelInfo:
        """Load the weights from the server's path for them. Returns its `info` as it is then."""
        remote = self._remote
        await self._post(self._calls_to_load(weights, folder))
        if isinstance(remote, NativeClient):
            remote.set_info(info := await describe_again(remote, self._settings))
        elif not remote.http.launched:
            info = await describe_again(remote, self._settings)
        return weights.as_loaded_by(info) if remote.http.launched else info

    async def sleep(self) -> None:
        await self._post(self._own("sleep") if self._is_replica else [(control.SLEEP_PATH, {})])

    async def wake(self) -> None:
        await self._post(self._own("wake") if self._is_replica else [(control.WAKE_PATH, {})])

    def _calls_to_load(self, weights: Weights, folder: str) -> Calls:
        if self._is_replica and weights.is_adapter:
            base = weights.base or self._settings.served_name
            return self._own("load", model=base, lora=folder)
        if self._is_replica:
            return self._own("load", model=folder, fingerprint=weights.fingerprint.alias)
        if isinstance(self._remote, NativeClient) or self._remote.is_gateway:
            return [(control.UPDATE_PATH, control.FromDisk(folder, weights.version))]
        files = find_files(self._settings) if self._remote.http.launched else None
        if weights.is_adapter or self._settings.lora or (files and files.adapters):
            raise NoRoute(f"{self._remote.dialect.name} cannot change its adapter while it runs")
        return self._remote.dialect.calls_to_load(folder, str(weights.version))

    def _own(self, action: Any, **arguments: str | None) -> Calls:
        return [(control.REPLICA_PATH, control.Command(self._key, action, **arguments))]

    async def _post(self, calls: Calls) -> None:
        """A server may lack any route but the first."""
        first, *others = calls
        await self._call(*first)
        for call in others:
            with contextlib.suppress(NoRoute):
                await self._call(*call)

    async def _call(self, path: str, body: object) -> None:
        http, seconds = self._remote.http, self._settings.start_timeout or _SECONDS
        try:
            await http.read(path, msgspec.json.encode(body), seconds=seconds)
        except RequestError as error:
            if isinstance(error, Refusal) and error.status in (404, 405):
                raise NoRoute(f"{http.url} has no route {path}") from None
            raise UsageError(str(error)) from None
