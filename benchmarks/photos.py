"""Peak memory for phone photos that are stored rotated, beside the same photos stored upright.

    .venv/bin/python -m benchmarks.photos [--photos 24] [--paths run api gateway replica]

Each path is a process of its own. All but the replica send 12-megapixel JPEGs to a simulated
outside engine, which answers when it has them all. The replica only prepares them for its model.
"""

import argparse
import asyncio
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
from aiohttp import web
from PIL import ExifTags, Image

import abreast
from abreast.wire.content import data_url

ORIENTATIONS = {"upright": 1, "rotated": 6}
REPLY = {"choices": [{"index": 0, "message": {"content": "ok"}, "finish_reason": "stop"}]}


def write_photos(folder, count, orientation):
    noise = Image.merge("RGB", [Image.effect_noise((1000, 750), 60) for _ in range(3)])
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    noise.resize((4000, 3000)).save(file, "JPEG", exif=exif, quality=88)
    for number in range(count):
        Path(folder, f"{number}.jpg").write_bytes(file.getvalue() + number.to_bytes(2))


def photos_in(folder):
    return sorted(Path(folder).glob("*.jpg"))


def run(folder, url):
    rows = [{"prompt": "What is it?", "image": str(path)} for path in photos_in(folder)]
    with abreast.Fleet(url=url) as fleet:
        summary = abreast.evaluate(fleet, rows, grader=False, out=Path(folder, "run")).summary
    assert summary.generated == len(rows)


def api(folder, url):
    messages = [{"role": "user", "content": [{"type": "image"}]}]
    images = [(path.read_bytes(),) for path in photos_in(folder)]
    with abreast.Fleet(url=url) as fleet:
        fleet.generate([abreast.Request(messages=messages, images=one) for one in images])


def gateway(folder, url):
    from abreast.server.app import listening
    from abreast.server.service import Service
    from abreast.server.settings import ServerSettings

    async def serve():
        async with contextlib.aclosing(
            Service(abreast.Fleet(url=url), ServerSettings(port=0))
        ) as s:
            await s.load()
            async with listening(s) as address:
                print(address, flush=True)
                await asyncio.to_thread(sys.stdin.readline)

    asyncio.run(serve())


def replica(folder, url):
    from abreast.images import open_image

    files = [path.read_bytes() for path in photos_in(folder)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda file: open_image(file).resize((512, 512)).size, files))


PATHS = {path.__name__: path for path in (run, api, gateway, replica)}


@contextlib.asynccontextmanager
async def engine(count):
    everyone = asyncio.Barrier(count)

    async def handle(http):
        if http.path == "/v1/models":
            return web.json_response({"data": [{"id": "mock"}]})
        if http.path != "/v1/chat/completions":
            return web.Response(status=404)
        await http.release()
        await everyone.wait()
        return web.json_response(REPLY)

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


async def post_photos(url, folder):
    async def post(path):
        part = {"type": "image_url", "image_url": {"url": data_url(path.read_bytes())}}
        body = json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()
        async with aiohttp.request("POST", url, data=io.BytesIO(body), raise_for_status=True):
            pass

    await asyncio.gather(*map(post, photos_in(folder)))


async def peak(path, folder):
    async with engine(len(photos_in(folder))) as url:
        command = [sys.executable, __file__, "--child", path, folder, url]
        pipe = subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        if path == "gateway":
            address = (await child.stdout.readline()).decode().strip()
            await post_photos(f"{address}/v1/chat/completions", folder)
        printed, _ = await child.communicate(b"\n")
    return int(printed) >> 10


def main(flags):
    print(f"{'peak MiB':10}", *(f"{name:>8}" for name in ORIENTATIONS))
    for path in flags.paths:
        print(f"{path:10}", end="")
        for orientation in ORIENTATIONS.values():
            with tempfile.TemporaryDirectory() as folder:
                write_photos(folder, flags.photos, orientation)
                print(f" {asyncio.run(peak(path, folder)):8}", end="", flush=True)
        print()


def child(path, folder, url):
    PATHS[path](folder, url)
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=int, default=24)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    child(*options.child) if options.child else main(options)
