"""Forks confined children one after another, enforces their limits, and cleans up after them.

Code, inputs and outputs pass directly between the caller and the child. So a supervisor's memory,
which each child inherits, holds nothing of earlier programs.
"""

import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from abreast.sandbox import child
from abreast.sandbox.confinement import Confinement
from abreast.sandbox.messages import Command, Outcome, receive, send
from abreast.sandbox.scratch import empty_folder, remove_folder
from abreast.sandbox.watch import CHECK_SECONDS, Watch


def setup(memory: str, *missing: str) -> Callable[[socket.socket], None]:
    """Prepare the fork server, and return the function that each supervisor runs."""
    return partial(_serve, Confinement(int(memory), missing))


def _serve(confinement: Confinement, owner: socket.socket) -> None:
    """Serve one interpreter after another.

    Each sends the scratch path and its files, and then Commands. The reply to "end" is None.
    """
    os.setsid()  # so that it can still clean up when the fork server kills its process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.open(os.devnull, os.O_RDONLY)  # takes descriptor 0, which the fork server has closed
    scratch, files = receive(owner, str)
    try:
        with _reporting(files):
            confinement.use_folder(scratch)
        while True:
            _Child(_fork(files, confinement), scratch).supervise(owner)
            empty_folder(scratch)
            send(owner, None)
            _, files = receive(owner, str)
    finally:
        remove_folder(scratch)


def _fork(files: list[int], confinement: Confinement) -> int:
    with _reporting(files):
        pid = os.fork()
    if pid == 0:
        try:
            child.serve(files, confinement)
        finally:
            os._exit(1)
    for file in files:
        os.close(file)
    return pid


@contextmanager
def _reporting(files: list[int]) -> Iterator[None]:
    """End the supervisor on an error, and write that where a child would say that it is ready."""
    try:
        yield
    except OSError as error:
        os.write(files[0], f"{error}\n".encode())
        raise EOFError from None


class _Child:
    def __init__(self, pid: int, scratch: str) -> None:
        self._pid, self._watch = pid, Watch(pid, scratch)
        self._is_alive = True

    def supervise(self, owner: socket.socket) -> None:
        """Follow the owner's commands until "end". If the child ends first, send it the Outcome."""
        is_running = False
        try:
            while True:
                if select.select([owner], [], [], CHECK_SECONDS if is_running else None)[0]:
                    command: Command = receive(owner, Command)[0]  # type: ignore[arg-type]
                    if command == "end":
                        return
                    is_running = self._is_alive and command != "pause"
                    self._watch.start_clock(0 if command == "pause" else command)
                    self._signal(signal.SIGCONT if is_running else signal.SIGSTOP)
                if is_running and (outcome := self._exit_outcome() or self._watch.check()):
                    self._kill()
                    is_running = False
                    send(owner, outcome)
        finally:
            self._kill()

    def _exit_outcome(self) -> Outcome | None:
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if not pid:
            return None
        self._kill_group()
        self._is_alive, code = False, os.waitstatus_to_exitcode(status)
        if code == -signal.SIGKILL:  # confined code cannot send it, so the system did
            return Outcome("sandbox_failed", "its process was killed, perhaps for lack of memory")
        if code < 0:
            return Outcome("crashed", f"it died of a signal: {signal.strsignal(-code)}")
        return Outcome("exited", f"it exited with status {code}")

    def _signal(self, number: int) -> None:
        if self._is_alive:
            os.kill(self._pid, number)

    def _kill(self) -> None:
        if self._is_alive:
            self._signal(signal.SIGKILL)
            self._kill_group()
            os.waitpid(self._pid, 0)
            self._is_alive = False

    def _kill_group(self) -> None:
        """Kill what the child started, which it can do only where seccomp is missing."""
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
