"""How one model writes reasoning and tool calls, and so how each of its replies is parsed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from abreast.engine.outputs.call_grammar import CallRules
from abreast.engine.outputs.detokenizer import Detokenizer
from abreast.engine.outputs.reply_parser import CALLS, REASONING, ReplyParser
from abreast.engine.vocabulary import Vocabulary
from abreast.errors import RequestError
from abreast.model import Request
from abreast.reply_formats import CallFormat, CallSyntax, Pair, call_format, reasoning_markers
from abreast.row import turn_text

_log = logging.getLogger(__name__)
_TAIL_TOKENS = 64  # of a prompt, which hold what a chat template writes of the assistant's turn


class ReplyFormat:
    """Uses the tokenizer's response template, or else one that fits the chat template's text."""

    def __init__(self, tokenizer: Any, chat_template: object, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._calls, self._markers = call_format(chat_template), reasoning_markers(chat_template)
        own = _checked(getattr(tokenizer, "response_template", None))
        self._is_own = own is not None
        self._source = own or response_template(self._calls, self._markers)
        if own and self._calls and CALLS not in own["fields"]:
            self._source = own | {"fields": own["fields"] | {CALLS: self._calls.fields[CALLS]}}
        self._template = load_response_template(self._source)
        self._syntax = (own and _syntax_of(own)) or (self._calls and self._calls.call)
        self._lookup = cache(self._make_lookup)

    def end_tokens(self, request: Request) -> tuple[int, ...]:
        """The token after which the model expects its calls' results, if that is not its EOS."""
        token = self._added.get(self._calls.end_token or "") if self._calls else None
        return (token,) if token is not None and request.tools else ()

    def call_rules(self, request: Request, prompt: list[int]) -> CallRules | None:
        """What the grammar needs, if the request's reply must be a call or fit its schema."""
        sampling = request.sampling
        if not request.tools:
            return None
        if CALLS not in self._template.fields:
            raise RequestError(
                "this model's chat template writes tool calls in a format that abreast does not "
                "know: add a response_template to its tokenizer_config.json"
            )
        if request.tool_choice == "auto" and not sampling.is_constrained:
            return None
        if sampling.regex is not None or sampling.choice is not None:
            raise RequestError("regex and choice cannot be combined with tools")
        if not self._syntax:
            raise RequestError(
                "abreast has no grammar for this model's tool calls, so tool_choice must be auto, "
                "without a json_schema"
            )
        opening, closing = self._markers or self._own_markers() or ("", "")
        tail = self._tail(request, prompt)
        if opening and _opens(tail, request, opening, closing):
            return CallRules(self._syntax, "", closing)
        # A prompt that has closed its reasoning allows no more. gpt-oss's prompts only look so.
        has_closed = tail.rstrip().endswith(closing) and not (self._calls and self._calls.reasoning)
        return CallRules(self._syntax, None if has_closed else opening or None, closing)

    def parser(
        self, request: Request, prompt: list[int], stop_ids: frozenset[int]
    ) -> ReplyParser | None:
        """A parser for one reply, or None if all of the reply is content."""
        sampling = request.sampling
        may_reason = not self._template.fields.keys().isdisjoint(REASONING)
        if request.messages is None or not (
            request.tools or (may_reason and not sampling.is_constrained)
        ):
            return None
        lookup = self._lookup(sampling.skip_special_tokens, bool(request.tools))
        end_tokens = {token: self._vocabulary.name(token) for token in stop_ids}
        prefix, decoder = self._prefix(request, prompt), Detokenizer(lookup, sampling.stop)
        return ReplyParser(self._template, prefix, request, decoder, end_tokens)

    def _prefix(self, request: Request, prompt: list[int]) -> str:
        """What the parser must know of the assistant's turn, as far as the prompt has it."""
        tail = self._tail(request, prompt)
        if self._is_own:
            anchors = list(self._template.start_anchor_re.finditer(tail))
            return tail[anchors[-1].end() :] if anchors else ""
        return self._markers[0] if self._markers and _opens(tail, request, *self._markers) else ""

    def _tail(self, request: Request, prompt: list[int]) -> str:
        tokens = prompt[-_TAIL_TOKENS - len(_continued(request).encode()) :]
        return b"".join(map(self._vocabulary.lookup(False), tokens)).decode(errors="replace")

    def _own_markers(self) -> Pair | None:
        for field in filter(None, map(self._template.fields.get, REASONING)):
            if field.open_literals and field.close_literals:
                return field.open_literals[0], field.close_literals[0]
        return None

    def _make_lookup(self, skip_special: bool, has_tools: bool) -> Callable[[int], bytes]:
        """From a token to its bytes. A special token that the template mentions is not skipped."""
        fields = [one for name, one in self._source["fields"].items() if has_tools or name != CALLS]
        mentioned = str(fields).replace("\\", "")
        kept = {token for text, token in self._added.items() if text in mentioned}
        usual, whole = self._vocabulary.lookup(skip_special), self._vocabulary.lookup(False)
        return cache(lambda token: whole(token) if token in kept else usual(token))


def response_template(calls: CallFormat | None, markers: Pair | None) -> dict[str, Any]:
    """A response template for a format of calls and reasoning. It has no use for an anchor."""
    fields: dict[str, Any] = {"content": {"repeats": True, "join": ""}}
    if markers:
        fields["reasoning_content"] = {"open": markers[0], "close": markers[1]}
    return {"start_anchor_pattern": r"\A", "fields": fields | (calls.fields if calls else {})}


def _checked(template: Any) -> dict[str, Any] | None:
    """The template, unless this version of transformers cannot read it."""
    try:
        return dict(template) if template and load_response_template(template) else None
    except (ValueError, TypeError) as error:
        _log.warning("the tokenizer's response_template is not used: %s", error)
        return None


def _syntax_of(template: dict[str, Any]) -> CallSyntax | None:
    """How to write a call for a response template that reads JSON between two fixed markers."""
    field = template["fields"].get(CALLS, {})
    with suppress(ValueError, LookupError, TypeError):
        before = field["open"] + '\n{"name": "NAME", "arguments": '
        after = "}\n" + field["close"]
        [call] = parse_response(before + "{}" + after, template, prefix="")[CALLS]
        if call["function"] == {"name": "NAME", "arguments": {}}:
            return CallSyntax((before, after), "\n")
    return None


def _continued(request: Request) -> str:
    """The text of the assistant's turn that the request continues, if it continues one."""
    continues = request.messages and request.chat_template_kwargs.get("continue_final_message")
    return turn_text((request.messages or [])[-1]) if continues else ""


def _opens(prompt: str, request: Request, opening: str, closing: str) -> bool:
    """Whether a reply to this prompt begins inside reasoning."""
    _, found, after = prompt.rpartition(opening)
    is_own_text = after.strip() in _continued(request)  # and not a user's mention of the marker
    return bool(found) and closing not in after and is_own_text
