"""Generation and scoring on a fleet, shared by the lm-eval and lighteval adapters."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from datetime import date
from typing import Any

from tqdm import tqdm
from transformers import AutoTokenizer

from abreast import blocking
from abreast.capabilities import capabilities
from abreast.checkpoint_files import locate
from abreast.dates import with_date
from abreast.engine.checkpoint import load_tokenizer
from abreast.errors import AbreastError, RequestError, UsageError, one_line
from abreast.integrations.model_args import ModelArgs
from abreast.model import Chunk, ModelInfo, Request, Sampling, complete

ScoringPair = tuple[list[int], list[int]]
"""The token ids of a context, and of the continuation to score."""

_log = logging.getLogger(__name__)


class FleetBackend:
    """A started fleet and its model's tokenizer. Results come with their index, as they end."""

    def __init__(self, arguments: ModelArgs) -> None:
        self.fleet = arguments.fleet().__enter__()
        try:
            self.info = blocking.run(self.fleet.info())
            self.tokenizer = _tokenizer(arguments, self.info)
        except BaseException:
            self.fleet.close()
            raise
        for note in self.info.notes:
            _log.warning("%s", note)
        # An engine that cannot only score a prompt needs room to write one token.
        self._scoring_budget = int(not capabilities(self.info.engine).scores_prompts)

    @property
    def context(self) -> int:
        return self.info.context or int(self.tokenizer.model_max_length)

    @property
    def prefix_id(self) -> int:
        """The token put before a text that has no context: BOS, or else EOS."""
        bos = self.tokenizer.bos_token_id
        return int(self.tokenizer.eos_token_id if bos is None else bos)

    def stops(self, texts: Sequence[str]) -> dict[str, Any]:
        """Split stop strings into Sampling's `stop` and `stop_token_ids`.

        A special token never shows in a reply's text, so it must stop the reply by its id.
        """
        added = self.tokenizer.added_tokens_decoder.items()
        special = {token.content: number for number, token in added if token.special}
        return {
            "stop": [text for text in texts if text and text not in special],
            "stop_token_ids": [special[text] for text in texts if text in special],
        }

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Chunk]]:
        reduced = cut = 0
        for index, reply in self._run_all(requests, 1, "Generating"):
            reduced += reply.reduced_max_tokens is not None
            cut += reply.finish_reason == "length"
            yield index, reply
        if reduced:
            _log.warning(
                "%d of %d replies had only the room left as budget", reduced, len(requests)
            )
        if cut:
            _log.warning("%d of %d replies were cut at their budget", cut, len(requests))

    def score(self, pairs: Sequence[ScoringPair]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Each continuation's log-likelihood, and whether greedy decoding would write it."""
        sampling = Sampling(max_tokens=self._scoring_budget, prompt_logprobs=1)
        requests = [
            Request(
                prompt=(context or [self.prefix_id]) + rest,
                sampling=sampling,
                prompt_logprobs_from=len(context) or 1,  # so that options share their context
            )
            for context, rest in pairs
        ]
        for index, reply in self._run_all(requests, self._scoring_budget, "Scoring"):
            length, scored = len(pairs[index][1]), reply.prompt_logprobs or []
            if len(scored) < length:
                raise RequestError("this server gives no logprobs for a prompt")
            tokens = scored[len(scored) - length :]
            is_greedy = all(token.top[0].token_id == token.token_id for token in tokens)
            yield index, (sum((token.logprob for token in tokens), 0.0), is_greedy)

    def score_texts(self, texts: Sequence[list[int]], window: int | None = None) -> list[float]:
        """Whole texts' log-likelihoods. Long ones are read in windows; each token counts once."""
        longest = self.context - 1 - self._scoring_budget
        width = min(window or longest, longest)
        windows = [_windows([self.prefix_id, *ids], width) for ids in texts]
        scores = dict(self.score([pair for pairs in windows for pair in pairs]))
        ordered = (scores[index][0] for index in range(len(scores)))
        return [sum((next(ordered) for _ in pairs), 0.0) for pairs in windows]

    def _run_all(
        self, requests: Sequence[Request], room: int, title: str
    ) -> Iterator[tuple[int, Chunk]]:
        """Yield each reply as it ends. Failures are raised last, so a harness caches the rest."""
        self._check_lengths(requests, room)
        pending = {
            asyncio.run_coroutine_threadsafe(complete(self.fleet, request), blocking.loop()): index
            for index, request in enumerate(requests)
        }
        errors: dict[int, AbreastError] = {}
        try:
            for future in tqdm(as_completed(pending), title, len(pending)):
                index = pending.pop(future)
                try:
                    yield index, future.result()
                except AbreastError as error:
                    errors[index] = error
        finally:
            for future in pending:
                future.cancel()
        if errors:
            first = errors[min(errors)]
            raise type(first)(f"{len(errors)} of {len(requests)} requests failed: {first}")

    def _check_lengths(self, requests: Sequence[Request], room: int) -> None:
        """Refuse prompts that are too long before any work starts: a harness needs every reply."""
        prompts = [request.prompt for request in requests if isinstance(request.prompt, list)]
        if long := [ids for ids in prompts if len(ids) + room > self.context]:
            raise RequestError(
                f"{len(long)} of {len(requests)} prompts do not fit the context of {self.context} "
                f"tokens, and abreast cuts none: use fewer shots or a longer context. The first "
                f"has {len(long[0])} tokens and ends {self.tokenizer.decode(long[0][-20:])!r}"
            )


def _windows(ids: list[int], width: int) -> list[ScoringPair]:
    """Split a text into windows. The last overlaps the one before, to have a full context."""
    pairs = []
    for start in range(1, len(ids), width):
        end = min(start + width, len(ids))
        pairs.append((ids[max(0, end - 1 - width) : start], ids[start:end]))
    return pairs


def _tokenizer(arguments: ModelArgs, info: ModelInfo) -> Any:
    """The tokenizer that a replica would load, with a template that prints the fleet's date."""
    keys = arguments.keys
    revision, trust = keys.get("revision"), keys.get("trust_remote_code", False)
    name = keys.get("tokenizer", arguments.model)
    try:
        if "tokenizer" in keys:
            options = {"revision": revision, "trust_remote_code": trust}
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        else:
            tokenizer = load_tokenizer(locate(name, revision, keys.get("lora")), trust)
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(
            f"cannot load a tokenizer from {name}; give tokenizer=: {one_line(error)}"
        ) from None
    today = date.fromisoformat(info.date) if info.date else date.today()
    tokenizer.chat_template = with_date(tokenizer.chat_template, today)
    return tokenizer
