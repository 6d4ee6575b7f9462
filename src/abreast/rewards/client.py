"""The client of the `/reward` route."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec

from abreast import blocking
from abreast.data.cells import as_json
from abreast.data.image_cells import read_image
from abreast.errors import ReplicaError, RequestError
from abreast.fleet.settings import server_root
from abreast.graders import Score
from abreast.wire.content import data_url
from abreast.wire.failures import Busy, Refusal
from abreast.wire.rewards import REWARD_PATH, Reward

log = logging.getLogger(__name__)

Item = Mapping[str, Any]
_MAX_PAUSE_SECONDS = 2.0


class _Results(msgspec.Struct):
    results: list[Reward]


class RewardClient:
    r"""Gets scores from `abreast serve --reward`.

    It holds no connection, so any thread, event loop or forked process may use it, and it can be
    pickled.

    Args:
        url: The server's address.
        api_key: The server's key. By default, `ABREAST_API_KEY`.
        wait: Seconds to wait for a server that is not up, is loading or is full.
        timeout: Seconds that one call may take.
        retries: More tries after a call breaks or times out.

    Raises:
        ReplicaError: From a call, once `wait` or `retries` is used up.
        RequestError: From a call that the server refuses.

    Example:
        >>> client = abreast.RewardClient("http://127.0.0.1:8000")
        >>> client.score(r"\boxed{0.75}", label="3/4")
        1.0
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        wait: float = 600.0,
        timeout: float = 600.0,
        retries: int = 3,
    ) -> None:
        self.url = server_root(url).removesuffix(REWARD_PATH)
        self._key = api_key or os.getenv("ABREAST_API_KEY")
        self._wait, self._timeout, self._retries = wait, timeout, retries

    def score(self, response: str = "", **fields: Any) -> float:
        """The score of one item, with the fields that `grade` lists.

        Raises RequestError, with the server's reason, if the item gets no score.
        """
        return blocking.run(self.ascore(response, **fields))

    async def ascore(self, response: str = "", **fields: Any) -> float:
        """The async form of `score`."""
        (score,) = await self.agrade([{"response": response, **fields}])
        if score.value is None:
            raise RequestError(f"{self.url} gave no score: {score.reason}")
        return score.value

    def grade(self, items: Iterable[Item]) -> list[Score]:
        """A Score for each item, in order. An item that cannot be graded has the value None.

        An item has `response`, `label`, `prompt`, `images`, `edited_image` and any columns, as
        its grader needs, and `finish_reason="length"` if the response was cut off.
        Images are Pillow images, paths or files' bytes.
        """
        return blocking.run(self.agrade(items))

    async def agrade(self, items: Iterable[Item]) -> list[Score]:
        """The async form of `grade`."""
        body = await asyncio.to_thread(_encode, items)
        try:
            results = msgspec.json.decode(await self._send(body), type=_Results).results
        except msgspec.DecodeError as error:
            raise ReplicaError(f"{self.url} is not a reward server: {error}") from None
        return [Score(r.score, r.answer, r.reason, details=r.details) for r in results]

    async def _send(self, body: bytes) -> bytes:
        from abreast.fleet.clients.errors import Unreachable

        waiting_since: float | None = None
        failures, pause = 0, 0.05
        while True:
            try:
                return await self._post(body)
            except (Unreachable, Busy) as error:
                if waiting_since is None:
                    waiting_since = time.monotonic()
                    log.warning("waiting up to %g s for %s: %s", self._wait, self.url, error)
                if time.monotonic() - waiting_since >= self._wait:
                    problem = f"{self.url} was not ready in {self._wait:g} s: {error}"
                    raise ReplicaError(problem) from None
            except ReplicaError as error:
                if (failures := failures + 1) > self._retries:
                    raise ReplicaError(f"{self.url} failed {failures} times: {error}") from None
            except Refusal as refusal:
                hint = ". Was it started with --reward?" if refusal.status == 404 else ""
                problem = f"{self.url} answered {refusal.status}: {refusal}{hint}"
                raise RequestError(problem) from None
            await asyncio.sleep(pause := min(2 * pause, _MAX_PAUSE_SECONDS))

    async def _post(self, body: bytes) -> bytes:
        from abreast.fleet.clients.http import HttpClient

        async with aclosing(HttpClient(self.url, self._key)) as http:
            return await http.read(REWARD_PATH, body, seconds=self._timeout)


def _encode(items: Iterable[Item]) -> bytes:
    if isinstance(items, Mapping):
        raise RequestError("grade takes a list of items: put this one in a list")
    try:
        return msgspec.json.encode({"items": list(map(_as_json_item, items))})
    except UnicodeEncodeError as error:
        raise RequestError(f"an item's text is not valid Unicode: {error}") from None


def _as_json_item(item: Item) -> dict[str, Any]:
    def encoded(image: Any) -> str:
        return data_url(read_image(image, Path()))

    plain: dict[str, Any] = as_json(item)
    if (images := item.get("images")) is not None:
        listed = images if isinstance(images, list | tuple) else [images]
        plain["images"] = list(map(encoded, listed))
    if item.get("edited_image") is not None:
        plain["edited_image"] = encoded(item["edited_image"])
    return plain
