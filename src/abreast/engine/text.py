"""Turns tokens into text as they come, and finds stop strings."""

from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT = 4  # earlier tokens that a decoder may need, as for a word's leading space


class TextStream:
    """Holds back half-made characters and whatever could become a stop string.

    The text released depends only on the tokens pushed, so a continuation that replays
    its earlier tokens knows exactly what its reader has already seen.
    """

    def __init__(
        self, tokenizer: Any, prompt: list[int], stop: tuple[str, ...], skip_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._skip_special = skip_special
        self._undecoded: list[int] = []
        self._text = ""
        self._searched = 0  # characters of `_text` that were there at the last search
        self._restart(prompt[-_CONTEXT:])

    def push(self, token: int) -> None:
        self._undecoded.append(token)
        self._searched = len(self._text)
        try:
            text = self._decoder.step(self._tokenizer, token)
        except Exception:  # tokenizers raises the bare class when a token rewrites earlier text
            text = self._decode(self._undecoded)
            self._restart(self._undecoded)
        if text is not None:
            self._text += text
            self._undecoded.clear()

    def cut_at_stop(self) -> bool:
        """If the last token completed a stop string, end the text just before it."""
        found = [
            (at + len(stop), at)
            for stop in self._stop
            if (at := self._text.find(stop, max(0, self._searched - len(stop) + 1))) >= 0
        ]
        if found:
            self._text = self._text[: min(found)[1]]
            self._undecoded.clear()
        return bool(found)

    def release(self) -> str:
        """The new text that no later token can change."""
        end = min((self._partial_stop(stop) for stop in self._stop), default=len(self._text))
        ready, self._text = self._text[:end], self._text[end:]
        return ready

    def rest(self) -> str:
        return self._text + self._decode(self._undecoded)

    def _partial_stop(self, stop: str) -> int:
        end = len(self._text)
        starts = range(max(0, end - len(stop) + 1), end)
        return next((at for at in starts if stop.startswith(self._text[at:])), end)

    def _restart(self, context: list[int]) -> None:
        if self._decode(context).endswith("\ufffd"):
            context = []  # else its unfinished character would come out as part of the reply
        self._decoder = DecodeStream(context, skip_special_tokens=self._skip_special)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._skip_special))
