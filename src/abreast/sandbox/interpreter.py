"""The caller's side of one confined process: it sends code, and reads how that ended."""

import json
import os
import secrets
import select
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Self

import msgspec
from msgspec.structs import replace

from abreast.errors import AbreastError, cause_of
from abreast.fork_server import WAIT_SECONDS, Worker
from abreast.sandbox.child import Report
from abreast.sandbox.confinement import MAX_FILE_BYTES
from abreast.sandbox.messages import Mode, Outcome, receive, send
from abreast.sandbox.scratch import remove_folder

_TOO_MUCH_OUTPUT = Outcome("limit", f"its output reached {MAX_FILE_BYTES >> 20} MB")
_FALSE_REPORT = Outcome("crashed", "it wrote to the sandbox's own connection")


class Interpreter:
    """One confined Python process with a scratch folder. Its snippets share their globals.

    Its methods block, and one thread may use it at a time. Between snippets it is suspended.
    """

    def __init__(self, supervisor: Worker, scratch: str, release: Callable[[Worker], None]) -> None:
        self._worker, self._release = supervisor, release
        self._supervisor: socket.socket | None = supervisor.connection  # until it is given back
        self._scratch = scratch
        with ExitStack() as files:
            self._channel, theirs = socket.socketpair()
            files.enter_context(self._channel)
            # Files and not pipes: RLIMIT_FSIZE bounds them, and nothing has to drain them.
            self._streams = [files.enter_context(_unnamed_file()) for _ in range(3)]
            with theirs:
                shared = [file.fileno() for file in (theirs, *self._streams)]  # type: ignore[attr-defined]
                send(supervisor.connection, self._scratch, shared)
            self._channel.settimeout(WAIT_SECONDS)
            if (greeting := self._channel.recv(4096)) != b"\n":
                self._end()
                raise OSError(greeting.decode().strip() or "its process did not start")
            self._channel.setblocking(False)
            self._files = files.pop_all()

    def run(self, code: str, seconds: float, mode: Mode = "statements", stdin: str = "") -> Outcome:
        """Run a snippet of code, and say how it ended.

        After a crash, a timeout, a limit or `os._exit`, the process is gone and can run no more.

        Raises:
            AbreastError: The sandbox failed, which says nothing about the code.
        """
        if self._supervisor is None:
            return Outcome("crashed", "the interpreter had already ended")
        token = secrets.token_hex(16)
        try:
            self._reset_streams(stdin.encode(errors="replace"))
            send(self._supervisor, float(seconds))
            request = json.dumps([token, code, mode]).encode() + b"\n"
            outcome, is_alive = self._exchange(self._supervisor, request, token.encode(), seconds)
            send(self._supervisor, "pause")  # so that its threads stop between snippets
            stdout, stderr = map(_content, self._streams[1:])
        except (OSError, EOFError) as error:
            outcome = Outcome("sandbox_failed", cause_of(error))
        if outcome.ending == "sandbox_failed":
            self._end()
            raise AbreastError(f"the sandbox failed: {outcome.error}")
        if max(len(stdout), len(stderr)) >= MAX_FILE_BYTES:
            outcome, is_alive, stdout, stderr = _TOO_MUCH_OUTPUT, False, stdout[:999], stderr[:999]
        if not is_alive:
            self._end()
        return replace(outcome, stdout=stdout, stderr=stderr)

    def interrupt(self) -> None:
        """End the process, from any thread. A `run` in progress raises."""
        if supervisor := self._supervisor:
            with suppress(OSError):
                supervisor.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """End the process, and wait until it and its files are gone."""
        with self._files:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset_streams(self, stdin: bytes) -> None:
        for stream, content in zip(self._streams, (stdin, b"", b""), strict=True):
            stream.truncate(0)
            if content and os.pwrite(stream.fileno(), content, 0) < len(content):
                raise OSError("there is no room for its input")
            stream.seek(0)

    def _exchange(
        self, supervisor: socket.socket, request: bytes, token: bytes, seconds: float
    ) -> tuple[Outcome, bool]:
        """The child's report on a request, or else the supervisor's; and whether it may go on."""
        report, events = bytearray(), select.poll()
        events.register(supervisor, select.POLLIN)
        events.register(self._channel, select.POLLIN | select.POLLOUT)
        while True:
            # Waiting for a processor is not charged to the code, so allow for a very busy machine.
            if not (ready := dict(events.poll(1000 * (WAIT_SECONDS + 20 * seconds)))):
                raise OSError("its supervisor does not answer")
            if supervisor.fileno() in ready:
                return receive(supervisor, Outcome)[0], False
            try:
                if ready[self._channel.fileno()] == select.POLLOUT:
                    if not (request := request[self._channel.send(request) :]):
                        events.modify(self._channel, select.POLLIN)
                elif piece := self._channel.recv(1 << 16):
                    report += piece
                else:
                    raise ConnectionError
            except ConnectionError:  # the supervisor will say why
                events.unregister(self._channel)
            if len(report) > MAX_FILE_BYTES:
                return _TOO_MUCH_OUTPUT, False
            if report.endswith(b"\n") or not report.startswith(token[: len(report)]):
                outcome = _read_report(report, token)
                return outcome, outcome is not _FALSE_REPORT

    def _end(self) -> None:
        """Have the supervisor kill its child and clean up, and keep it for the next interpreter."""
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is None:
            return
        with suppress(OSError):  # after `interrupt`, it ends without being told
            send(supervisor, "end")
        try:
            while receive(supervisor, Outcome | None)[0]:  # type: ignore[arg-type]
                pass
            self._release(self._worker)
        except (OSError, EOFError):
            supervisor.close()
            remove_folder(self._scratch)  # the supervisor may have been killed


def _unnamed_file() -> IO[bytes]:
    if sys.platform == "linux":  # Landlock lets code open this kind again, as /dev/stdin
        return open(os.memfd_create("stream"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _content(stream: IO[bytes]) -> bytes:
    return os.pread(stream.fileno(), os.fstat(stream.fileno()).st_size, 0)


def _read_report(report: bytearray, token: bytes) -> Outcome:
    if report.startswith(token):
        with suppress(ValueError, RecursionError):
            return Outcome(*msgspec.json.decode(report[len(token) :], type=Report))
    return _FALSE_REPORT
