"""JSON Lines and JSON arrays, read one value at a time so that size does not matter."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from abreast.errors import UsageError

# Between records: space, commas, and the comments and code fences that copying leaves.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)*")
_BLOCK = 1 << 16
_decode = json.JSONDecoder().raw_decode


def read_json(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each record, with the place where it starts."""
    text = _Window(file, name)
    array = text.take("[")
    while text.skip_gap():
        if array and text.take("]"):
            if text.skip_gap():
                raise UsageError(f"{text.place}: more follows the array; a row must be an object")
            return
        yield text.place, text.value()
    if array:
        raise UsageError(f"{text.place}: the file ends before its array does; was it cut short?")


class _Window:
    """The part of a file that is being read."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def skip_gap(self) -> bool:
        """Move to the next value. False at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap
            if gap.end() < len(self._text) - 2 or not self._grow():
                self._advance(gap.end())
                return self._at < len(self._text)

    def take(self, bracket: str) -> bool:
        found = self.skip_gap() and self._text[self._at] == bracket
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_edge = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (at_edge and self._grow()):
                    raise self._malformed(error) from None
            else:
                self._advance(end)
                return value

    def _malformed(self, error: json.JSONDecodeError) -> UsageError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        spot = f"column {error.colno}" if line == self._line else f"line {line}"
        start = self._text[self._at : self._at + 40].partition("\n")[0]
        cause = error.msg.removesuffix(" at")
        return UsageError(f"{self.place}: not valid JSON ({cause} at {spot}): {start!r}")

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _grow(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_BLOCK, len(rest)))  # doubling keeps huge records linear
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)
