"""From a fleet's settings to its replicas' addresses, commands and logs."""

import asyncio
import contextlib
import math
import resource
import shutil
import socket
import tempfile
from collections import defaultdict
from pathlib import Path

from abreast.errors import UsageError
from abreast.fleet import devices
from abreast.fleet.engines import LAUNCHERS
from abreast.fleet.process import HOST, reserve_port
from abreast.fleet.replica import Origin
from abreast.fleet.settings import FleetSettings

_UNREPORTED_SLOTS = 128


class Origins:
    """Holds the replicas' ports and log folder until it is closed."""

    def __init__(self, settings: FleetSettings, url_key: str | None) -> None:
        _allow_many_connections()
        self._ports: list[socket.socket] = []
        self._temporary: Path | None = None
        if settings.url:
            slots = _unreported_slots(settings, len(settings.url))
            self.all = [Origin(url=url, slots=slots, key=url_key) for url in settings.url]
            return
        try:
            self.all = self._to_launch(settings)
        except UsageError:
            self.close(keep_logs=False)
            raise

    def close(self, keep_logs: bool) -> None:
        for port in self._ports:
            port.close()
        if self._temporary and not keep_logs:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _to_launch(self, settings: FleetSettings) -> list[Origin]:
        launcher = LAUNCHERS[settings.engine]
        on_cpu = settings.engine_options().get("device") == "cpu"
        gpus = [] if on_cpu else devices.visible_gpus()
        places = devices.deal(
            settings.replicas, settings.tensor_parallel, gpus, devices.physical_cores()
        )
        folder = self._log_folder(settings.log_dir)
        turns: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        origins = []
        for index, place in enumerate(places):
            self._ports.append(reserve_port())
            port = self._ports[-1].getsockname()[1]
            origin = Origin(
                url=f"http://{HOST}:{port}",
                slots=launcher.slots(settings) or _unreported_slots(settings, len(places)),
                launch=launcher.launch(settings, place, port),
                log=folder / f"replica-{index}.log",
                turn=turns[place.gpus] if place.gpus and launcher.measures_memory else None,
            )
            origins.append(origin)
        return origins

    def _log_folder(self, given: str | None) -> Path:
        try:
            if given is None:
                self._temporary = Path(tempfile.mkdtemp(prefix="abreast-"))
                return self._temporary
            Path(given).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=given).close()
        except OSError as error:
            raise UsageError(f"cannot write logs: {error}; choose another --log-dir") from None
        return Path(given)


def _unreported_slots(settings: FleetSettings, replicas: int) -> int:
    return math.ceil(settings.concurrency / replicas) if settings.concurrency else _UNREPORTED_SLOTS


def _allow_many_connections() -> None:
    """Every request to an outside engine takes a file descriptor, and 1,024 is a usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
