"""`--scoring likelihood`: a sample's reply is the option with the highest log-probability.

Options are tokenized and scored as lm-eval does it, so that both pick the same.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from abreast.capabilities import capabilities
from abreast.errors import RequestError, UsageError
from abreast.model import Chunk, Model, Request, Sampling, complete
from abreast.row import LETTERS
from abreast.runs.folder.schema import ReplyEntry
from abreast.runs.samples.sample import Sample
from abreast.runs.samples.tasks import gather

_TOP_TOKENS = 20  # asked for at once, where each option is one token

_Complete = Callable[[Request], Awaitable[Chunk]]


class Likelihood:
    """Scores each option's text, or its letter, as a continuation of the row's prompt."""

    def __init__(self, model: Model, of_letters: bool) -> None:
        self._model, self._of_letters = model, of_letters

    async def solve(self, sample: Sample) -> ReplyEntry:
        choices = sample.row.stored.choices
        options = tuple(LETTERS[: len(choices)]) if self._of_letters else choices
        try:
            context, continuations = await self._tokenize(await sample.request(), options)
            send = partial(sample.complete, self._model)
            logprobs = await self._score_all(send, context, continuations)
        except RequestError:
            await self._check_engine()
            raise
        pick = LETTERS[logprobs.index(max(logprobs))]
        reply = Chunk(
            text=pick, finish_reason="stop", prompt_tokens=len(context), completion_tokens=0
        )
        entry = sample.entry(reply)
        entry.option_logprobs = tuple(zip(options, logprobs, strict=True))
        return entry

    async def _tokenize(
        self, request: Request, options: Iterable[str]
    ) -> tuple[list[int], list[list[int]]]:
        """The prompt's token ids, and those that each option adds to them."""

        async def tokenize(text: str) -> list[int]:
            return await self._model.tokenize(Request(prompt=text))

        if isinstance(request.prompt, str):
            # A prompt's last spaces belong to the option's first token.
            texts = [request.prompt.rstrip(), *(f"{request.prompt} {one}" for one in options)]
            context, *wholes = await gather(map(tokenize, texts))
            start = len(context)
        else:
            # In a chat, an option begins the reply: no space, and no BOS of its own.
            context = await self._model.tokenize(request)
            lead, *wholes = await gather(tokenize("\n" + one.lstrip()) for one in ("", *options))
            start = len(lead)
        if not all(whole[start:] for whole in wholes):
            raise RequestError("an option adds no token to the prompt, so it cannot be scored")
        return context, [whole[start:] for whole in wholes]

    async def _score_all(
        self, send: _Complete, context: list[int], continuations: list[list[int]]
    ) -> list[float]:
        """Each continuation's logprob. The requests go together, to share the prompt's cache."""
        known: dict[tuple[int, ...], float] = {}
        is_native = capabilities((await self._model.info()).engine).native
        if is_native and all(len(ids) == 1 for ids in continuations):
            sampling = Sampling(max_tokens=1, logprobs=_TOP_TOKENS)
            reply = await send(Request(prompt=context, sampling=sampling))
            known = {(top.token_id,): top.logprob for one in reply.logprobs for top in one.top}
        rest = [ids for ids in dict.fromkeys(map(tuple, continuations)) if ids not in known]
        found = await gather(self._score(send, context, list(ids)) for ids in rest)
        known.update(zip(rest, found, strict=True))
        return [known[tuple(ids)] for ids in continuations]

    async def _score(self, send: _Complete, context: list[int], continuation: list[int]) -> float:
        budget = 0 if capabilities((await self._model.info()).engine).scores_prompts else 1
        request = Request(
            prompt=context + continuation,
            sampling=Sampling(max_tokens=budget, prompt_logprobs=0),
            prompt_logprobs_from=len(context),
        )
        tokens = ((await send(request)).prompt_logprobs or [])[-len(continuation) :]
        if [token.token_id for token in tokens] != continuation:
            raise RequestError("it gave no logprobs for the prompt's tokens")
        if not math.isfinite(total := sum(token.logprob for token in tokens)):
            raise RequestError(f"an option's log-probability is {total}")
        return total

    async def _check_engine(self) -> None:
        """End the run if no row could be scored, and do not blame each row for it."""
        try:
            context, (continuation,) = await self._tokenize(Request(prompt="One"), ["two"])
            await self._score(partial(complete, self._model), context, continuation)
        except RequestError as error:
            raise UsageError(
                f"--scoring likelihood needs an engine that tokenizes and gives a prompt's "
                f"logprobs, as builtin and vllm do. This one does not: {error}"
            ) from None
