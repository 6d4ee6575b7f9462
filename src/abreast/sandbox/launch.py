"""Starts interpreters from a fork server that has none of the caller's environment."""

import logging
import os
import secrets
import socket
import tempfile
import threading
import weakref

from abreast.errors import AbreastError, UsageError
from abreast.fork_server import ForkServer, Worker
from abreast.sandbox.confinement import missing_features
from abreast.sandbox.interpreter import Interpreter

_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that the order of a set never changes a result
    "PYTHONDONTWRITEBYTECODE": "1",
    "MALLOC_ARENA_MAX": "1",  # each further arena reserves 64 MB of the memory limit
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "PYTHONHOME")

log = logging.getLogger(__name__)


class Sandbox:
    """Starts interpreters, in a few milliseconds each. Any thread may call it.

    `memory` is the bytes that each may allocate. With `unsafe`, protections that the kernel lacks
    are left out; without it, their lack raises UsageError.
    """

    def __init__(self, memory: int, unsafe: bool = False) -> None:
        if (missing := missing_features()) and not unsafe:
            raise UsageError(
                f"cannot sandbox code here: this system has no {' and no '.join(missing)}. It "
                "takes Linux 5.13 or later with Landlock enabled. To let generated code run with "
                "your own rights, give --unsafe-code (in Python, abreast.CodeGrader(unsafe=True))"
            )
        if missing:
            log.warning("Code runs without %s, so it is not confined.", " and ".join(missing))
        needed = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
        self._server = ForkServer(
            "abreast.sandbox.supervisor:setup",
            str(memory),
            *missing,
            env=_ENVIRONMENT | needed,
            inherit_env=False,
        )
        self._interpreters: weakref.WeakSet[Interpreter] = weakref.WeakSet()
        self._folders = weakref.WeakKeyDictionary[socket.socket, str]()  # of each supervisor
        self._lock = threading.Lock()
        self._is_closed = False

    def interpreter(self) -> Interpreter:
        """A new interpreter, which the caller must close."""
        try:
            supervisor = self._server.take()
            scratch = self._folders.setdefault(supervisor.connection, _new_scratch_path())
            interpreter = Interpreter(supervisor, scratch, self._release)
        except OSError as error:
            raise AbreastError(f"the sandbox failed: {error}") from None
        with self._lock:
            self._interpreters.add(interpreter)
        return interpreter

    def close(self) -> None:
        """Start no more interpreters, and interrupt those that are open."""
        with self._lock:
            self._is_closed = True
            self._server.close()
            for interpreter in self._interpreters:
                interpreter.interrupt()

    def _release(self, supervisor: Worker) -> None:
        with self._lock:
            if self._is_closed:
                supervisor.connection.close()
            else:
                self._server.release(supervisor)


def _new_scratch_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"abreast-code-{secrets.token_hex(12)}")
