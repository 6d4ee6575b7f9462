"""What a benchmark measures: a fleet that it launched, or running servers by their chat route."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from abreast.capabilities import capabilities
from abreast.errors import AbreastError, ReplicaError, RequestError
from abreast.fleet import Fleet, FleetSettings
from abreast.fleet.clients.connect import connect
from abreast.fleet.clients.http import HttpClient
from abreast.fleet.clients.limits import ReplyLimit
from abreast.fleet.clients.openai import OpenAIClient
from abreast.fleet.engines import Dialect
from abreast.model import Chunk, ModelInfo, Request
from abreast.wire import sse
from abreast.wire.content import join_images
from abreast.wire.failures import Busy
from abreast.wire.openai_client import ReplyReader

Send = Callable[[], AsyncGenerator[Chunk, None]]

# What a server's replies do not report, by engine: the name of each total, and of its metric.
_METRICS = {
    "vllm": {
        "cache_hits": "vllm:prefix_cache_hits_total",
        "accepted_tokens": "vllm:spec_decode_num_accepted_tokens_total",
    },
    "builtin": {"accepted_tokens": "abreast_accepted_tokens_total"},
}


class Target(Protocol):
    """Something to send timed requests to."""

    info: ModelInfo
    replicas: int

    def prepare(self, request: Request) -> Send:
        """Encode a request before the clock starts, and return the function that sends it."""

    async def tokenize(self, request: Request) -> list[int]: ...

    async def totals(self) -> dict[str, int]:
        """`retries`, `cache_hits` and `accepted_tokens` so far, each only if it is known."""


class FleetTarget:
    """A launched fleet, with its queue and its retries."""

    def __init__(self, fleet: Fleet, info: ModelInfo, offline: bool) -> None:
        self._fleet, self.info, self.replicas = fleet, info, len(fleet.workers())
        self._batches_chunks = offline and capabilities(info.engine).gathers_tokens

    def prepare(self, request: Request) -> Send:
        sent = request if self._batches_chunks else replace(request, chunk_seconds=0)
        return partial(self._fleet.stream, sent)

    async def tokenize(self, request: Request) -> list[int]:
        return await self._fleet.tokenize(request)

    async def totals(self) -> dict[str, int]:
        counters = await self._fleet.counters()
        totals = {name: counters[name] for name in counters.keys() & {"retries", "accepted_tokens"}}
        if self.info.engine != "vllm":
            return totals
        async with AsyncExitStack() as stack:
            clients = [HttpClient(worker.url) for worker in self._fleet.workers() if worker.url]
            for http in clients:
                stack.push_async_callback(http.aclose)
            return totals | await _from_metrics(clients, "vllm")


class ServerTarget:
    """Running servers, asked directly: with no queue and no retries, so every failure counts."""

    info: ModelInfo

    def __init__(self, settings: FleetSettings, key: str | None) -> None:
        self._settings = settings
        self._loads = {HttpClient(url, key): 0 for url in settings.url}
        self._stalled: set[HttpClient] = set()
        self.replicas = len(self._loads)

    async def start(self) -> None:
        remotes = []
        for http in self._loads:
            try:
                remotes.append(await connect(http, self._settings))
            except Busy as error:
                raise ReplicaError(f"{http.url} is not ready: {error}") from None
        self._remote = remote = remotes[0]
        self._server = remote.dialect if isinstance(remote, OpenAIClient) else Dialect()
        self.info = await remote.info()

    def prepare(self, request: Request) -> Send:
        if request.messages is None:
            raise RequestError("a server is measured by its chat route, which takes no raw prompt")
        body = self._server.for_stream(self._server.fields(request))
        messages = join_images(request.messages, list(request.images))
        body |= {"model": self.info.name, "messages": messages}
        return partial(self._send, request, msgspec.json.encode(body))

    async def tokenize(self, request: Request) -> list[int]:
        return await self._remote.tokenize(request)

    async def totals(self) -> dict[str, int]:
        return await _from_metrics(list(self._loads), self.info.engine)

    async def aclose(self) -> None:
        for http in self._loads:
            await http.aclose()

    async def _send(self, request: Request, body: bytes) -> AsyncGenerator[Chunk, None]:
        http = min(self._loads, key=self._loads.__getitem__)
        self._loads[http] += 1
        reader = ReplyReader()
        limit = ReplyLimit.for_request(request.sampling, len(body), self.info.context)
        try:
            async with (
                self._unless_stalled(http),
                http.open("/v1/chat/completions", body) as response,
            ):
                if response.status != 200:
                    raise await http.error(response)
                if response.content_type != sse.CONTENT_TYPE:
                    yield reader.read(await http.body(response, limit))
                    http.progress += 1
                    return
                async for events in http.events(response, limit):
                    for event in events:
                        if event != sse.DONE:
                            yield reader.read(event)
        finally:
            self._loads[http] -= 1

    @asynccontextmanager
    async def _unless_stalled(self, http: HttpClient) -> AsyncIterator[None]:
        """Fail a request once its server has sent nothing to any request for the stall timeout."""
        seconds = self._settings.stall_timeout
        stall = ReplicaError(f"{http.url} sent nothing for {seconds:g} s (--stall-timeout)")
        if http in self._stalled:  # fail at once, and do not wait the timeout for every request
            raise stall

        async def watch() -> None:
            progress = None
            while progress != (progress := http.progress):
                await asyncio.sleep(seconds)
            scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                watching = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            self._stalled.add(http)
            raise stall from None


async def _from_metrics(clients: list[HttpClient], engine: str | None) -> dict[str, int]:
    """The totals that every one of these servers has in /metrics."""
    if wanted := _METRICS.get(engine or ""):
        with suppress(AbreastError):
            found = [await http.metrics(*wanted.values()) for http in clients]
            return {
                name: round(sum(each[metric] for each in found))
                for name, metric in wanted.items()
                if all(metric in each for each in found)
            }
    return {}
