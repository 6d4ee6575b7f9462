"""Reads the completions that TRL gives a reward function as the replies that `eval` would grade."""

from collections.abc import Mapping
from typing import Any

from abreast import reasoning
from abreast.row import turn_text


class Completions:
    """TRL passes decoded text and token ids. The trainer knows what else they mean.

    `keywords` are those of the call, whose `log_metric` is a method of the trainer. `max_tokens`
    stands in for the trainer's `max_completion_length`.
    """

    def __init__(self, keywords: Mapping[str, Any], max_tokens: int | None) -> None:
        trainer = getattr(keywords.get("log_metric"), "__self__", None)
        self._max_tokens = max_tokens or getattr(trainer, "max_completion_length", None)
        processor = getattr(trainer, "processing_class", None)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._eos = getattr(trainer, "eos_token_ids", None) or [
            getattr(self._tokenizer, "eos_token_id", None)
        ]
        self._template_opens = False
        if getattr(processor, "chat_template", None) and self._tokenizer is not None:
            options = getattr(trainer, "chat_template_kwargs", None) or {}
            self._template_opens = _opens_reasoning(processor, options)

    def finish_reason(self, ids: Any) -> str | None:
        """None if it cannot be told, so that a column such as `status` may tell it."""
        if not self._max_tokens or ids is None:
            return None
        is_full = len(ids) >= self._max_tokens
        return "length" if is_full and int(ids[-1]) not in self._eos else "stop"

    def text(self, completion: Any, ids: Any) -> str:
        """The reply with its reasoning markers, which TRL drops if they are special tokens."""
        if isinstance(completion, str):
            return self._with_markers(ids) or completion
        replies = [turn for turn in completion if turn.get("role") == "assistant"]
        if not replies:
            return ""
        text = turn_text(replies[-1])
        is_parsed = replies[-1].keys() & {"reasoning_content", "thinking", "tool_calls"}
        if is_parsed or len(completion) > 1:
            return text
        return self._with_markers(ids) or (
            reasoning.with_opening(text) if self._template_opens else text
        )

    def tool_calls(self, completion: Any) -> list[Any]:
        """The calls of all its turns, which TRL has taken out of their text."""
        turns = () if isinstance(completion, str) else completion
        return [call for turn in turns for call in turn.get("tool_calls") or ()]

    def _with_markers(self, ids: Any) -> str | None:
        if self._tokenizer is None or ids is None:
            return None
        text = reasoning.strip_end_tokens(self._tokenizer.decode(ids, skip_special_tokens=False))
        return text if reasoning.has_markers(text) else None


def _opens_reasoning(processor: Any, options: Mapping[str, Any]) -> bool:
    turns = [{"role": "user", "content": "Hello"}]
    try:
        prompt = processor.apply_chat_template(
            turns, **{**options, "tokenize": False, "add_generation_prompt": True}
        )
    except Exception:  # a template may raise anything, for want of what only real prompts have
        return False
    return reasoning.opens_reasoning(prompt)
