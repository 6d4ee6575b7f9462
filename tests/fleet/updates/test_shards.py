"""Writing one file of a fleet's copy."""

import errno
import os

import pytest

from abreast.file_hash import Span
from abreast.fleet.updates.shards import Part

BYTES = bytes(range(256))


@pytest.fixture
def part(tmp_path):
    (origin := tmp_path / "origin").write_bytes(BYTES)
    (copy := tmp_path / "copy").write_bytes(bytes(104))
    return Part(copy, b"head", Span(origin, range(50, 150)))


@pytest.mark.parametrize("calls", [0, 2, 100])
def test_a_copy_is_whole_wherever_the_system_stops_copying(part, monkeypatch, calls):
    allowed = iter(range(calls))

    def sendfile(target, origin, offset, count):
        if next(allowed, None) is None:
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.write(target, os.pread(origin, min(count, 7), offset))

    monkeypatch.setattr(os, "sendfile", sendfile)
    part.write()
    assert part.path.read_bytes() == b"head" + BYTES[50:150]


def test_a_source_that_has_shrunk_is_noticed(part):
    part.origin.path.write_bytes(BYTES[:100])
    with pytest.raises(OSError, match="copied only in part"):
        part.write()
