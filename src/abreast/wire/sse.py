"""Server-sent events. Only their data is kept: inference servers use no other field."""

import codecs
from typing import Any

import msgspec

CONTENT_TYPE = "text/event-stream"
JSON_LINES = "application/x-ndjson"  # what Ollama streams in its place
STREAM_TYPES = (CONTENT_TYPE, JSON_LINES)
DONE = b"[DONE]"
_DATA = (b"data:", codecs.BOM_UTF8 + b"data:")  # a stream may start with a byte order mark


def frame(data: bytes) -> bytes:
    return b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"


def event(body: Any) -> bytes:
    return frame(msgspec.json.encode(body))


class LineReader:
    """Parses a stream that arrives in arbitrary pieces, and in which each line is an event."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that this piece completes."""
        return [bytes(line) for line in self._lines(received) if line.strip()]

    def _lines(self, received: bytes) -> list[bytearray]:
        self._partial += received
        if b"\n" not in received:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return lines


class EventReader(LineReader):
    """Parses server-sent events, each of which ends with a blank line."""

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        events = []
        for line in self._lines(received):
            if line.startswith(_DATA):
                self._data.append(bytes(line[line.index(b":") + 1 :].strip()))
            elif self._data and not line.strip():
                events.append(b"\n".join(self._data))
                self._data = []
        return events


def reader_for(content_type: str) -> LineReader:
    return LineReader() if content_type == JSON_LINES else EventReader()
