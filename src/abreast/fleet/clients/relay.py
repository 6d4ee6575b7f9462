"""Passes a client's own request to an outside engine, so that tools and vendor options survive."""

import re
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from msgspec import Struct

from abreast.errors import ReplicaError
from abreast.fleet.clients.limits import ReplyLimit
from abreast.fleet.clients.openai import OpenAIClient
from abreast.fleet.state.request import RequestState
from abreast.model import MAX_TOP_LOGPROBS
from abreast.wire import sse
from abreast.wire.failures import UNFINISHED, event_error

# Inside a JSON string the quotes would be escaped, so generated text cannot match this.
_FINISHED = re.compile(rb'"finish_reason": ?(?:"[^"]|{)')
_LONGEST_PROMPT = 1 << 20

Emit = Callable[[bytes], object]


class RelayRequest(Struct, frozen=True, kw_only=True):
    path: str
    body: bytes  # a JSON object, as the client sent it
    fields: dict[str, Any]  # the same, decoded; long data URLs may be shortened
    additions: dict[str, Any] = {}  # fields to set, such as a seed
    choices: int = 1


class RelayResponse(Struct, frozen=True):
    """A reply that is not a stream."""

    status: int
    content_type: str
    body: bytes


async def relay(
    remote: OpenAIClient, state: RequestState, request: RelayRequest, emit: Emit
) -> RelayResponse | None:
    """One attempt. A stream's events, but for `[DONE]`, go to `emit`. Other replies return."""
    http, limit = remote.http, _limit(request, state.budget)
    async with http.post(request.path, *_body(request, remote.fields)) as response:
        if response.status == 200 and response.content_type == sse.CONTENT_TYPE:
            await _relay_events(http.events(response, limit), state, request.choices, emit)
            return None
        if response.status == 200:
            body = await http.body(response, limit)
            http.progress += 1
        else:
            body = await http.error_body(response)
            if isinstance(error := await remote.error_of(response, body), ReplicaError):
                raise error
        return RelayResponse(response.status, response.content_type, body)


def _limit(request: RelayRequest, budget: int) -> ReplyLimit:
    """The limit on a reply to a body whose options we do not read, so it assumes the largest."""
    asked = any(value for name, value in request.fields.items() if "logprob" in name)
    logprobs = (MAX_TOP_LOGPROBS + 1) * asked
    # SGLang's own stream repeats all the text so far in each event.
    repeats = min(budget // 64, 1024) * (request.path == "/generate")
    prompt = request.choices * min(len(request.body), _LONGEST_PROMPT)
    return ReplyLimit.for_tokens(prompt, budget + request.choices, logprobs + repeats, logprobs)


def _body(request: RelayRequest, defaults: dict[str, Any]) -> list[bytes | memoryview]:
    missing = {name: value for name, value in defaults.items() if name not in request.fields}
    additions = missing | request.additions
    if not additions:
        return [request.body]
    if not request.fields or additions.keys() & request.fields.keys():
        return [msgspec.json.encode(msgspec.json.decode(request.body) | additions)]
    # Splicing spares a body full of images from being encoded again.
    rest = memoryview(request.body)[request.body.index(b"{") + 1 :]
    return [msgspec.json.encode(additions)[:-1] + b",", rest]


async def _relay_events(
    stream: AsyncIterator[list[bytes]], state: RequestState, choices: int, emit: Emit
) -> None:
    finished = 0
    async for events in stream:
        error = next(filter(None, map(event_error, events)), None)
        if error and not state.delivered:
            raise error
        passed = [event for event in events if event != sse.DONE and not event_error(event)]
        state.note_progress(delivered=bool(passed))
        if passed:
            finished += sum(len(_FINISHED.findall(event)) for event in passed)
            emit(b"".join(map(sse.frame, passed)))
        if error:
            raise error
    if finished < choices:
        raise ReplicaError(UNFINISHED)
