import asyncio
import io

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from abreast import Fleet, Request, RequestError, UsageError
from abreast.model import Chunk, complete
from abreast.server.settings import ServerSettings
from abreast.wire.content import data_url
from tests.fakes.model import FakeModel
from tests.fakes.serving import chat, until

CHAT = "/v1/chat/completions"


def png(size, mode="1"):
    file = io.BytesIO()
    Image.new(mode, size).save(file, "PNG")
    return file.getvalue()


def showing(url):
    return chat([{"type": "image_url", "image_url": {"url": url}}])


async def refused(stage, server, body, path=CHAT, **options):
    status, reply = await stage.call(server, path, body, **options)
    return f"{status} {reply['error']['message']}"


def test_another_address_needs_a_key_or_an_explicit_choice():
    with pytest.raises(UsageError, match=r"--api-key.*--no-auth"):
        ServerSettings(host="0.0.0.0")
    assert ServerSettings(host="0.0.0.0", no_auth=True).host == "0.0.0.0"
    assert ServerSettings().host == "127.0.0.1"


async def test_the_key_guards_every_route_but_health(stage):
    server = await stage.serve(FakeModel(), api_key="sesame")
    for path in ("/v1/models", "/metrics", "/workers", "/abreast/stream", "/abreast/counters"):
        assert (await stage.call(server, path))[0] == 401
    for key, status in [("Bearer barley", 401), ("Bearer é", 401), ("Bearer sesame", 200)]:
        assert (await stage.call(server, CHAT, chat("a"), headers={"Authorization": key}))[
            0
        ] == status
    assert (await stage.call(server, "/health"))[0] == 200
    fleet = await stage.attach(server, url_key="sesame")
    assert (await fleet.agenerate(["in"]))[0].text == "in"


async def test_a_web_page_cannot_use_a_server_without_a_key(stage):
    server = await stage.serve(FakeModel())
    for origin, status in [("https://example.org", 403), ("http://localhost:3000", 200)]:
        assert (await stage.call(server, CHAT, chat("a"), headers={"Origin": origin}))[0] == status


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "file:///tmp/picture.png"}},
        {"type": "image_url", "image_url": "/tmp/picture.png"},
        {"image_url": "http://127.0.0.1:1/picture.png"},
        {"type": "video_url", "video_url": {"url": "http://127.0.0.1:1/film.mp4"}},
        {"type": "image", "path": "picture.png"},
    ],
)
async def test_only_data_urls_reach_an_engine(stage, part):
    engine = await stage.engine()
    gateway = await stage.serve(await stage.attach(engine))
    assert "is not a data URL" in await refused(stage, gateway, chat([part]))
    assert "over the limit" in await refused(stage, gateway, showing(data_url(png((9000, 9000)))))
    assert engine.bodies == []
    native = await stage.attach(await stage.serve(FakeModel()))
    with pytest.raises(RequestError, match="an image part must be"):
        await complete(native, Request(**chat([part])))


async def test_an_allowed_host_is_fetched_by_the_gateway_without_redirects(stage):
    async def site(http):
        if http.path == "/moved":
            raise web.HTTPFound("/picture")
        return web.Response(body=png((2, 2), "RGB"))

    engine = await stage.engine()
    async with RawTestServer(site) as host:
        address = f"127.0.0.1:{host.port}"
        gateway = await stage.serve(await stage.attach(engine), image_hosts=(address,))
        assert (await stage.call(gateway, CHAT, showing(f"http://{address}/picture")))[0] == 200
        assert engine.bodies[0]["messages"] == showing(data_url(png((2, 2), "RGB")))["messages"]
        assert "status 302" in await refused(stage, gateway, showing(f"http://{address}/moved"))
        assert "not a data URL" in await refused(stage, gateway, showing(engine.url + "/health"))


async def test_a_host_that_does_not_answer_is_named_as_the_cause(stage, monkeypatch):
    monkeypatch.setattr("abreast.server.media._FETCH_SECONDS", 0.05)
    async with RawTestServer(lambda _: asyncio.sleep(1, web.Response())) as host:
        address = f"127.0.0.1:{host.port}"
        server = await stage.serve(FakeModel(), image_hosts=(address,))
        assert "within 0.05 s" in await refused(stage, server, showing(f"http://{address}/a"))


async def test_limits(stage):
    model = FakeModel()
    server = await stage.serve(model, max_body_mb=1, max_queue=2)
    for body, message in [
        (chat("x" * (1 << 20)), "413 the body is over the limit of 1 MB"),
        (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", "400 the body is nested more than 64"),
        (b"[" * 100_000, "400 the body is nested more than 64"),
        (b'{"a": ', "400 the body is not valid JSON"),
        (b'{"a": "\xff"}', "400 the body is not valid JSON"),
        (b"[]", "400 the body must be a JSON object"),
        (showing(data_url(png((9000, 9000)))), "400 an image of 9000x9000 is over the limit"),
        (showing("data:image/png;base64,A"), "400 an image's data URL is not valid base64"),
        (chat("a", n=3), "400 the request asks for 3 samples"),
    ]:
        assert (await refused(stage, server, body)).startswith(message)
    assert await refused(stage, server, {}, "/nowhere") == "404 Not Found: POST /nowhere"
    assert model.requests == []

    model.delay = lambda _: 600
    filling = asyncio.create_task(stage.call(server, CHAT, chat("a", n=2)))
    await until(lambda: model.running == 2)
    assert (await refused(stage, server, chat("a"))).startswith("429 the queue is full")
    filling.cancel()


async def test_health_says_why_it_is_not_ready(stage):
    engine = await stage.engine()
    fleet = await stage.attach(engine)
    gateway = await stage.serve(fleet, load=False)
    assert await refused(stage, gateway, None, "/health") == "503 the model is still loading"
    assert await refused(stage, gateway, chat("a")) == "503 the model is still loading"
    await gateway.load()
    assert (await stage.call(gateway, "/health"))[0] == 200
    await engine.stop()
    await until(lambda: fleet.workers()[0].state != "ready")
    assert "nothing is listening" in await refused(stage, gateway, None, "/health")
    [worker] = (await stage.call(gateway, "/workers"))[1]["workers"]
    assert (worker["url"], worker["state"] == "ready") == (engine.url, False)


async def test_tokenize_and_metrics(stage):
    gateway = await stage.serve(await stage.attach(await stage.serve(FakeModel())))
    for body in ({"prompt": "ab"}, chat("ab", model="fake")):
        reply = {"count": 2, "max_model_len": 8192, "tokens": [97, 98]}
        assert await stage.call(gateway, "/tokenize", body) == (200, reply)
    await stage.call(gateway, CHAT, chat("abc"))
    families = text_string_to_metric_families((await stage.call(gateway, "/metrics"))[1])
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["abreast_request_seconds_count", CHAT, "200"] == 1
    assert (values["abreast_tokens_total",], values["abreast_replica_ready", "0"]) == (3, 1)


async def test_a_bug_is_an_error_like_any_other(stage, caplog):
    class Faulty(FakeModel):
        async def stream(self, request):
            yield Chunk(text="a")
            raise KeyError("slot")

    server = await stage.serve(Faulty())
    assert await refused(stage, server, chat("hi")) == "500 KeyError: 'slot'"
    _, events = await stage.call(server, CHAT, chat("hi", stream=True))
    assert "KeyError" in events and events.endswith("data: [DONE]\n\n")
    assert 'status="500"' in (await stage.call(server, "/metrics"))[1]
    assert caplog.text.count("Traceback") == 2


async def test_loading_is_said_once_unless_something_holds_it_up(stage):
    engine = await stage.engine()
    engine.frozen = engine.loading = True
    fleet = Fleet(url=engine.url)
    gateway = await stage.serve(fleet, load=False)
    loading = asyncio.create_task(gateway.load())
    await until(fleet.workers)
    assert await refused(stage, gateway, None, "/health") == "503 the model is still loading"
    engine.frozen = False
    await until(lambda: fleet.workers()[0].reason == "Loading model")
    assert "(replica 0 is starting: Loading" in await refused(stage, gateway, None, "/health")
    engine.loading = False
    await loading
    await fleet.aclose()
