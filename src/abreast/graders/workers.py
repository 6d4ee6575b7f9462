"""Calls that may never return, each in a process that has limits on time and memory.

A parent process imports SymPy once and forks a worker for each socket that it is sent, so a
worker that dies at its limit is replaced in milliseconds. Every process ends when its socket
closes, or at its limit, so none outlives its owner.

A call that turns out slow gives up its place and drops to the lowest priority, so it goes on only
with processor time that no quick call wants.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from abreast.errors import AbreastError

_MEMORY = 1 << 30  # bytes that a worker may add to what it starts with
_WAIT_SECONDS = 300  # for a worker that gets no processor time at all
_QUICK_SECONDS = 0.1  # of processor time, within which nearly every call ends
_WATCH_SECONDS = 0.02
_MOST_SLOW = 64
_MAIN = f"import sys, {__name__} as it; it._parent_main(sys.argv[1], float(sys.argv[2]))"


class LimitError(Exception):
    """The call ran out of time or memory."""


class _Worker(NamedTuple):
    connection: socket.socket
    pid: int


class Workers:
    """Runs the functions of `module`, which has a `warm_up()`, on JSON arguments."""

    def __init__(self, module: str, seconds: float) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        quick = min(64, cores + 2)
        self.size = quick + _MOST_SLOW
        self._command = [sys.executable, "-P", "-c", _MAIN, module, str(seconds)]
        self._quick = ThreadPoolExecutor(quick, "abreast-grader")  # first come, first served
        self._slow = ThreadPoolExecutor(_MOST_SLOW, "abreast-slow-grader")
        self._room_for_slow = threading.Semaphore(_MOST_SLOW)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._parent: subprocess.Popen[bytes] | None = None
        self._closed = False

    async def call(self, function: str, *arguments: Any) -> Any:
        reply = await asyncio.wrap_future(self._quick.submit(self._begin, [function, arguments]))
        if isinstance(reply, Future):
            reply = await asyncio.shield(asyncio.wrap_future(reply))  # it has a worker to close
        if reply is None:
            raise LimitError
        if "error" in reply:
            raise AbreastError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._quick.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            self._stop()
        self._slow.shutdown(wait=False)

    def _begin(self, call: Any) -> Any:
        """What `_receive` gives or, if the call proves slow, a Future of that."""
        worker = self._take()
        if not _send_and_watch(worker, call):
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, worker.pid, 19)
            self._room_for_slow.acquire()
            return self._slow.submit(self._finish, worker)
        if reply := _receive(worker):
            self._idle.append(worker)
        else:
            worker.connection.close()
        return reply

    def _finish(self, worker: _Worker) -> Any:
        try:
            with worker.connection:  # a process cannot get its priority back
                return _receive(worker)
        finally:
            self._room_for_slow.release()

    def _take(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise AbreastError("the grader is closed")
            if self._parent is None or self._parent.poll() is not None:
                self._stop()
                self._start()
            return self._idle.pop() if self._idle else self._fork()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._parent = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )

    def _fork(self) -> _Worker:
        worker, theirs = socket.socketpair()
        worker.settimeout(_WAIT_SECONDS)
        with contextlib.suppress(OSError):
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            if pid := worker.recv(4):
                return _Worker(worker, int.from_bytes(pid))
        worker.close()
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise AbreastError(f"its worker process did not start: {last_line}")

    def _stop(self) -> None:
        if self._parent is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._parent.pid, signal.SIGKILL)
        self._parent.wait()
        self._log.close()
        for connection in (self._control, *(worker.connection for worker in self._idle)):
            connection.close()
        self._parent, self._idle = None, []


def _send_and_watch(worker: _Worker, call: Any) -> bool:
    """Start a call, and wait until it ends (True) or proves slow (False)."""
    import psutil

    readable, began = select.poll(), None
    readable.register(worker.connection, select.POLLIN)
    with contextlib.suppress(OSError, psutil.Error):
        worker.connection.sendall(json.dumps(call).encode() + b"\n")
        for _ in range(int(_WAIT_SECONDS / _WATCH_SECONDS)):
            if readable.poll(1000 * _WATCH_SECONDS):
                return True
            used = sum(psutil.Process(worker.pid).cpu_times()[:2])
            began = used if began is None else began
            if used - began > _QUICK_SECONDS:
                return False
    return True


def _receive(worker: _Worker) -> Any:
    """The worker's reply, or None if it died first."""
    try:
        with worker.connection.makefile("rb") as replies:
            return json.loads(replies.readline())
    except (OSError, ValueError):
        return None


def _parent_main(module_name: str, seconds: float) -> None:
    module = importlib.import_module(module_name)
    module.warm_up()
    gc.freeze()  # one collection of all that it imported would make a quick call seem slow
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as owner:
            if os.fork() == 0:
                try:
                    _worker_main(owner, module, seconds)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)


def _worker_main(owner: socket.socket, module: Any, seconds: float) -> None:
    import psutil

    with contextlib.suppress(ValueError, OSError):  # macOS, or a lower limit that is already set
        limit = psutil.Process().memory_info().vms + _MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    owner.sendall(os.getpid().to_bytes(4))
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
