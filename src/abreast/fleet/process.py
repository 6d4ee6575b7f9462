"""A replica's process tree, port and log."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from msgspec import Struct

from abreast.fleet import keeper
from abreast.fleet.devices import Place

HOST = "127.0.0.1"
_TAIL_LINES = 20
_MARK = "ABREAST_REPLICA"  # a variable that all of one replica's descendants inherit


class Launch(Struct, frozen=True):
    """How to start one replica."""

    command: list[str]
    environment: dict[str, str | None]  # changes to ours; None removes a variable
    place: Place


def reserve_port() -> socket.socket:
    """Hold a free port for a replica, through all its restarts, so that nothing else gets it.

    The socket never listens. Sharing is allowed only after the bind, so the port is one that
    nobody else holds; from then on the system hands it only to a server that names it.
    """
    holder = socket.socket()
    holder.bind((HOST, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return holder


class Process:
    """A launched command, under a keeper in a session of its own, away from Ctrl-C."""

    def __init__(self, launch: Launch, log: Path) -> None:
        self._log = log
        self._mark = secrets.token_hex(8)
        cores = ",".join(map(str, launch.place.cores))
        with log.open("ab") as file:
            self._log_start = file.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, str(os.getpid()), cores, *launch.command],
                env=_environment(launch) | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid = self._keeper.pid
        self.ended = asyncio.Event()
        threading.Thread(target=self._wait, args=[asyncio.get_running_loop()], daemon=True).start()

    @property
    def status(self) -> int | None:
        return self._keeper.returncode

    def ending(self) -> str:
        status = self.status or 0
        number = -status if status < 0 else status - 128
        if number == signal.SIGKILL:
            return "it was killed (SIGKILL), as happens when memory runs out"
        if number in set(signal.Signals):
            return f"it was ended by {signal.Signals(number).name}"
        return f"it exited with status {status}"

    def log_tail(self) -> str:
        """The end of what this process wrote, to follow a message."""
        try:
            with self._log.open("rb") as file:
                file.seek(max(self._log_start, self._log.stat().st_size - 16384))
                text = file.read().decode(errors="replace")
        except OSError as error:
            return f"\nIts log cannot be read: {error}"
        lines = [line for line in re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text).splitlines() if line]
        if not lines:
            return f"\nIts log is empty ({self._log})."
        return f"\nThe end of its log ({self._log}):" + "".join(
            f"\n  {line:.500}" for line in lines[-_TAIL_LINES:]
        )

    async def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), seconds)
        return self.ended.is_set()

    async def stop(self) -> None:
        self._keeper.terminate()
        self._keeper.send_signal(signal.SIGCONT)
        if not await self.ends_within(keeper.GRACE_SECONDS + 3):
            self._keeper.kill()
            await self.ends_within(3)

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._keeper.wait() < 0:  # the keeper itself was killed, before it could clean up
            self._kill_orphans()
        loop.call_soon_threadsafe(self.ended.set)

    def _kill_orphans(self) -> None:
        import psutil

        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in psutil.process_iter():  # for those that left the group
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == self._mark:
                    process.kill()


def _environment(launch: Launch) -> dict[str, str]:
    # Engines call their own ports too, which must not go through the user's proxy.
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = listed if listed == "*" else ",".join(filter(None, [listed, HOST, "localhost"]))
    changes = {"no_proxy": direct, "NO_PROXY": direct, "PYTHONUNBUFFERED": "1"}
    if launch.place.gpus:
        changes["CUDA_VISIBLE_DEVICES"] = ",".join(launch.place.gpus)
    merged = {**os.environ, **changes, **launch.environment}
    return {name: value for name, value in merged.items() if value is not None}
