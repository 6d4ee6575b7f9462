"""One route for each trainer's protocol. docs/rewards.md describes them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from abreast.errors import AbreastError, RequestError
from abreast.graders.grader import capabilities_of
from abreast.limits import MAX_PROMPT, check_limit
from abreast.reasoning import strip_end_tokens
from abreast.row import Response, Row
from abreast.server.admin import health
from abreast.server.bodies import decode_object, read_bytes, read_pieces
from abreast.server.rewards.editscore import EditScoreBatch
from abreast.server.rewards.items import has_images, read_item, with_finish_reason
from abreast.server.rewards.scorer import ReadItem, Scorer
from abreast.server.service import SERVICE, json_response
from abreast.wire.failures import Busy, status_of
from abreast.wire.rewards import (
    REWARD_PATH,
    Reward,
    has_special_tokens,
    openrlhf_items,
    response_in_query,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

SCORER = web.AppKey("scorer", Scorer)
routes = web.RouteTableDef()
routes.get("/ping")(health)

_LARGE_BODY = 1 << 20
# Decoding has threads of its own. Judges need the loop's default ones to start on the first items.
_decoders = ThreadPoolExecutor(8, "abreast-decode")


@routes.post(REWARD_PATH)
async def reward(http: web.Request) -> web.Response:
    body = await _read_json(http)
    marked = partial(with_finish_reason, has_end_tokens=_has_end_tokens(http, {}))
    if "items" not in body:
        return json_response(await _score_one(http, marked(body)))
    if not isinstance(items := body["items"], list):
        raise RequestError("`items` must be a list")
    rewards = await _score(http, len(items), lambda at: _item(http, marked(items[at]), at))
    return json_response({"results": rewards})


@routes.post("/reward/slime")
async def slime(http: web.Request) -> web.Response:
    item = await _read_json(http)
    result = await _score_one(http, with_finish_reason(item, _has_end_tokens(http, item)))
    response = json_response(result.reward)
    if result.score is None:
        response.headers["X-Abreast-Unscored"] = ascii(result.reason)[1:-1][:300]
    return response


@routes.post("/get_reward")
async def openrlhf(http: web.Request) -> web.Response:
    samples = openrlhf_items(await _read_json(http))
    _has_end_tokens(http, {})  # a bad setting refuses the request, and not each sample

    async def read(position: int) -> tuple[Row, Response]:
        query, prompt, label = samples[position]
        if not isinstance(query, str) or not isinstance(prompt, str | None):
            raise RequestError("a query and its prompt must be text")
        check_limit("the query", max(len(query), len(prompt or "")), "characters", MAX_PROMPT)
        split = partial(response_in_query, query, prompt or "")
        response = await _in_thread(split) if len(query) > _LARGE_BODY else split()
        item = {"prompt": prompt, "response": response, "label": label}
        item = with_finish_reason(item, _has_end_tokens(http, item))
        return await _item(http, item | {"response": strip_end_tokens(response)}, position)

    def column(values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else values  # OpenRLHF wants no list for one sample

    results = await _score(http, len(samples), read)
    rewards = column([result.reward for result in results])
    logs = {"unscored": column([float(result.score is None) for result in results])}
    reasons = column([result.reason for result in results])
    return json_response(
        {"rewards": rewards, "scores": rewards, "extra_logs": logs, "reasons": reasons}
    )


@routes.post("/")
async def editscore(http: web.Request) -> web.Response:
    try:
        pieces = await read_pieces(http)  # first, or its client sees a refusal as a reset
        http.app[SERVICE].ready_info()
        batch = await _in_thread(EditScoreBatch, pieces)
        rewards = await _score(http, len(batch), lambda position: _in_thread(batch.item, position))
    except AbreastError as error:
        log.warning("an EditScore request got %d: %s", status_of(error), error)
        headers = {"Retry-After": "1"} if isinstance(error, Busy) else None
        body = {"error": str(error), "details": f"POST / failed with {status_of(error)}: {error}"}
        return web.json_response(body, status=status_of(error), headers=headers)
    reply = await _in_thread(batch.reply, rewards)
    return web.Response(body=reply, content_type="application/octet-stream")


async def _read_json(http: web.Request) -> dict[str, Any]:
    raw = await read_bytes(http)
    return await _in_thread(decode_object, raw) if len(raw) > _LARGE_BODY else decode_object(raw)


def _has_end_tokens(http: web.Request, item: dict[str, Any]) -> bool:
    """Whether the trainer keeps the special token that ends a finished response.

    With slime and OpenRLHF, a missing end token is the only sign that a response was cut. Unless
    the URL's `end_tokens` says, they count as kept if the prompt has special tokens.
    """
    setting = http.query.get("end_tokens") if http.query_string else None
    if setting not in (None, "kept", "skipped"):
        raise RequestError(f"end_tokens must be kept or skipped, not {setting!r:.40}")
    return setting == "kept" if setting else has_special_tokens(item.get("prompt"))


async def _item(http: web.Request, item: Any, position: int) -> tuple[Row, Response]:
    read = partial(read_item, item, position, capabilities_of(http.app[SCORER].grader))
    return await _in_thread(read) if has_images(item) else read()


async def _score_one(http: web.Request, item: dict[str, Any]) -> Reward:
    """The reward of a request with one item. If that is malformed, the request is refused."""
    pair = await _item(http, item, 0)

    async def read(_: int) -> tuple[Row, Response]:
        return pair

    return (await _score(http, 1, read))[0]


async def _score(http: web.Request, count: int, read: ReadItem) -> list[Reward]:
    service = http.app[SERVICE]
    service.ready_info()
    with service.admitted(count):
        return await http.app[SCORER].score(count, read)


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(_decoders.submit(work, *arguments))
