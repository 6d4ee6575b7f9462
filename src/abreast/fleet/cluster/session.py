"""This process's connection to Ray, which its fleets share with one another and with the user."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from abreast.errors import ReplicaError, UsageError

T = TypeVar("T")

_JOIN_SECONDS = 60.0  # unless a start timeout is given
_HOW = "start one with `ray start --head`, or give its head's address as --ray HOST:PORT"

_joining = asyncio.Lock()  # all fleets run on one event loop
_address: str | None = None  # set if we made the connection, and not the user
_fleets = 0


async def join(address: str, start_timeout: float | None) -> None:
    """Connect, unless this process is connected already. Call `leave` afterwards."""
    global _fleets
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray: pip install 'abreast[ray]'")
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    seconds = start_timeout or _JOIN_SECONDS
    try:
        async with _joining, asyncio.timeout(seconds):
            if not is_joined():
                await _check(address)
            await in_daemon_thread(lambda: _connect(address))
    except TimeoutError:
        raise ReplicaError(
            f"Ray ({address}) did not let this process join within {seconds:g} s. "
            "It must run on one of the cluster's nodes, with the same version of Ray"
        ) from None
    _fleets += 1


def leave() -> None:
    global _address, _fleets
    _fleets -= 1
    if _address and not _fleets:
        _address = None
        sys.modules["ray"].shutdown()


def is_joined() -> bool:
    """Whether Ray is connected.

    Check it during shutdown: a call after Ray has disconnected would start a new cluster.
    """
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Run a Ray call in a thread that cannot delay our exit: it blocks while the head is down."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


async def _check(address: str) -> None:
    """Refuse a wrong address at once. Ray would try it for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(
            f"--ray, or else RAY_ADDRESS, takes the HOST:PORT that `ray start` prints, not "
            f"{address!r}. Run abreast on one of that cluster's nodes"
        )
    try:
        _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except OSError:
        raise UsageError(f"there is no Ray cluster at {address}: {_HOW}") from None
    writer.close()


def _connect(address: str) -> None:
    global _address
    # Ray's handler would answer SIGTERM, which asks a server to drain, with a stack dump.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # Under `uv run`, Ray would upload the working folder, with its checkpoints and runs.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in ("auto", _address) and not _is_same(address, joined):
            raise UsageError(f"this process is part of the Ray cluster at {joined}, not {address}")
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        with contextlib.suppress(Exception):
            ray.shutdown()
        if address == "auto" and isinstance(error, ConnectionError):
            raise UsageError(f"no Ray cluster was found: {_HOW}") from None
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from None
    _address = address


def _is_same(given: str, joined: str) -> bool:
    (host, _, port), (head, _, head_port) = given.rpartition(":"), joined.rpartition(":")
    with contextlib.suppress(OSError, UnicodeError):
        host = socket.gethostbyname(host)
    return port == head_port and (host == head or host.startswith("127."))
