"""A photo that is stored rotated takes no more memory than one that is stored upright."""

import asyncio
import io
import random
import time
import tracemalloc

import pytest
from PIL import ExifTags, Image

from abreast import Fleet, aevaluate, images
from abreast.fleet.clients.relay import RelayResponse
from abreast.wire.content import data_url
from tests.fakes.model import FakeModel
from tests.fakes.serving import chat, stage  # noqa: F401

UPRIGHT, ROTATED = 1, 6


def photo(orientation, size=(400, 300)):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = random.Random(0).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(file, "JPEG", exif=exif, quality=90)
    return file.getvalue()


@pytest.fixture(autouse=True)
def treat_as_large(monkeypatch):
    monkeypatch.setattr(images, "_LOSSLESS_PIXELS", 0)


@pytest.fixture
def decoded(monkeypatch):
    """How many images have pixels in memory, each time that one is derived from another."""

    def alive():
        stats = Image.core.get_stats()
        return stats["allocated_blocks"] + stats["reused_blocks"] - stats["freed_blocks"]

    def counting(image, core):
        time.sleep(0.01)  # so that threads overlap
        counts.append(alive() - before)
        return derive(image, core)

    counts, before, derive = [], alive(), Image.Image._new
    monkeypatch.setattr(Image.Image, "_new", counting)
    return counts


def test_the_builtin_engine_holds_no_more_pixels(decoded):
    peaks = []
    for file in [photo(UPRIGHT), photo(ROTATED)]:
        decoded.clear()
        images.open_image(file)
        peaks.append(max(decoded))
    assert peaks[1] <= peaks[0]


async def test_rotating_holds_no_more_photos_than_there_are_threads(decoded):
    file = photo(ROTATED)
    decoded.clear()
    await asyncio.gather(*(images.in_image_thread(images.normalize_image, file) for _ in range(8)))
    assert max(decoded) <= max(2, images._THREADS)


async def held_while_waiting(send, readings):
    """The bytes held for each photo, upright and then rotated, from `readings` of tracemalloc."""
    held = []
    for file in (photo(ROTATED), photo(UPRIGHT), photo(ROTATED)):  # the first warms up
        tracemalloc.start()
        try:
            await send(file)
        finally:
            tracemalloc.stop()
        held.append(readings[-1] / len(file))
    return held[1:]


async def test_a_run_holds_a_photo_in_one_form(tmp_path_factory):
    readings = []

    def reply(request):
        large = (trace.size for trace in tracemalloc.take_snapshot().traces)
        readings.append(sum(size for size in large if size > len(request.images[0]) // 2))
        return "ok"

    async def send(file):
        rows, model = [{"prompt": "q", "image": file}], FakeModel(reply, engine="vllm")
        await aevaluate(model, rows, grader=False, out=tmp_path_factory.mktemp("run"))

    upright, rotated = await held_while_waiting(send, readings)
    assert rotated < upright + 0.25


async def test_a_gateway_holds_a_photo_in_one_form(stage, monkeypatch):  # noqa: F811
    readings = []

    async def relay(fleet, call, emit):
        readings.append(tracemalloc.get_traced_memory()[0])
        return RelayResponse(200, "application/json", b"{}")

    async def send(file):
        body = chat([{"type": "image_url", "image_url": {"url": data_url(file)}}])
        assert await stage.call(gateway, "/v1/chat/completions", body) == (200, {})

    gateway = await stage.serve(await stage.attach(await stage.engine()))
    monkeypatch.setattr(Fleet, "relay", relay)
    upright, rotated = await held_while_waiting(send, readings)
    assert rotated < upright + 1  # a second copy in base64 would add 1.33
