"""Finds out whether a reply began inside reasoning that its prompt opened.

Some chat templates end the prompt with the opening marker, so a reply that never ends its
reasoning shows no marker at all.
"""

import asyncio
import logging

from abreast import reasoning
from abreast.errors import ReplicaError, cause_of
from abreast.model import Model, Request
from abreast.row import turn_text
from abreast.runs.folder.schema import ReplyEntry

log = logging.getLogger(__name__)

_SECONDS = 10
_TRIES_FOR_A_REPLY = 3
_TRIES_FOR_A_RUN = 9  # after so many failures the model is not asked again


class ReasoningProbe:
    """Asks the model how its prompts end, once for each set of template arguments."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # The token ids of the marker that would close the reasoning, or None if none is opened.
        self._closing: dict[str, list[int] | None] = {}
        self._tries_left = _TRIES_FOR_A_RUN
        self._asking = asyncio.Lock()
        self._has_begun, self._first_try_over = False, asyncio.Event()

    async def begin(self, request: Request) -> None:
        """Ask once before any request is sent.

        Later the model is busy, and all the replies that end meanwhile would wait in memory.
        """
        if self._has_begun:
            await self._first_try_over.wait()
            return
        self._has_begun = True
        if not (request.sampling.is_constrained or _ends_in_own_text(request)):
            await self._try(repr(request.chat_template_kwargs), request)
        self._first_try_over.set()

    async def began_in_reasoning(self, request: Request, reply: ReplyEntry) -> bool:
        """Whether the prompt opened reasoning, and the reply has no marker that ends it."""
        if request.sampling.is_constrained:
            return False  # such a reply is all answer
        if _ends_in_own_text(request):
            prompt = turn_text(request.messages[-1]) if request.messages else request.prompt
            opens = isinstance(prompt, str) and reasoning.opens_reasoning(prompt)
            return opens and not reasoning.has_markers(reply.text)
        if (key := repr(request.chat_template_kwargs)) not in self._closing and self._tries_left:
            if reasoning.has_markers(reply.text):
                return False
            await self._ask(key, request)
        if (closing := self._closing.get(key)) is None or reasoning.has_markers(reply.text):
            return False
        # A server may have dropped the marker from the text, as a special token or by parsing it.
        return not (len(closing) == 1 and closing[0] in reply.token_ids)

    async def _ask(self, key: str, request: Request) -> None:
        async with self._asking:
            for _ in range(_TRIES_FOR_A_REPLY):
                if key not in self._closing and self._tries_left:
                    await self._try(key, request)

    async def _try(self, key: str, request: Request) -> None:
        """Record the model's answer. A failure is not recorded, so the next reply asks again."""
        try:
            async with asyncio.timeout(_SECONDS):
                self._closing[key] = await self._closing_ids(request)
        except Exception as error:  # a server, or a user's Model, need not tokenize
            self._tries_left -= 1
            if isinstance(error, ReplicaError | TimeoutError) and not self._tries_left:
                log.warning(
                    "cannot tell whether the chat template opens reasoning, so reasoning "
                    "that never ends may be graded as an answer: %s",
                    cause_of(error),
                )

    async def _closing_ids(self, request: Request) -> list[int] | None:
        turns = [{"role": "user", "content": "Hello"}]
        probe = Request(messages=turns, chat_template_kwargs=request.chat_template_kwargs)
        prompt = await self._model.tokenize(probe)
        first = (await self._model.tokenize(Request(prompt="Hello")))[:1]

        async def ids_of(text: str) -> list[int]:
            ids = await self._model.tokenize(Request(prompt=text))
            return ids[1:] if ids[:1] == first else ids  # without any BOS

        endings = [(marker, marker + end) for marker in reasoning.MARKERS for end in ("", "\n")]
        tokenized = await asyncio.gather(*(ids_of(ending) for _, ending in endings))
        for (marker, _), ids in zip(endings, tokenized, strict=True):
            if ids and prompt[-len(ids) :] == ids:
                return await ids_of(reasoning.MARKERS[marker])
        return None


def _ends_in_own_text(request: Request) -> bool:
    """Whether no chat template adds to the end of the prompt."""
    options = request.chat_template_kwargs
    return request.messages is None or bool(options.get("continue_final_message"))
