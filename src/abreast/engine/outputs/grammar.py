"""JSON-schema, regex and choice constraints, and forced tool calls, through llguidance."""

import json
import re
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import llguidance

from abreast.engine.outputs.call_grammar import JSON_STYLE, CallRules, call_grammar
from abreast.errors import RequestError
from abreast.grammar_trial import GrammarTrials
from abreast.model import Request, Sampling

_TAG = re.compile("<[!-~]*>")  # these characters stand for themselves in every kind of vocabulary


class Grammar:
    """One reply's state in its constraint."""

    def __init__(self, matcher: Any, words: int) -> None:
        self.matcher = matcher
        self.words = words  # of 32 bits, in its mask
        self.ended = False  # a stop token was drawn

    def replay(self, tokens: list[int]) -> None:
        self.matcher.consume_tokens(tokens)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raise the matcher's error. A failed matcher allows EOS, which would look like a stop."""
        if self.matcher.is_error():
            raise RequestError(f"the constraint failed: {self.matcher.get_error()[:300]}")


class Grammars:
    """Compiles constraints for one tokenizer.

    Each request gets a matcher of its own. Copies of one would share a lexer and its lock, so
    their masks could not be computed in parallel.
    """

    def __init__(self, tokenizer: Any, vocabulary: int, eos: frozenset[int]) -> None:
        self._source = tokenizer
        self._vocabulary = vocabulary
        self._eos = eos
        self._trials = GrammarTrials()

    @cached_property
    def _tokenizer(self) -> Any:
        size = max(self._vocabulary, len(self._source))
        described = _tags_as_words(json.loads(self._source.backend_tokenizer.to_str()), self._eos)
        return llguidance.LLTokenizer(json.dumps(described), size, sorted(self._eos))

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._source.get_added_vocab().items()
        return {text: token for text, token in added if self._tokenizer.is_special_token(token)}

    def start(self, sampling: Sampling) -> Grammar:
        write = cache(partial(_grammar, sampling))
        return self._start(sampling, "the constraint", lambda _: write())

    def start_calls(self, request: Request, rules: CallRules) -> Grammar:
        def write(for_trial: bool) -> str:
            if for_trial:  # it has no special tokens, and would spend its few tokens on reasoning
                return call_grammar(request, CallRules(rules.syntax), {})
            return call_grammar(request, rules, self._special)

        return self._start(request.sampling, "a tool's schema", write)

    def _start(self, sampling: Sampling, what: str, write: Callable[[bool], str]) -> Grammar:
        if sampling.min_tokens or sampling.ignore_eos:
            raise RequestError("min_tokens and ignore_eos cannot be combined with a constraint")
        try:
            self._trials.check(write(True))
            matcher = llguidance.LLMatcher(self._tokenizer, write(False), log_level=0)
        except (ValueError, TypeError, AttributeError) as error:  # a schema may hold any JSON
            raise RequestError(f"{what} is not valid: {error}") from None
        if matcher.is_error():
            raise RequestError(f"{what} is not valid: {matcher.get_error()[:300]}")
        return Grammar(matcher, -(-self._tokenizer.vocab_size // 32))


def _tags_as_words(tokenizer: dict[str, Any], eos: frozenset[int]) -> dict[str, Any]:
    """Make added tags ordinary tokens. llguidance takes them as special, matching no text."""
    words, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for token in list(added) if isinstance(words, dict) else ():
        words[token["content"]] = token["id"]  # any that is left out would be given another id
        if _TAG.fullmatch(token["content"]) and not token["special"] and token["id"] not in eos:
            added.remove(token)
    return tokenizer


def _grammar(sampling: Sampling) -> Any:
    if sampling.json_schema is not None:
        return llguidance.LLMatcher.grammar_from_json_schema(sampling.json_schema, JSON_STYLE)
    if sampling.regex is not None:
        return llguidance.LLMatcher.grammar_from_regex(sampling.regex)
    if not sampling.choice:
        raise ValueError("choice is empty")
    choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in sampling.choice)
    # As one terminal they have no limit. A rule takes at most 2,000 alternatives.
    return llguidance.LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
