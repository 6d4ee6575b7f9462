"""Runs calls that may never return, in worker processes with limits on time and memory.

A call that turns out slow is moved out of the pool of quick calls and drops to the lowest
priority, so it only uses processor time that no quick call wants.
"""

import asyncio
import importlib
import json
import os
import resource
import select
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from abreast.cores import usable_cores
from abreast.errors import AbreastError
from abreast.fork_server import WAIT_SECONDS, ForkServer, Worker

_MEMORY_BYTES = 1 << 30  # what a worker may add to the memory that it starts with
_QUICK_SECONDS = 0.1  # of processor time, within which nearly every call ends
_POLL_SECONDS = 0.02
_MAX_SLOW_CALLS = 64


class LimitError(Exception):
    """The call ran out of time or memory."""


class WorkerPool:
    """Runs the functions of `module`, which has a `warm_up()`, on JSON arguments."""

    def __init__(self, module: str, seconds: float) -> None:
        quick = min(64, usable_cores() + 2)
        self.size = quick + _MAX_SLOW_CALLS
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server = ForkServer(f"{__name__}:_setup", module, str(seconds), log=self._log)
        self._quick = ThreadPoolExecutor(quick, "abreast-grader")  # first come, first served
        self._slow = ThreadPoolExecutor(_MAX_SLOW_CALLS, "abreast-slow-grader")
        self._slow_slots = threading.Semaphore(_MAX_SLOW_CALLS)

    async def call(self, function: str, *arguments: Any) -> Any:
        """The function's result. Raises LimitError at a limit, and AbreastError if it raised."""
        reply = await asyncio.wrap_future(self._quick.submit(self._run, [function, arguments]))
        if isinstance(reply, Future):  # shielded, because it has a worker to close
            reply = await asyncio.shield(asyncio.wrap_future(reply))
        if reply is None:
            raise LimitError
        if "error" in reply:
            raise AbreastError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._quick.shutdown(wait=False, cancel_futures=True)
        self._server.close()
        self._slow.shutdown(wait=False)
        self._log.close()

    def _run(self, call: Any) -> Any:
        """The worker's reply or, if the call proves slow, a Future of it."""
        worker = self._take()
        if not _ends_quickly(worker, call):
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, worker.pid, 19)
            self._slow_slots.acquire()
            return self._slow.submit(self._finish_slow, worker)
        if reply := _receive(worker):
            self._server.release(worker)
        else:
            worker.connection.close()
        return reply

    def _finish_slow(self, worker: Worker) -> Any:
        try:
            with worker.connection:  # the worker ends, because it cannot get its priority back
                return _receive(worker)
        finally:
            self._slow_slots.release()

    def _take(self) -> Worker:
        try:
            return self._server.take()
        except OSError:
            if self._log.closed:
                raise AbreastError("the grader is closed") from None
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise AbreastError(f"its worker process did not start: {last_line}") from None


def _ends_quickly(worker: Worker, call: Any) -> bool:
    """Start a call, and wait until it ends (True) or proves slow (False)."""
    import psutil

    readable, began = select.poll(), None
    readable.register(worker.connection, select.POLLIN)
    with suppress(OSError, psutil.Error):
        worker.connection.sendall(json.dumps(call).encode() + b"\n")
        for _ in range(int(WAIT_SECONDS / _POLL_SECONDS)):
            if readable.poll(1000 * _POLL_SECONDS):
                return True
            used = sum(psutil.Process(worker.pid).cpu_times()[:2])
            began = used if began is None else began
            if used - began > _QUICK_SECONDS:
                return False
    return True


def _receive(worker: Worker) -> Any:
    """The worker's reply, or None if it died first."""
    with suppress(OSError, ValueError), worker.connection.makefile("rb") as replies:
        return json.loads(replies.readline())


def _setup(module_name: str, seconds: str) -> Callable[[socket.socket], None]:
    """Runs once, in the fork server."""
    module = importlib.import_module(module_name)
    module.warm_up()
    return partial(_answer_calls, module, float(seconds))


def _answer_calls(module: Any, seconds: float, owner: socket.socket) -> None:
    import psutil

    with suppress(ValueError, OSError):  # macOS, or a lower limit that is already set
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for line in owner.makefile("rb"):
        name, arguments = json.loads(line)
        # The signal has no handler, so it kills even inside one huge multiplication. It counts
        # processor time, so a busy machine changes no verdict.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = {"value": getattr(module, name)(*arguments)}
        except (MemoryError, RecursionError):
            return
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        owner.sendall(json.dumps(reply).encode() + b"\n")
