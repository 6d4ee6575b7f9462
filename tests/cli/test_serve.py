"""`abreast serve` and `abreast check`, run as a user runs them."""

import asyncio
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from abreast.cli import main
from abreast.fleet.clients import http
from tests.fakes.engine import refusal
from tests.fakes.serving import FAKE_VLLM, HEAR_CTRL_C, alive, chat, until

CHAT = "/v1/chat/completions"


@pytest.fixture
async def serve(stage):
    """Starts `abreast serve`, and gives its process and address when it is ready."""
    started = []

    async def start(*arguments):
        code = HEAR_CTRL_C + "from abreast.cli import main; main()"
        command = [sys.executable, "-c", code, "serve"]
        process = await asyncio.create_subprocess_exec(*command, "--port=0", *arguments, stderr=-1)
        started.append(process)
        while not (ready := re.search(r"at (\S+)/v1", (await process.stderr.readline()).decode())):
            assert not process.stderr.at_eof()
        return SimpleNamespace(process=process, url=ready[1])

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.fixture
def run(capsys):
    async def run(*arguments):
        def exit_status():
            with pytest.raises(SystemExit) as ending:
                main(list(arguments))
            return ending.value.code

        return await asyncio.to_thread(exit_status), "".join(capsys.readouterr())

    return run


async def test_sigterm_drains(stage, serve):
    engines = [await stage.engine(), await stage.engine()]
    server = await serve("--worker-urls", *(engine.url for engine in engines))
    assert len((await stage.call(server, "/workers"))[1]["workers"]) == 2
    engines[0].wedged = True
    running = asyncio.create_task(stage.call(server, CHAT, chat("slow", seed=1)))
    await until(lambda: engines[0].running)
    server.process.terminate()
    assert b"finishing 1 sample before" in await server.process.stderr.readline()
    assert (await stage.call(server, "/health"))[0] == 503
    assert (await stage.call(server, CHAT, chat("late")))[0] == 503
    engines[0].wedged = False
    assert (await running)[1]["choices"][0]["message"]["content"] == "slow|1"
    assert await server.process.wait() == 0


async def test_ctrl_c_ends_the_replicas_first(serve):
    launch = ["--engine", "vllm", "--engine-command", FAKE_VLLM["engine_command"]]
    server = await serve("m", "--replicas", "2", "--engine-arg", "children", *launch)
    descendants = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(signal.SIGINT)
    assert await server.process.wait() == 130
    assert (len(descendants), alive(descendants)) == (8, [])
    assert b"Traceback" not in await server.process.stderr.read()


async def test_serve_explains_why_it_cannot_start(stage, run, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # it runs off the main thread here
    engine = await stage.engine()
    for arguments, message in [
        (["--url", engine.url, "--port", str(engine.port)], "Address already in use"),
        (["other", "--url", engine.url, "--port", "0"], "does not serve other"),
        (["m", "--host", "0.0.0.0"], "--no-auth"),
        ([], "name a model"),
    ]:
        status, output = await run("serve", *arguments)
        assert (status, message in output) == (2, True), output


async def test_check_names_the_first_fault(stage, run):
    async def fault(server, *arguments):
        status, output = await run("check", server.url, "--url-key", "sesame", *arguments)
        assert status == 1
        return output.splitlines()[-1]

    engine, spare = await stage.engine(key="sesame"), await stage.engine()
    fleet = await stage.attach(engine, spare, url_key="sesame")
    gateway = await stage.serve(fleet)
    status, output = await run("check", gateway.url + "/v1")
    assert (status, "2 of 2 replicas" in output, "generated a token" in output) == (0, True, True)
    assert "refuses the API key" in await fault(engine, "--url-key", "barley")
    assert "does not serve other" in await fault(engine, "--model", "other")
    engine.wedged = True
    assert "wedged" in await fault(engine, "--timeout", "1")
    await spare.stop()
    assert "nothing is listening" in await fault(spare)
    await until(lambda: fleet.workers()[1].state != "ready")
    assert f"replica 1 ({spare.url}) is down" in await fault(gateway)
    engine.loading = True
    assert "not ready: Loading model" in await fault(engine)


async def test_check_finds_a_proxy_in_the_way(stage, run, monkeypatch):
    engine, proxy = await stage.engine(), await stage.engine()
    proxy.loading = True
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "elsewhere")
    status, output = await run("check", engine.url)
    assert (status, "add 127.0.0.1 to NO_PROXY" in output) == (1, True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (await run("check", engine.url))[0] == 0


async def test_a_proxy_needs_no_scheme_and_a_dead_one_is_named(stage, run, monkeypatch):
    engine, proxy = await stage.engine(), await stage.engine()
    address = proxy.url.removeprefix("http://")
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("no_proxy", "elsewhere")
    status, output = await run("check", engine.url)
    assert (status, f"the proxy {address} passes" in output) == (0, True)
    await proxy.stop()
    monkeypatch.setattr(http, "is_local", lambda _: False)
    status, output = await run("check", engine.url)
    assert (status, f"cannot connect to the proxy {address}" in output) == (1, True)


async def test_check_gives_the_reason_why_a_chat_is_refused(stage, run):
    async def refuses(_, body):
        return refusal(400, "no top_k here") if "messages" in body else refusal(404, "Not Found")

    status, output = await run("check", (await stage.engine(script=refuses)).url)
    assert (status, "one-token request: no top_k here" in output) == (1, True)


@pytest.mark.parametrize("seconds", ["0", "inf", "nan"])
async def test_check_never_waits_without_a_bound(stage, run, seconds):
    engine = await stage.engine()
    engine.frozen = True
    status, output = await run("check", engine.url, "--timeout", seconds)
    assert (status, "--timeout must be" in output) == (2, True)


def test_the_command_line_imports_nothing_heavy():
    code = "import sys, abreast.cli; abreast.cli.build_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "typer" in modules.split()
    assert not {"torch", "transformers", "aiohttp"} & set(modules.split())
