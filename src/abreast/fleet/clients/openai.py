"""An OpenAI-compatible server, as a Model."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from abreast import blocking
from abreast.errors import AbreastError, RequestError
from abreast.fleet.clients import refusals
from abreast.fleet.clients.http import HttpClient, Response
from abreast.fleet.clients.limits import ReplyLimit
from abreast.fleet.clients.reply_parts import set_parts
from abreast.fleet.engines import Dialect
from abreast.model import Chunk, ModelInfo, Request, fold
from abreast.tool_schemas import PROBE_TOOL, ignores_tools
from abreast.wire import sse
from abreast.wire.content import join_images
from abreast.wire.failures import Refusal
from abreast.wire.openai_client import ReplyReader
from abreast.wire.tools import openai_turn

log = logging.getLogger(__name__)

Emit = Callable[[Chunk], object]


class OpenAIClient:
    """Gives a reply as one Chunk, so that a broken one can be retried before the caller sees it.

    Until then, empty Chunks show progress. A request with `chunk_seconds=0` gets its text
    as it comes, and its reasoning, content and tool calls in the last chunk.
    """

    def __init__(
        self,
        http: HttpClient,
        info: ModelInfo,
        dialect: Dialect,
        fields: dict[str, Any],
        is_gateway: bool = False,
    ) -> None:
        self.http, self.dialect = http, dialect
        self.fields = fields  # that every body needs
        self.is_gateway = is_gateway  # the engine is behind `abreast serve`
        self._info = info
        self._unsupported = refusals.UnsupportedFields(self._warn)
        self.has_counters = False
        self._ignores_tools: bool | None = None if dialect.tokenizes_tools else False
        self._asking_about_tools = asyncio.Lock()

    async def info(self) -> ModelInfo:
        return self._info

    def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        return blocking.emitted(partial(self.answer, request))

    async def answer(self, request: Request, emit: Emit) -> None:
        """Call `emit` with each chunk of the reply. This costs less than a stream."""
        if request.generated:
            raise RequestError("only the builtin engine can continue from generated tokens")
        if request.tempered_logprobs:
            raise RequestError("only the builtin engine gives logprobs after temperature")
        if request.tools:
            await self._check_tools(request)
        body = self.dialect.fields(request) | await self._prompt(request)
        if not self.http.launched and (caveat := self.dialect.caveat(request)):
            self._warn(caveat)
        live = request.chunk_seconds == 0
        # Not streaming costs far less, but then only counters show that the server is working.
        if (live or not self.has_counters) and request.sampling.prompt_logprobs is None:
            body = self.dialect.for_stream(body)
        chunks: list[Chunk] = []

        def collect(chunk: Chunk) -> None:
            chunks.append(chunk)
            if live and (chunk.text or chunk.token_ids):
                piece = Chunk(text=chunk.text, token_ids=chunk.token_ids, logprobs=chunk.logprobs)
                emit(replace(piece, parsed_content=""))
            elif not (live or chunk.finish_reason):
                emit(Chunk())

        reader = self.dialect.reader()
        await self._send_until_taken(request, body, reader, collect)
        reader.check(whole := fold(chunks))
        self._complete(request, whole)
        if live:
            whole = replace(whole, text="", token_ids=[], logprobs=[], parsed_content=whole.content)
        emit(whole)

    async def tokenize(self, request: Request) -> list[int]:
        if isinstance(request.prompt, list):
            return request.prompt
        if request.tools:
            await self._check_tools(request)
        return await self._tokenize(request)

    async def _tokenize(self, request: Request) -> list[int]:
        body = await self._prompt(request) | self.dialect.template_fields(request)
        tokens = await self.dialect.tokenize(partial(self.http.fetch, strict=True), body)
        try:
            return msgspec.convert(tokens, list[int])
        except msgspec.ValidationError:
            raise RequestError(f"{self.http.url} cannot tokenize this request") from None

    async def counters(self) -> dict[str, int]:
        """`tokens`, from the server's Prometheus metrics if it has any that we know."""
        names = self.dialect.progress_metrics
        values = await self.http.metrics(*names) if names else {}
        self.has_counters = bool(names and names[0] in values)
        return {"tokens": int(sum(values.values()))} if values else {}

    async def aclose(self) -> None:
        await self.http.aclose()

    async def error_of(self, response: Response, body: bytes = b"") -> AbreastError:
        error = await self.http.error(response, body)
        return Refusal(str(error)) if self.dialect.is_refusal(str(error)) else error

    async def _check_tools(self, request: Request) -> None:
        """Raise RequestError if a prompt has the same tokens with a tool as without one."""
        if self._ignores_tools is None:
            async with self._asking_about_tools:
                if self._ignores_tools is None:
                    self._ignores_tools = await self._template_ignores_tools()
        if self._ignores_tools and request.tool_choice != "none":
            raise RequestError(ignores_tools(self._info.name))

    async def _template_ignores_tools(self) -> bool:
        plain = Request(messages=[{"role": "user", "content": "Hi"}])
        try:
            with_tool = await self._tokenize(replace(plain, tools=(PROBE_TOOL,)))
            return with_tool == await self._tokenize(plain)
        except RequestError:  # this server cannot tell
            return False

    def _warn(self, note: str) -> None:
        """Log a note once, and add it to the model's info, where a run records it."""
        if note not in self._info.notes:
            log.warning("%s", note)
            self._info = replace(self._info, notes=(*self._info.notes, note))

    async def _prompt(self, request: Request) -> dict[str, Any]:
        body = self.fields | {"model": self._info.name}
        if request.messages is None:
            if request.images:
                raise RequestError("this engine takes images only in messages, not in a raw prompt")
            return body | {"prompt": request.prompt}
        images = await _normalized(request.images) if request.images else []
        return body | {"messages": join_images(list(map(openai_turn, request.messages)), images)}

    async def _send_until_taken(
        self, request: Request, body: dict[str, Any], reader: ReplyReader, emit: Emit
    ) -> None:
        """Send the body. A refused one goes again without the field, or with a smaller budget."""
        reduced = False
        while True:
            sent = self._unsupported.remove(body)
            try:
                return await self._send(request, sent, reader, emit)
            except Refusal as refusal:
                if not reader.began and self._unsupported.learn(refusal, sent):
                    continue
                if reader.began or reduced or not refusals.is_about_budget(refusal):
                    raise
                context = refusals.stated_context(refusal) or self._info.context
                self._info = replace(self._info, context=context)
                room = await refusals.room_left(refusal, context, partial(self.tokenize, request))
            room = room and min(room, request.sampling.max_tokens - 1)
            body, reduced = body | {"max_tokens": room}, True  # None leaves it to the server
            emit(Chunk(reduced_max_tokens=room))

    async def _send(
        self, request: Request, body: dict[str, Any], reader: ReplyReader, emit: Emit
    ) -> None:
        path, body = self.dialect.route(body)
        try:
            encoded = msgspec.json.encode(body)
        except (TypeError, ValueError) as error:
            raise RequestError(f"the request cannot be sent: {error}") from None
        limit = ReplyLimit.for_request(request.sampling, len(encoded), self._info.context)
        async with self.http.post(path, encoded) as response:
            if response.status != 200:
                raise await self.error_of(response)
            if response.content_type not in sse.STREAM_TYPES:
                emit(reader.read(await self.http.body(response, limit)))
                self.http.progress += 1
                return
            async for events in self.http.events(response, limit):
                if chunks := [reader.read(event) for event in events if event != sse.DONE]:
                    emit(chunks[0] if len(chunks) == 1 else fold(chunks))

    def _complete(self, request: Request, whole: Chunk) -> None:
        """Make the whole reply say what the builtin engine's would, and no more."""
        sampling, context = request.sampling, self._info.context
        if context and whole.prompt_tokens and context - whole.prompt_tokens < sampling.max_tokens:
            whole.reduced_max_tokens = max(0, context - whole.prompt_tokens)  # some cut it silently
        if not request.return_prompt_token_ids:
            whole.prompt_token_ids = None
        whole.text = self.http.mask.in_text(whole.text, is_error=False)  # a stream may split a key
        set_parts(whole, request, self.http.mask, self.http.launched)
        whole.logprobs = [replace(one, top=one.top[: sampling.logprobs]) for one in whole.logprobs]
        whole.prompt_logprobs = whole.prompt_logprobs and [
            replace(one, top=one.top[: sampling.prompt_logprobs])
            for one in whole.prompt_logprobs[request.prompt_logprobs_from - 1 :]
        ]


async def _normalized(images: tuple[bytes, ...]) -> list[bytes]:
    from abreast.images import in_image_thread, normalize_image

    return await in_image_thread(lambda: [normalize_image(image) for image in images])
