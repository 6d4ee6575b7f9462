"""Converts errors to HTTP statuses and bodies, and back."""

from typing import Any

import msgspec

from abreast.errors import AbreastError, ReplicaError, RequestError

UNFINISHED = "the reply ended without a finish reason"

# OpenAI's code for a spent quota, the same as LiteLLM passes it on, and LiteLLM's own.
_OUT_OF_MONEY = (
    b"insufficient_quota",
    b"OpenAIException - You exceeded your current quota",
    b"budget_exceeded",
)


class Refusal(RequestError):
    """A server refused the request with a 4xx status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Busy(ReplicaError):
    """A server answered 429 or 503. The request is valid, and should be sent again later."""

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
    """An error's message for a client. An unexpected error's type is added to its text."""
    return str(error) if isinstance(error, AbreastError) else f"{type(error).__name__}: {error}"


def error_for(status: int, message: str, retry_after: str = "") -> AbreastError:
    """The error to raise for a server's failed reply."""
    if status in (429, 503):
        return Busy(message, status, int(retry_after[:9]) if retry_after.isdecimal() else 0)
    return Refusal(message, status) if 400 <= status < 500 else ReplicaError(message)


def error_in_body(status: int, body: bytes, retry_after: str = "") -> AbreastError:
    """The error that another server's reply stands for."""
    if status == 429 and any(sign in body for sign in _OUT_OF_MONEY):  # waiting would not help
        return Refusal(error_message(body), 402)
    return error_for(status, error_message(body), retry_after)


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
    except (ValueError, RecursionError):
        return None
    if not isinstance(body, dict) or not (body.get("error") or body.get("object") == "error"):
        return None
    detail = body["error"] if isinstance(body.get("error"), dict) else body
    code = detail.get("code")
    return error_in_body(code if isinstance(code, int) else 500, event)
