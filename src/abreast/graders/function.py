"""A user's own function as a Grader."""

import asyncio
import copy
import inspect
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from abreast.errors import AbreastError, UsageError
from abreast.graders.grader import GraderCapabilities, Score
from abreast.model import Chunk, Message
from abreast.reasoning import MARKERS, strip_end_tokens, strip_reasoning
from abreast.row import Response, Row
from abreast.user_code import import_module_of

_TIMEOUT_SECONDS = 600
_MARKER = re.compile(f"({'|'.join(map(re.escape, [*MARKERS, *MARKERS.values()]))})")
_ARGUMENTS: dict[str, Callable[[Row, Response], Any]] = {
    "response": lambda row, response: (
        response.image or strip_reasoning(response.text, response.cut)
    ),
    "full_response": lambda row, response: response.text,
    "label": lambda row, response: row.label,
    "prompt": lambda row, response: row.prompt,
    "images": lambda row, response: row.request.images,
    "row": lambda row, response: {"id": row.id} | row.columns,
}
# These go only to a function that names them. One with **kwargs may pass its arguments on.
_NAMED_ARGUMENTS: dict[str, Callable[[Row, Response], Any]] = {
    "reasoning": lambda row, response: _reasoning(response),
    "tool_calls": lambda row, response: copy.deepcopy(list(response.tool_calls)),
    "transcript": lambda row, response: copy.deepcopy(_transcript(row, response)),
    "reward": lambda row, response: response.reward,
}
_ALL_ARGUMENTS = _ARGUMENTS | _NAMED_ARGUMENTS


class FunctionGrader:
    """Calls the function with the arguments that it names, and turns its result into a Score."""

    fingerprint = None  # scores are never kept, because the function may have changed

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.name = name or _name(function)
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.slots = 64 if self._is_async else 8
        parameters = inspect.signature(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._wanted = [name for name in _ARGUMENTS if takes_any or name in parameters]
        self._wanted += [name for name in _NAMED_ARGUMENTS if name in parameters]
        try:
            inspect.signature(function).bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise UsageError(
                f"cannot call the grader {self.name} ({error}). "
                f"Name its parameters from: {', '.join(_ALL_ARGUMENTS)}"
            ) from None
        self.capabilities = GraderCapabilities(reads_sample=bool(self._wanted))

    async def grade(self, row: Row, response: Response) -> Score:
        arguments = {name: _ALL_ARGUMENTS[name](row, response) for name in self._wanted}
        call = partial(self._function, **arguments)
        running = asyncio.ensure_future(call() if self._is_async else _in_thread(call))
        try:
            await asyncio.wait([running], timeout=_TIMEOUT_SECONDS)
        finally:
            is_late = running.cancel()
        if is_late:
            raise AbreastError(f"it did not return within {_TIMEOUT_SECONDS} s")
        return _as_score(running.result())

    async def aclose(self) -> None:
        pass


def import_grader(spec: str) -> Any:
    """What `package.module:name` or `path/to/file.py:name` refers to."""
    place, _, name = spec.rpartition(":")
    module = import_module_of(place, f"the grader {spec}")
    try:
        return getattr(module, name)
    except AttributeError as error:
        raise UsageError(f"cannot load the grader {spec}: AttributeError: {error}") from None


def _reasoning(response: Response) -> str:
    """The reasoning that the model told apart, or else the text between reasoning markers."""
    if response.reasoning:
        return response.reasoning
    first, *rest = _MARKER.split(response.text)
    pieces = [first] if rest and rest[0] not in MARKERS else []  # the prompt opened it
    pieces += [
        text for marker, text in zip(rest[::2], rest[1::2], strict=True) if marker in MARKERS
    ]
    return "\n".join(strip_end_tokens(text).removeprefix("<|message|>").strip() for text in pieces)


def _transcript(row: Row, response: Response) -> list[Message]:
    """An episode's messages, or else the row's with the reply after them."""
    if response.transcript:
        return list(response.transcript)
    reply = Chunk(
        text=strip_reasoning(response.text, response.cut),
        reasoning=_reasoning(response),
        tool_calls=list(response.tool_calls),
    )
    return [*(row.request.messages or [{"role": "user", "content": row.prompt}]), reply.message()]


def _in_thread(call: Callable[[], Any]) -> asyncio.Future[Any]:
    """Run a call in a daemon thread, so that one that hangs cannot keep the process alive."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # a future cannot carry SystemExit or StopIteration
            future.set_exception(AbreastError(f"{type(error).__name__}: {error}"))

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)


def _as_score(result: Any) -> Score:
    if isinstance(result, Score):
        return result
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in fields:
        raise AbreastError(f"it returned {result!r:.80}, which has no `score`")
    value, answer = fields.pop("score"), fields.pop("answer", None)
    reason = fields.pop("reason", "") or ("the grader returned None" if value is None else "")
    score = Score(value, answer, reason, details=fields)
    if isinstance(metrics := fields.get("metrics"), Mapping):
        with suppress(AbreastError):  # one that does not hold numbers is only a detail
            return Score(value, answer, reason, details=fields, metrics=dict(metrics))
    return score


def _name(function: Callable[..., Any]) -> str:
    """The function's name with its module, so that one called `math` is not taken for ours."""
    named: Any = function if hasattr(function, "__name__") else type(function)
    return f"{named.__module__}:{named.__name__}"
