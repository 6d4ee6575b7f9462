"""The builtin engine as a Model."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import TypeVar

import torch
from msgspec.structs import replace

from abreast.engine.device import thread_count, use_threads
from abreast.engine.inputs.scored_prompts import scored_prompt
from abreast.engine.kernels import kernels_for
from abreast.engine.outputs.grammar import Grammar, Grammars
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.outputs.reply_format import ReplyFormat
from abreast.engine.outputs.reply_parser import ReplyParser
from abreast.engine.scheduling.sequence import Prompt
from abreast.engine.startup.load import LoadedModel
from abreast.engine.step_thread import OutputQueue, StepThread
from abreast.engine.updates.live_model import LiveModel
from abreast.engine_settings import EngineSettings
from abreast.errors import ReplicaError, RequestError
from abreast.file_hash import digest
from abreast.model import Chunk, ModelInfo, Request

_PREPARERS = 16  # threads that tokenize, and process images or wait for a worker that does
# The step thread gives the GIL up many times a step. By default it would wait 5 ms, longer
# than a step on a GPU, each time that the event loop is busy.
_SWITCH_SECONDS = 0.0002

_log = logging.getLogger(__name__)
T = TypeVar("T")


class Engine:
    """Generates replies from one checkpoint on one device, with continuous batching.

    The constructor blocks while the model loads. It changes interpreter settings (the GIL's
    switch interval, the garbage collector), so an engine belongs in a process of its own.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._name = settings, settings.served_name or settings.model
        self._steps = StepThread(settings)
        loaded = self._loaded
        checkpoint = loaded.checkpoint
        self._grammars = Grammars(checkpoint.tokenizer, checkpoint.vocabulary_size, checkpoint.eos)
        template = checkpoint.template.text
        self._format = ReplyFormat(checkpoint.tokenizer, template, checkpoint.vocabulary)
        self._preparers = ThreadPoolExecutor(
            min(_PREPARERS, thread_count(settings)), "abreast-prepare", use_threads, (settings,)
        )
        for note in loaded.notes:
            _log.warning(note)
        if checkpoint.model.device.type == "cuda":
            sys.setswitchinterval(_SWITCH_SECONDS)
            gc.freeze()  # a full collection of transformers' objects would stall dozens of steps

    @property
    def _loaded(self) -> LoadedModel:
        return self._steps.loaded

    async def info(self) -> ModelInfo:
        loaded, model = self._loaded, self._loaded.checkpoint.model
        on_gpu = model.device.type == "cuda"
        libraries = ("torch", "transformers", "tokenizers", "triton" if on_gpu else "numba")
        versions = {name: version(name) for name in libraries}
        if not on_gpu:  # another kind of processor gives other bits
            versions["instructions"] = kernels_for(model.device).instructions()
        return ModelInfo(
            name=self._name,
            context=loaded.context,
            slots=loaded.limits.slots,
            engine="builtin",
            device=torch.cuda.get_device_name() if on_gpu else "cpu",
            dtype=str(model.dtype).removeprefix("torch."),
            exact=loaded.exact,
            notes=tuple(loaded.notes),
            versions=versions,
            fingerprint=loaded.checkpoint.fingerprint,
            labels=loaded.checkpoint.labels,
            fusion=digest([type(module).__name__ for module in model.modules()]),
            corrections=loaded.checkpoint.findings.corrections,
            date=day.isoformat() if (day := loaded.checkpoint.template.date) else None,
        )

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        if isinstance(request.prompt, list) and not request.sampling.is_constrained:
            reply, parser = self._prepare(request)  # quicker than a trip to another thread
        else:
            reply, parser = await self._in_thread(self._prepare, request)
        if reply.finish_reason:  # `request.generated` was already the whole reply
            yield parser.parse(reply.next_chunk(0)) if parser else reply.next_chunk(0)
            return
        outputs = OutputQueue(asyncio.get_running_loop(), asyncio.Queue())
        self._steps.submit(reply, outputs)
        try:
            while isinstance(output := await outputs.items.get(), Chunk):
                yield parser.parse(output) if parser else output
                if output.finish_reason:
                    return
            raise output
        finally:
            if not reply.finish_reason:
                self._steps.cancel(reply)

    async def tokenize(self, request: Request) -> list[int]:
        return (await self._in_thread(self._prompt, request)).ids

    async def counters(self) -> dict[str, int]:
        return self._steps.counters()

    async def load_weights(
        self, model: str, lora: str | None = None, fingerprint: str | None = None
    ) -> None:
        """Once no request runs, take another checkpoint's weights in place. It wakes the engine.

        Raises UsageError, with the old weights intact, if the checkpoint does not fit.
        """
        settings = replace(self._settings, model=model, lora=lora)
        await self._change(lambda live: live.update(settings, fingerprint))

    async def sleep(self) -> None:
        """Once no request runs, free the KV cache, and all that the engine holds on a GPU."""
        await self._change(LiveModel.sleep)

    async def wake(self) -> None:
        await self._change(LiveModel.wake)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._steps.close)
        self._preparers.shutdown(wait=False)
        self._loaded.prompts.close()

    async def _change(self, apply: Callable[[LiveModel], None]) -> None:
        await asyncio.wrap_future(self._steps.change(apply))

    async def _in_thread(self, work: Callable[[Request], T], request: Request) -> T:
        try:
            future = self._preparers.submit(work, request)
        except RuntimeError:
            raise ReplicaError("the engine is closed") from None
        return await asyncio.wrap_future(future)

    def _prompt(self, request: Request) -> Prompt:
        loaded = self._loaded
        if loaded.checkpoint.labels:
            return scored_prompt(request, loaded.prompts, loaded.checkpoint)
        return loaded.prompts.prepare(request)

    def _prepare(self, request: Request) -> tuple[ReplyBuilder, ReplyParser | None]:
        if request.tool_choice == "none":
            request = replace(request, tools=(), tool_choice="auto")
        loaded, sampling = self._loaded, request.sampling
        if loaded.checkpoint.labels and (
            sampling.max_tokens or sampling.prompt_logprobs is not None
        ):
            raise RequestError(
                f"{self._name} is a reward model or classifier, so it cannot generate text or give "
                "logprobs: ask for its scores with max_tokens=0"
            )
        prompt = self._prompt(request)
        if prompt.spans and sampling.prompt_logprobs is not None:
            raise RequestError("this model gives no prompt logprobs for prompts with images")
        grammar, request = self._grammar(request, prompt.ids), self._with_stops(request)
        vocabulary, eos = loaded.checkpoint.vocabulary, loaded.checkpoint.eos
        reply = ReplyBuilder(request, prompt, loaded.context, vocabulary, eos, grammar)
        return reply, self._format.parser(request, prompt.ids, reply.stop_ids)

    def _grammar(self, request: Request, prompt: list[int]) -> Grammar | None:
        if rules := self._format.call_rules(request, prompt):
            return self._grammars.start_calls(request, rules)
        return self._grammars.start(request.sampling) if request.sampling.is_constrained else None

    def _with_stops(self, request: Request) -> Request:
        """Add what ends this model's replies, apart from its EOS tokens."""
        sampling = request.sampling
        texts, tokens = self._loaded.checkpoint.stop_texts, self._format.end_tokens(request)
        if sampling.ignore_eos or not (texts or tokens):
            return request
        stop, stop_ids = (*sampling.stop, *texts), (*sampling.stop_token_ids, *tokens)
        return replace(request, sampling=replace(sampling, stop=stop, stop_token_ids=stop_ids))
