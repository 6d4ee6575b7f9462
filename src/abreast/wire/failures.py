"""Errors as HTTP statuses and bodies, in both directions."""

from typing import Any

import msgspec

from abreast.errors import AbreastError, ReplicaError, RequestError


class Refusal(RequestError):
    """A request that a server turns down with a 4xx status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Busy(ReplicaError):
    """429 or 503: nothing is wrong with the request, but it should come back later."""

    def __init__(self, message: str, status: int = 503, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def status_of(error: Exception) -> int:
    if isinstance(error, Refusal | Busy):
        return error.status
    if not isinstance(error, AbreastError):
        return 500
    return 502 if isinstance(error, ReplicaError) else 400


def message_of(error: Exception) -> str:
    """An error that we did not expect may say nothing without its type."""
    return str(error) if isinstance(error, AbreastError) else f"{type(error).__name__}: {error}"


def error_for(status: int, message: str, retry_after: str = "") -> AbreastError:
    if status in (429, 503):
        return Busy(message, status, int(retry_after) if retry_after.isdecimal() else 0)
    return Refusal(message, status) if 400 <= status < 500 else ReplicaError(message)


def error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message_of(error), "type": kind, "param": None, "code": status}}


def error_message(body: bytes) -> str:
    """The message in any server's error body: nested, flat (SGLang), FastAPI's or plain text."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return " ".join(str(found).split())[:600]


def event_error(event: bytes) -> AbreastError | None:
    """The error that a streamed event reports, if it reports one."""
    if b'"error"' not in event:
        return None
    try:
        body = msgspec.json.decode(event)
    except ValueError:
        return None
    if not isinstance(body, dict) or not (body.get("error") or body.get("object") == "error"):
        return None
    detail = body["error"] if isinstance(body.get("error"), dict) else body
    code = detail.get("code")
    return error_for(code if isinstance(code, int) else 500, error_message(event))
