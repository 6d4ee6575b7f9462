"""The ways in which a connection fails, as our errors."""

import aiohttp

from abreast.errors import ReplicaError, cause_of, os_cause


class Unreachable(ReplicaError):
    """No connection could be made."""


class NotListening(Unreachable):
    """The machine answered, and nothing has that port."""


class NoResponse(ReplicaError):
    """A connection was made, and no answer came in time."""


def connection_error(url: str, error: Exception) -> ReplicaError:
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return Unreachable(
            f"cannot connect to the proxy {error.host}:{error.port}, "
            f"which the environment's variables name for {url}"
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        if type(error) is aiohttp.ClientConnectorError:
            return connect_error(url, error.os_error)
        return Unreachable(f"cannot connect to {url}: {error.os_error}")  # DNS or TLS
    if isinstance(error, TimeoutError):
        return NoResponse(f"{url} does not answer")
    return ReplicaError(f"the connection to {url} broke: {cause_of(error)}")


def connect_error(url: str, error: OSError) -> Unreachable:
    """The error for a socket that could not be connected."""
    if isinstance(error, ConnectionRefusedError):
        return NotListening(f"nothing is listening at {url}")
    return Unreachable(f"cannot connect to {url}: {os_cause(error)}")
