"""Runs the changes to a started fleet, one at a time and each to its end."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from abreast.errors import AbreastError, UsageError
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.gate import Gate
from abreast.fleet.supervision.admission import Admission
from abreast.fleet.supervision.replica import Replica
from abreast.fleet.updates.updater import Updater, wait_until

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 1800.0  # seconds; the trainer that asked for a pause may have died


class Changes:
    """Updates, sleep and pauses. For the first two, the caller holds `Fleet`'s lock."""

    def __init__(
        self, settings: FleetSettings, replicas: list[Replica], admission: Admission, gate: Gate
    ) -> None:
        self._settings, self._replicas, self._gate = settings, replicas, gate
        self._updater = Updater(settings, replicas, admission, gate)
        self._pause: asyncio.Task[None] | None = None
        self._paused = asyncio.Event()

    async def update_weights(
        self, source: object, version: int | str | None, hashed: bool = False
    ) -> int | str:
        began = time.monotonic()
        new = await self._updater.copy(source, version, hashed)
        copied, was_asleep = time.monotonic(), self._gate.asleep
        await self.wake()
        try:
            await _to_its_end(lambda: self._updater.apply(new))
        except AbreastError:
            if was_asleep:  # a trainer that goes on after the error counts on the memory
                await self.sleep()
            raise
        seconds = copied - began, time.monotonic() - copied
        log.info("weight version %s: copied in %.2f s, loaded in %.2f s", new.version, *seconds)
        return new.version

    async def sleep(self) -> None:
        if self._settings.url and not all(one.control.is_abreast for one in self._replicas):
            raise UsageError("of attached servers, only abreast's own can be put to sleep")
        if not self._gate.asleep:
            await _to_its_end(self._sleep)

    async def wake(self) -> None:
        if self._gate.asleep:
            await _to_its_end(self._wake)

    async def pause(self) -> None:
        """Hold new requests back until `resume`, and wait for those under way."""
        if not self._pause or self._pause.done():
            self._paused = asyncio.Event()
            self._pause = asyncio.create_task(self._hold(self._paused))
        await self._paused.wait()

    async def resume(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause = None
        self._paused.set()

    async def close(self) -> None:
        await self.resume()
        self._updater.close()

    async def _hold(self, paused: asyncio.Event) -> None:
        async with self._gate.closed():
            paused.set()
            await asyncio.sleep(_LONGEST_PAUSE)
            log.warning("generation goes on, after a pause of %g s", _LONGEST_PAUSE)

    async def _sleep(self) -> None:
        async with self._gate.closed():
            self._gate.asleep = True
            if refusal := await self._on_each(Replica.sleep):
                await self._wake()
                raise refusal

    async def _wake(self) -> None:
        async with self._gate.closed():
            if refusal := await self._on_each(Replica.wake):
                await self._on_each(Replica.sleep)
                raise refusal
            self._gate.asleep = False
            await wait_until(self._has_ready_replica, self._replicas, "no replica woke")

    def _has_ready_replica(self) -> bool:
        return any(replica.state == "ready" for replica in self._replicas)

    async def _on_each(
        self, change: Callable[[Replica], Awaitable[AbreastError | None]]
    ) -> AbreastError | None:
        return next(filter(None, await asyncio.gather(*map(change, self._replicas))), None)


async def _to_its_end(change: Callable[[], Awaitable[None]]) -> None:
    """Run a change to its end even if this call is cancelled, or the replicas would differ."""
    task = asyncio.ensure_future(change())
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(AbreastError):
            await asyncio.shield(task)
        raise
