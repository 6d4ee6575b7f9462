"""The thread that runs the model, and the queues between it and event loops."""

import asyncio
import logging
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import torch

from abreast.engine.device import use_threads
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.startup.load import LoadedModel
from abreast.engine.stepper import Output
from abreast.engine.updates.live_model import LiveModel
from abreast.engine_settings import EngineSettings
from abreast.errors import ReplicaError, UsageError

_log = logging.getLogger(__name__)


class OutputQueue(NamedTuple):
    """Where one request's chunks, or its error, are delivered."""

    loop: asyncio.AbstractEventLoop
    items: asyncio.Queue[Output]


class _Change(NamedTuple):
    apply: Callable[[LiveModel], None]
    done: Future[None]


_Message = tuple[ReplyBuilder, OutputQueue | None] | _Change | None


class StepThread:
    """Loads the model, and then runs steps while there are requests.

    Loading happens on this thread too, because OpenMP keeps a pool for each calling thread.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._changes: deque[_Change] = deque()  # these wait until no request runs
        self._queues: dict[ReplyBuilder, OutputQueue] = {}
        self._lock = threading.Lock()  # keeps a request from arriving after `_end` has run
        self._ended: str | None = None
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(settings, ready), name="abreast-steps", daemon=True
        )
        self._thread.start()
        ready.result()

    @property
    def loaded(self) -> LoadedModel:
        return self._live.loaded

    def submit(self, reply: ReplyBuilder, outputs: OutputQueue) -> None:
        with self._lock:
            self._require_running()
            self._inbox.put((reply, outputs))

    def cancel(self, reply: ReplyBuilder) -> None:
        self._inbox.put((reply, None))

    def change(self, apply: Callable[[LiveModel], None]) -> Future[None]:
        """Have `apply` run on this thread, once no request does."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that nothing can cancel it
        with self._lock:
            self._require_running()
            self._inbox.put(_Change(apply, done))
        return done

    def counters(self) -> dict[str, int]:
        self._require_running()
        return self._live.stepper.counters.totals()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _require_running(self) -> None:
        if self._ended:
            raise ReplicaError(self._ended)

    def _main(self, settings: EngineSettings, ready: Future[None]) -> None:
        try:
            use_threads(settings)
            self._live = LiveModel(settings)
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            with torch.inference_mode():
                while self._read_inbox():
                    self._live.stepper.step(self._report)
            self._end("the engine is closed")
        except BaseException as error:
            _log.exception("a step failed")
            self._end(f"the engine failed: {type(error).__name__}: {str(error)[:300]}")

    def _read_inbox(self) -> bool:
        """Take new and cancelled requests, waiting if none runs. False if the engine is closing."""
        while not (self._live.stepper.busy and self._inbox.empty()):
            if self._changes and not self._live.stepper.busy:
                self._apply_change()
            elif (message := self._inbox.get()) is None:
                return False
            elif isinstance(message, _Change):
                self._changes.append(message)
            else:
                self._add_or_remove(*message)
        return True

    def _add_or_remove(self, reply: ReplyBuilder, outputs: OutputQueue | None) -> None:
        if outputs and self._live.is_asleep:
            _send([(outputs, ReplicaError("the engine is asleep"))])
        elif outputs:
            self._queues[reply] = outputs
            self._live.stepper.add(reply)
        elif self._queues.pop(reply, None):
            self._live.stepper.remove(reply)

    def _apply_change(self) -> None:
        """Any error but a refusal ends the engine, whose weights may then be partly new."""
        try:
            self._changes[0].apply(self._live)
        except UsageError as refusal:
            self._changes.popleft().done.set_exception(UsageError(str(refusal)))
        else:
            self._changes.popleft().done.set_result(None)

    def _report(self, outputs: list[tuple[ReplyBuilder, Output]]) -> None:
        deliveries = []
        for reply, output in outputs:
            deliveries.append((self._queues[reply], output))
            if isinstance(output, Exception) or output.finish_reason:
                del self._queues[reply]
        _send(deliveries)

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ended = reason
        queues = list(self._queues.values())
        while not self._inbox.empty():
            if isinstance(message := self._inbox.get(), _Change):
                self._changes.append(message)
            elif message and message[1]:
                queues.append(message[1])
        for change in self._changes:
            change.done.set_exception(ReplicaError(reason))
        _send([(outputs, ReplicaError(reason)) for outputs in queues])


def _send(deliveries: list[tuple[OutputQueue, Output]]) -> None:
    """Deliver outputs with one wake-up for each event loop."""
    by_loop = defaultdict(list)
    for outputs, output in deliveries:
        by_loop[outputs.loop].append((outputs, output))
    for loop, batch in by_loop.items():
        with suppress(RuntimeError):  # that loop is closed, and nobody is waiting
            loop.call_soon_threadsafe(_deliver, batch)


def _deliver(deliveries: list[tuple[OutputQueue, Output]]) -> None:
    for outputs, output in deliveries:
        outputs.items.put_nowait(output)
