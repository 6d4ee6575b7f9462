"""One replica: its start, its restart whenever it goes down, and its part in changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from abreast.errors import ReplicaError, UsageError
from abreast.fleet.launch.instance import LOADING, Instance
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.load import ReplicaLoad
from abreast.fleet.state.request import ReplicaLost
from abreast.fleet.state.weights import Weights
from abreast.fleet.supervision.admission import Admission, ModelChanged
from abreast.fleet.supervision.provision import ReplicaSpec
from abreast.model import ModelInfo
from abreast.plurals import counted

if TYPE_CHECKING:  # aiohttp is imported after the processes are started, while they load
    from abreast.fleet.clients.connect import RemoteModel
    from abreast.fleet.clients.control import Control
    from abreast.fleet.supervision.watchdog import Watchdog

log = logging.getLogger(__name__)

State = Literal["starting", "ready", "restarting", "asleep", "failed", "closed"]

_START_SECONDS = 1800.0  # long enough to download a large model
_TRIES_BEFORE_FAILED = 3
# Seconds between restarts. Asking an attached server costs less than loading a model.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ATTACHED_PAUSE = 0.25, 30.0, 2.0
_STEADY_SECONDS = 10.0  # an instance that ran this long resets the pause


class ReplicaStatus(Struct, kw_only=True):
    """One entry of `Fleet.workers()`."""

    index: int
    url: str
    state: State
    reason: str | None  # why it is not ready
    running: int
    slots: int
    done: int
    restarts: int
    pid: int | None  # of the top of its process tree
    gpus: tuple[str, ...]
    node: str | None  # on Ray, its node's id
    log: str | None


class Replica:
    # These describe its latest instance that became ready.
    remote: "RemoteModel"
    control: "Control"
    info: ModelInfo
    watchdog: "Watchdog"

    def __init__(
        self, index: int, spec: ReplicaSpec, settings: FleetSettings, admission: Admission
    ) -> None:
        self.index, self.spec, self.url, self._settings = index, spec, spec.url, settings
        self._admission = admission
        self.state: State = "starting"
        self.reason: str | None = LOADING
        self.on_change: Callable[[], None] = lambda: None
        self.load = ReplicaLoad()
        self.restarts = 0
        self.log_cited = False  # a message has pointed to its log, which must therefore stay
        self._instance: Instance | None = None  # None for an attached server
        self._connections = contextlib.AsyncExitStack()
        self.weights: Weights | None = None  # the update that it has, or is loading
        self._loading = self._is_suspended = False
        self._supervisor: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        return f"replica {self.index}"

    def takes_work(self) -> bool:
        return self.state == "ready" and self.load.has_room() and not self.watchdog.pending_checks

    def status(self) -> ReplicaStatus:
        instance, path = self._instance, self.spec.log
        return ReplicaStatus(
            index=self.index,
            url=self.url,
            state=self.state,
            reason=self.reason,
            running=len(self.load.requests),
            slots=self.load.slots,
            done=self.load.done,
            restarts=self.restarts,
            pid=instance.pid if instance else None,
            gpus=instance.gpus if instance else (),
            node=instance.node if instance else None,
            log=str(path) if path else None,
        )

    async def start(self) -> None:
        """Return when it is ready, or raise with the cause and the end of its log."""
        seconds = self._settings.start_timeout or _START_SECONDS
        try:
            async with self.spec.start_lock or contextlib.nullcontext(), asyncio.timeout(seconds):
                await self._launch()
                await self._connect()
        except TimeoutError:
            shortage = self._instance and self._instance.shortage()
            raise ReplicaError(
                f"{self} was not ready after {seconds:g} s (--start-timeout): {self.reason}"
                + (f". {shortage}" if shortage and shortage != self.reason else "")
                + self._log_tail()
            ) from None
        except OSError as error:
            raise ReplicaError(f"{self} cannot be started: {error}") from None
        self.load.limit = self.load.slots = self.info.slots or self.spec.slots
        self._set_state("ready", None)

    def supervise(self) -> None:
        if self.state != "closed" and not self._supervisor:
            self._supervisor = asyncio.create_task(self._keep_alive())

    async def restart(self, reason: str) -> None:
        """Start it anew or, if it is attached, connect to it anew."""
        await self._end_supervision()
        if self.state != "closed":
            log.info("%s restarts: %s", self, reason)
            self._set_state("restarting", reason)
            self.supervise()

    async def take_weights(self) -> UsageError | None:
        """Have a ready replica load the fleet's weights, or restart it if it cannot while it runs.

        Returns the error if it refuses them. It then still has the old ones.
        """
        remote, old = self.remote, self.weights
        try:
            self._accept(await self._load_weights(self.control, self.info))
        except UsageError as refusal:
            self.weights = old if self.remote is remote and self.state == "ready" else self.weights
            return refusal
        except ReplicaError as error:
            if self.remote is remote and self.state == "ready":  # else it is restarting already
                await self.restart(str(error))
        return None

    async def restart_if_behind(self) -> None:
        if self.state in ("ready", "failed") and self.weights is not self._admission.weights:
            await self.restart("it has other weights than the fleet")

    async def sleep(self) -> UsageError | None:
        """Have it free its memory, or else stop it. If an attached server refuses, returns why."""
        await self._end_supervision()
        if self.state == "ready" and self.control.is_abreast:
            try:
                await self.control.sleep()
                self._is_suspended = True
            except UsageError as refusal:
                if not self._instance:
                    self.supervise()
                    return refusal
            except ReplicaError as error:
                log.warning("%s did not go to sleep: %s", self, error)
        if not self._is_suspended:
            await self._stop()
        if self.state != "closed":
            self.state, self.reason = "asleep", "it was put to sleep"
        return None

    async def wake(self) -> UsageError | None:
        """Wake it, or restart it if it was stopped or has died. If it stays asleep, returns why."""
        if self.state != "asleep":
            return None
        try:
            if not self._is_suspended:
                raise ReplicaError("it was stopped to sleep")
            await self.control.wake()
        except UsageError as refusal:
            return refusal
        except ReplicaError as error:
            await self.restart(str(error))
        else:
            self._set_state("ready", None)
            self.supervise()
        self._is_suspended = False
        return None

    async def close(self) -> None:
        self._set_state("closed", "the fleet was closed")
        await self._end_supervision()
        await self._stop()

    async def _keep_alive(self) -> None:
        """Restart it whenever it goes down. A failed one is tried too, as its cause may pass."""
        clock = asyncio.get_running_loop().time
        pause = _FIRST_PAUSE
        longest = _LONGEST_PAUSE if self.spec.launch else _LONGEST_ATTACHED_PAUSE
        while True:
            started = clock()
            if self.state == "ready":
                await self._note_down(await self._until_down())
            pause = _FIRST_PAUSE if clock() - started > _STEADY_SECONDS else pause
            tries = 0
            while self.state != "ready":
                await self._stop()
                await asyncio.sleep(pause)
                pause, tries = min(2 * pause, longest), tries + 1
                try:
                    await self.start()
                except Exception as error:  # if this task ended, callers would wait for ever
                    if isinstance(error, ModelChanged) and str(error) != self.reason:
                        log.warning("%s", error)
                    failed = tries >= _TRIES_BEFORE_FAILED or isinstance(error, ModelChanged)
                    failed |= self.state == "failed"
                    self._set_state("failed" if failed else "restarting", str(error))
            self.restarts += 1
            log.info("%s is back", self)

    async def _end_supervision(self) -> None:
        if supervisor := self._supervisor:
            supervisor.cancel()
            await asyncio.wait([supervisor])
        self._supervisor = None

    async def _stop(self) -> None:
        await self._connections.aclose()
        if self._instance:
            await self._instance.stop()
        self._instance = None

    def _report(self, waiting_for: str) -> None:
        if self.state != "failed":  # then the reason stays the failure, which callers are told
            self.reason = waiting_for

    async def _launch(self) -> None:
        self.weights = None
        if self.spec.launch and self.spec.log:
            self.weights = self._admission.weights
            self._instance = self.spec.launch(self.spec.log, self.weights)
            await self._instance.start(self._report)
            self.url = self._instance.url
            self._report(LOADING)
            await self._instance.ends_within(0.05)  # lets the other replicas start

    async def _connect(self) -> None:
        from abreast.fleet.clients.control import Control
        from abreast.fleet.clients.http import HttpClient
        from abreast.fleet.supervision import startup
        from abreast.fleet.supervision.watchdog import Watchdog

        instance, settings = self._instance, self._settings
        if self.weights:
            settings = self.weights.applied_to(settings, str(self.weights.folder))
        http = HttpClient(self.url, self.spec.key, launched=instance is not None)
        self._connections.push_async_callback(http.aclose)
        if instance:
            remote = await startup.wait_for_launched(http, settings, instance, self._report)
            if remote is None:
                kind = UsageError if instance.status == 2 else ReplicaError
                raise kind(f"{self} did not start: {instance.exit_reason()}{self._log_tail()}")
        elif self.state == "starting":
            remote = await startup.wait_for_attached(http, settings, str(self), self._report)
        else:
            remote = await startup.reconnect(http, settings)
        self._connections.push_async_callback(remote.aclose)
        info = await remote.info()
        if instance and (loaded := await instance.loaded()):
            info = loaded.add_to(info)
        if self.weights:
            info = self.weights.as_loaded_by(info)
        control = Control(remote, settings, self.spec.control_key)
        while self.weights is not self._admission.weights:  # it is attached, or missed an update
            info = await self._load_weights(control, info)
        if self.state != "starting":
            self._accept(info)
        self.remote, self.control, self.info = remote, control, info
        find_change = (
            None if instance else partial(startup.find_change, remote, settings, self._check)
        )
        self.watchdog = Watchdog(remote, settings.stall_timeout, self.load.requests, find_change)

    def _check(self, info: ModelInfo) -> None:
        """Raise ModelChanged unless the replica may go on as `info` describes it."""
        if self.weights is self._admission.weights and not self._loading:
            self._admission.check(str(self), self.info, info)

    def _accept(self, info: ModelInfo) -> None:
        """Check a replica that has just loaded weights, as `_check` does, and record its `info`."""
        before = replace(self.info, fingerprint=info.fingerprint) if self.weights else self.info
        self._admission.check(str(self), before, info)
        self.info = info

    async def _load_weights(self, control: "Control", info: ModelInfo) -> ModelInfo:
        """Load the fleet's weights while it runs. Raises ReplicaError if it must restart."""
        if (weights := self._admission.weights) is None:
            raise ReplicaError("the update that it started on was withdrawn")
        self.weights, self._loading, instance = weights, True, self._instance
        try:
            folder = await instance.fetch(weights) if instance else str(weights.folder)
            return await control.load(weights, folder, info)
        except UsageError as refusal:
            # Only abreast's own servers are known to be unchanged after a refusal.
            if instance and not control.is_abreast:
                raise ReplicaError(str(refusal)) from None
            raise
        finally:
            self._loading = False

    async def _until_down(self) -> str:
        """Wait until the replica exits, stalls or fails its checks, and return the reason."""
        dog = self.watchdog
        checks = [dog.until_unhealthy(), dog.until_stalled(), dog.interrupt_silent_requests()]
        checks += [self._instance.until_ended()] if self._instance else []
        tasks = [asyncio.create_task(check) for check in checks]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            first = done.pop()
            return repr(first.exception()) if first.exception() else first.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _note_down(self, reason: str) -> None:
        self._set_state("restarting", reason)
        moving = counted(self.watchdog.last_batch, "request")
        if self._instance and await self._instance.ends_within(0.5):  # its exit tells more
            reason = self._instance.exit_reason()
        where = f"; its log is {self.spec.log}" if self.spec.log else ""
        log.warning("%s is down, with %s to move: %s%s", self, moving, reason, where)
        self.reason = reason + self._log_tail()

    def _set_state(self, state: State, reason: str | None) -> None:
        was_ready, self.state, self.reason = self.state == "ready", state, reason
        if was_ready:
            self.watchdog.note_down()
            for request in self.load.requests:
                request.interrupt(ReplicaLost(f"{self} went down: {reason}"))
        self.on_change()

    def _log_tail(self) -> str:
        self.log_cited = self.log_cited or bool(self._instance and self._instance.pid)
        tail = self._instance.log_tail() if self._instance else ""
        return tail.replace(self.spec.key, "***") if self.spec.key else tail
