"""A running fleet: starts its replicas, and takes each request through its attempts.

Everything here runs on the background loop.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from abreast.capabilities import capabilities
from abreast.errors import ReplicaError
from abreast.fleet.attempts import Attempts
from abreast.fleet.batch import answer_all
from abreast.fleet.dispatch import balance
from abreast.fleet.dispatch.affinity import hash_prompt
from abreast.fleet.dispatch.dispatcher import Dispatcher
from abreast.fleet.launch.hub import check_model_name
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.gate import Gate
from abreast.fleet.state.request import RequestState
from abreast.fleet.state.weights import Weights
from abreast.fleet.supervision.admission import Admission
from abreast.fleet.supervision.provision import Provisioner
from abreast.fleet.supervision.replica import Replica
from abreast.fleet.updates.changes import Changes
from abreast.model import Chunk, ModelInfo, Request, check_limits

if TYPE_CHECKING:
    from abreast.fleet.clients.relay import RelayRequest, RelayResponse

_PROMPT_FIELDS = ("messages", "prompt", "text", "input_ids")
_LONG_CONTEXT = 1 << 17  # for a server that does not tell its own
_FEW_REPLICAS = 4
_MIN_STRETCH, _MAX_STRETCH = 0.25, 8.0  # the range of `chunk_seconds` that is stretched


class Coordinator:
    _dispatcher: Dispatcher

    def __init__(self, settings: FleetSettings, url_key: str | None, keyed: bool) -> None:
        self._settings = settings
        self._provisioner = Provisioner(settings, url_key, keyed)
        self._admission = Admission()
        self.replicas: list[Replica] = []
        self._gate = Gate()
        self.changes = Changes(settings, self.replicas, self._admission, self._gate)
        self._clock = asyncio.get_running_loop().time
        self._starting = asyncio.create_task(self._start())
        self._closing: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self.started = False
        self.pid = os.getpid()

    async def start(self) -> None:
        """Wait until every replica is ready. If one does not start, none is left running."""
        await asyncio.wait([self._starting])  # unlike awaiting it, this does not cancel it
        if self._starting.cancelled():
            raise ReplicaError("the fleet was closed")
        if error := self._starting.exception():
            await self.close()
            raise error

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    @property
    def weights(self) -> Weights | None:
        return self._admission.weights

    @property
    def is_asleep(self) -> bool:
        return self._gate.asleep

    async def info(self) -> ModelInfo:
        """The fleet's description, with any notes that its replicas have added since the start."""
        info = self._admission.info
        if weights := self._admission.weights_in_info:
            info = await weights.fingerprint.as_value_in(info)
        later = [note for one in self.replicas for note in (await one.remote.info()).notes]
        return replace(info, notes=tuple(dict.fromkeys([*info.notes, *later])))

    async def answer(self, request: Request, emit: Callable[[Chunk], object]) -> None:
        async with self._gate:
            await self._answer(request, emit)

    async def answer_all(self, requests: Iterable[Request], n: int) -> list[Chunk]:
        """The whole replies, all from one version of the weights."""
        async with self._gate:
            return await answer_all(self._answer, requests, n, self._admission.info.slots)

    def _answer(self, request: Request, emit: Callable[[Chunk], object]) -> Awaitable[None]:
        check_limits(request)
        budget = self._budget(request.sampling.max_tokens)
        prompt = request.messages or request.prompt
        state = RequestState(*hash_prompt(prompt, request.images), budget=budget)
        request = _with_longer_chunks(request, len(self.replicas))
        return self._dispatcher.run(state, Attempts(request, state, self._admission, emit).run_on)

    async def relay(
        self, request: "RelayRequest", emit: Callable[[bytes], object]
    ) -> "RelayResponse | None":
        from abreast.fleet.clients.openai import OpenAIClient
        from abreast.fleet.clients.relay import relay

        prompt = next(filter(None, map(request.fields.get, _PROMPT_FIELDS)), "")
        asked = request.fields.get("max_completion_tokens") or request.fields.get("max_tokens")
        budget = request.choices * self._budget(asked)
        state = RequestState(*hash_prompt(prompt), request.choices, budget)

        async def attempt(replica: Replica) -> "RelayResponse | None":
            assert isinstance(replica.remote, OpenAIClient)
            return await relay(replica.remote, state, request, emit)

        async with self._gate:
            return await self._dispatcher.run(state, attempt)

    async def tokenize(self, request: Request) -> list[int]:
        check_limits(request)
        request = self._admission.with_date(request)
        ready = [replica for replica in self.replicas if replica.state == "ready"]
        if ready:  # it takes no slot, so it need not wait for one
            with suppress(ReplicaError):
                return await min(ready, key=lambda one: one.load.used).remote.tokenize(request)
        async with self._gate:
            return await self._dispatcher.run(
                RequestState(), lambda one: one.remote.tokenize(request)
            )

    async def counters(self) -> dict[str, int]:
        total = Counter(
            tokens=0,
            queued=self._dispatcher.queued,
            retries=self._dispatcher.retries,
            moves=self._dispatcher.moves,
            restarts=sum(replica.restarts for replica in self.replicas),
        )
        asked = (one.remote.counters() for one in self.replicas if one.state == "ready")
        answers = await asyncio.gather(*asked, return_exceptions=True)
        each = [counters for counters in answers if isinstance(counters, dict)]
        for counters in each:
            total.update(counters)
        if "largest_batch" in total:
            total["largest_batch"] = max(counters.get("largest_batch", 0) for counters in each)
        return dict(total)

    def _budget(self, asked: object) -> int:
        context = self._admission.info.context or _LONG_CONTEXT
        return min(asked, context) if isinstance(asked, int) and asked >= 0 else context

    async def _start(self) -> None:
        settings, specs = self._settings, await self._provisioner.plan()
        self.replicas += [Replica(*pair, settings, self._admission) for pair in enumerate(specs)]
        self._dispatcher = Dispatcher(self.replicas, settings.concurrency, settings.stall_timeout)
        starts = [asyncio.create_task(replica.start()) for replica in self.replicas]
        elsewhere = settings.url or settings.ray or settings.engine_command
        if capabilities(settings.engine).native and not elsewhere:
            check = asyncio.to_thread(check_model_name, str(settings.model))
            starts.append(asyncio.create_task(check))
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
        slots = sum(replica.load.slots for replica in self.replicas)
        infos = [(replica.url, replica.info) for replica in self.replicas]
        self._admission.settle(infos, min(slots, settings.concurrency or slots), not settings.url)
        for replica in self.replicas:
            replica.supervise()
        if len(self.replicas) > 1 and capabilities(self._admission.info.engine).continues_replies:
            self._tasks.append(asyncio.create_task(self._keep_balanced()))
        self.started = True

    async def _keep_balanced(self) -> None:
        while True:
            await asyncio.sleep(balance.INTERVAL)
            if not self._dispatcher.queued:
                balance.rebalance(self.replicas, self._clock())

    async def _close(self) -> None:
        for task in (tasks := [self._starting, *self._tasks]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(replica.close() for replica in self.replicas))
        await self.changes.close()
        self._provisioner.close(keep_logs=any(replica.log_cited for replica in self.replicas))


def _with_longer_chunks(request: Request, replicas: int) -> Request:
    """Stretch `chunk_seconds` in a large fleet, because this one process reads every chunk."""
    if replicas <= _FEW_REPLICAS or not _MIN_STRETCH <= request.chunk_seconds < _MAX_STRETCH:
        return request
    seconds = min(_MAX_STRETCH, request.chunk_seconds * replicas / _FEW_REPLICAS)
    return replace(request, chunk_seconds=seconds)
