"""Fleet: a Model made of Models."""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from abreast import blocking
from abreast.errors import UsageError
from abreast.fleet.requests import Prompt, to_requests
from abreast.fleet.settings import FleetSettings, ray_address, server_root
from abreast.fleet.state.weights import Weights
from abreast.model import Chunk, Model, ModelInfo, Request

if TYPE_CHECKING:
    from abreast.fleet.clients.relay import RelayRequest, RelayResponse
    from abreast.fleet.coordinator import Coordinator
    from abreast.fleet.supervision.replica import ReplicaStatus
    from abreast.fleet.updates.changes import Changes

T = TypeVar("T")


class Fleet:
    """Replicas of one model behind one queue. Any thread or event loop may call it.

    The replicas start on entering a `with` block or on first use, and end with the block,
    `close` or this process. A replica that goes down is restarted, and its requests move.

    Args:
        model: A hub name or a folder to launch. With `url`, the served name, which may be left
            out if the server has one model.
        url: Running servers to attach to, in place of launching any.
        url_key: Their API key. It is never recorded.
        ray: A Ray cluster's address to launch on, or True for this machine's cluster.
        ray_nodes: The only Ray nodes to use.
        **settings: The other fleet flags (docs/fleet.md): `engine`, `replicas`,
            `tensor_parallel`, `dtype`, `max_context`, `lora`, `trust_remote_code`,
            `deterministic`, `engine_args`, `engine_command`, `concurrency`, `start_timeout`,
            `stall_timeout` and `log_dir`.

    Raises:
        UsageError: A setting is wrong. At the start: the model, or a server's address or key is.
        ReplicaError: At the start, a replica did not become ready. The message ends with its log.

    Example:
        >>> with Fleet("HuggingFaceTB/SmolLM2-135M-Instruct", replicas=2) as fleet:
        ...     [reply] = fleet.generate(["What is 2+3?"], max_tokens=32)
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        url: str | Sequence[str] | None = None,
        url_key: str | None = None,
        ray: str | bool | None = None,
        ray_nodes: str | Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - set(FleetSettings.__struct_fields__):
            known = ", ".join(FleetSettings.__struct_fields__)
            raise UsageError(f"Fleet has no setting {min(unknown)!r}; it has {known} and url_key")
        settings["url"] = tuple(dict.fromkeys(map(server_root, _as_tuple(url))))
        settings |= {"ray": ray_address(ray), "ray_nodes": _as_tuple(ray_nodes)}
        settings["model"] = model
        for name in ("model", "lora", "log_dir"):
            if path := settings.get(name):  # on Ray, a model's ~ is the home on each node
                is_here = name == "log_dir" or not (settings["url"] or settings["ray"])
                settings[name] = os.path.expanduser(str(path)) if is_here else str(path)
        self.settings = FleetSettings(**settings)
        self._url_key = url_key
        self._keyed = False
        self._coordinator: Coordinator | None = None
        self._closed = False
        self._changing = asyncio.Lock()
        self._runs: set[object] = set()  # those under way, which forbid changes

    def generate(self, prompts: Iterable[Prompt], *, n: int = 1, **sampling: Any) -> list[Chunk]:
        """Answer every prompt, and wait for all the replies.

        Args:
            prompts: Each is text (one user turn), OpenAI-style messages, token ids or a Request.
            n: Samples of each prompt. Each has a seed of its own, derived from `seed`.
            **sampling: Fields of `Sampling`, such as `temperature` and `max_tokens`. Also
                `tools`, `tool_choice`, `parallel_tool_calls` and `reasoning_effort`, as in Request.

        Returns:
            Whole replies in the order of `prompts`, with each prompt's `n` samples side by side.

        Raises:
            UsageError: An argument is wrong. Nothing was generated.
            RequestError, ReplicaError: The first prompt that failed, after all the others have
                finished. Its `replies` attribute holds every reply or error, in order.

        Example:
            >>> replies = fleet.generate(["Name a fruit."], n=4, temperature=1.0)
            >>> [reply.text for reply in replies]
        """
        return blocking.run(self.agenerate(prompts, n=n, **sampling))

    async def agenerate(
        self, prompts: Iterable[Prompt], *, n: int = 1, **sampling: Any
    ) -> list[Chunk]:
        """The async form of `generate`."""
        return await blocking.call(self._generate(to_requests(prompts, n, sampling), n))

    def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """One reply in chunks, as it is generated. Closing the stream cancels the work.

        The last chunk has the finish reason. An outside engine's reply comes as one chunk,
        unless the request has `chunk_seconds=0`.

        Raises:
            RequestError: The request cannot be answered, as when its prompt is too long.
            ReplicaError: No replica is left, or every attempt failed.

        Example:
            >>> async for chunk in fleet.stream(Request(prompt="Once upon a time")):
            ...     print(chunk.text, end="")
        """
        return blocking.stream(partial(self._answer, request))

    def update_weights(self, source: Any, version: int | str | None = None) -> int | str:
        """Give every replica new weights for the same architecture (docs/rl.md).

        Replies under way finish on the old weights, and later requests get the new. The fleet
        keeps a copy, so the source may change once this returns. It wakes a sleeping fleet.

        Args:
            source: A checkpoint's or a LoRA adapter's folder; a transformers or PEFT model; or
                its tensors, as a dict by name or as (name, tensor) pairs.
            version: The `weight_version` of later replies. By default it counts up from 0.

        Returns:
            The new version.

        Raises:
            UsageError: The weights are torn or do not fit, or an evaluation is under way.
            ReplicaError: No replica could load them. After either error, the old weights remain.

        Example:
            >>> fleet.update_weights("out/checkpoint-200", version=200)
        """
        return blocking.run(self.aupdate_weights(source, version))

    async def aupdate_weights(self, source: Any, version: int | str | None = None) -> int | str:
        """The async form of `update_weights`."""
        if not isinstance(version, int | str | None):
            raise UsageError(f"version must be a whole number or text, not {version!r:.80}")
        return await blocking.call(
            self._change(lambda changes: changes.update_weights(source, version))
        )

    def sleep(self) -> None:
        """Wait for the replies under way, and then free the replicas' memory on their GPUs.

        Until `wake`, requests raise ReplicaError.

        Raises:
            UsageError: An evaluation is under way, or an attached server cannot sleep.

        Example:
            >>> fleet.sleep()
            >>> optimizer.step()
            >>> fleet.wake()
        """
        blocking.run(self.asleep())

    async def asleep(self) -> None:
        """The async form of `sleep`."""
        await blocking.call(self._change(lambda changes: changes.sleep()))

    def wake(self) -> None:
        """Take the memory back after `sleep`.

        Raises:
            UsageError: A GPU has too little free memory. The fleet sleeps on.
            ReplicaError: No replica came back.
        """
        blocking.run(self.awake())

    async def awake(self) -> None:
        """The async form of `wake`."""
        if self._coordinator and self._coordinator.is_asleep:
            await blocking.call(self._change(lambda changes: changes.wake()))

    async def info(self) -> ModelInfo:
        """The model's name and context, the fleet's slots, and warnings. It starts the fleet."""
        return await blocking.call((await self._started()).info())

    async def tokenize(self, request: Request) -> list[int]:
        """The token ids of the request's prompt. Raises RequestError if the engine cannot tell."""
        return await blocking.call((await self._started()).tokenize(request))

    async def counters(self) -> dict[str, int]:
        """The engines' counters added up, with `queued`, `retries`, `moves` and `restarts`."""
        return await blocking.call((await self._started()).counters())

    def workers(self) -> "list[ReplicaStatus]":
        """Each replica's address, state, load and log. Empty until the fleet starts."""
        replicas = self._coordinator.replicas if self._coordinator else []
        return [replica.status() for replica in replicas]

    def close(self) -> None:
        """End the replicas that this fleet launched. Requests under way raise ReplicaError."""
        blocking.run(self.aclose())

    async def aclose(self) -> None:
        """The async form of `close`."""
        await blocking.call(self._close())

    def __enter__(self) -> Self:
        return blocking.run(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def key_replicas(self) -> None:
        """For a server with a key: have the replicas ask for one too. Call it before the start."""
        self._keyed = True

    async def relay(
        self, request: "RelayRequest", emit: Callable[[bytes], object]
    ) -> "RelayResponse | None":
        """For the server: pass a client's own request to an outside engine (`clients/relay.py`)."""
        return await blocking.call((await self._started()).relay(request, emit))

    async def update_hashed(self, folder: str, version: int | str | None) -> int | str:
        """For the server: an update after which `info` need not wait for the weights' hash."""
        return await blocking.call(
            self._change(lambda changes: changes.update_weights(folder, version, hashed=True))
        )

    async def pause_requests(self) -> None:
        """For the server: wait for the replies under way, and hold new requests back."""
        await blocking.call((await self._started()).changes.pause())

    async def resume_requests(self) -> None:
        """For the server: end `pause_requests`."""
        await blocking.call((await self._started()).changes.resume())

    @property
    def updated_weights(self) -> Weights | None:
        """For runs: the weights of the last update, if there was one."""
        return self._coordinator.weights if self._coordinator else None

    @asynccontextmanager
    async def unchanging(self) -> AsyncIterator[None]:
        """For runs: wait for a change that is under way, and refuse any other within the block."""
        run = object()
        try:
            await blocking.call(self._add_run(run))
            yield
        finally:
            self._runs.discard(run)

    async def _add_run(self, run: object) -> None:
        async with self._changing:
            if self._coordinator and self._coordinator.is_asleep:
                raise UsageError("the fleet is asleep: wake it first")
            self._runs.add(run)

    async def _change(self, change: "Callable[[Changes], Awaitable[T]]") -> T:
        coordinator = await self._started()
        async with self._changing:
            if self._runs:
                raise UsageError("an evaluation is using this fleet: wait until it has finished")
            return await change(coordinator.changes)

    async def _started(self) -> "Coordinator":
        if self._is_forked():
            raise UsageError(
                "a Fleet cannot be used after a fork: use threads, or run `abreast serve` "
                "and give each process a Fleet(url=...) of its own"
            )
        if self._coordinator and self._coordinator.started and not self._closed:
            return self._coordinator
        return await blocking.call(self._start())

    async def _start(self) -> "Coordinator":
        from abreast.fleet.coordinator import Coordinator

        if self._closed:
            raise UsageError("this Fleet is closed: make a new one")
        if self._coordinator is None:
            self._coordinator = Coordinator(self.settings, self._url_key, self._keyed)
            atexit.register(self.close)
        await self._coordinator.start()
        return self._coordinator

    async def _close(self) -> None:
        self._closed = True
        atexit.unregister(self.close)
        if self._coordinator and not self._is_forked():
            await self._coordinator.close()

    def _is_forked(self) -> bool:
        return self._coordinator is not None and self._coordinator.pid != os.getpid()

    async def _answer(self, request: Request, emit: Callable[[Chunk], object]) -> None:
        await (await self._started()).answer(request, emit)

    async def _generate(self, requests: Iterable[Request], n: int) -> list[Chunk]:
        return await (await self._started()).answer_all(requests, n)


def answer(model: Model, request: Request, emit: Callable[[Chunk], object]) -> Awaitable[None]:
    """Call `emit` with each chunk of any Model's reply.

    A Fleet does this without a stream, which would take a task and a queue for each request.
    """
    # Not `isinstance`, because a subclass may have its own `stream`.
    if type(model) is Fleet and blocking.is_current():
        return model._answer(request, emit)
    return _emit_stream(model, request, emit)


async def _emit_stream(model: Model, request: Request, emit: Callable[[Chunk], object]) -> None:
    async with aclosing(model.stream(request)) as stream:
        async for chunk in stream:
            emit(chunk)


def _as_tuple(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())
