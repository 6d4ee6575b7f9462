"""Frozen, stalled and failing replicas, and those that are only slow."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from abreast.fleet.state.request import RequestState
from abreast.fleet.supervision import watchdog
from abreast.model import complete
from tests.fakes.engine import event, piece, prompt_of, refusal, send_stream
from tests.fakes.model import FakeModel
from tests.fakes.serving import ask, chat, until
from tests.fleet.replies import prompts_of, states


@pytest.mark.parametrize(("fault", "reason"), [("frozen", "health checks"), ("wedged", "progress")])
async def test_a_stuck_server_loses_its_work_and_comes_back(stage, caplog, fault, reason):
    stuck, well = await stage.engine(), await stage.engine()
    fleet = await stage.attach(stuck, well, stall_timeout=2)
    setattr(stuck, fault, True)
    prompts = [f"p{i}" for i in range(8)]
    assert prompts_of(await fleet.agenerate(prompts)) == prompts
    assert sorted(well.prompts()) == prompts
    assert states(fleet)[0] != "ready"
    await until(lambda: reason in caplog.text)
    setattr(stuck, fault, False)
    await until(lambda: states(fleet) == ["ready", "ready"])


async def test_a_long_generation_is_not_a_stall(stage):
    await asyncio.gather(*(generate_slowly(stage, sign) for sign in ("bytes", "counters", "probe")))


async def generate_slowly(stage, sign):
    """Ask a server whose only sign of progress is `sign`."""

    async def slowly(http, body):
        if prompt_of(body) == "Hi":
            await asyncio.sleep(0 if sign == "probe" else 600)
            return None
        if sign != "bytes":
            await asyncio.sleep(3)
            return None
        response = await send_stream(http, [])
        for _ in range(30):
            await response.write(event(piece("x")))
            await asyncio.sleep(0.1)
        await response.write(event(piece(finish="stop")))
        return response

    tokens = itertools.count()
    metrics = {"/metrics": lambda: f'vllm:generation_tokens_total{{engine="0"}} {next(tokens)}.0'}
    engine = await stage.engine("vllm", script=slowly, pages=metrics if sign == "counters" else {})
    fleet = await stage.attach(engine, stall_timeout=2)
    await fleet.agenerate(["long"])
    assert engine.prompts() == ["long"], sign


async def test_only_a_request_that_is_silent_beyond_its_budget_is_sent_again(stage, monkeypatch):
    monkeypatch.setattr(watchdog, "_SILENT_STALLS", 1)
    monkeypatch.setattr(watchdog, "_TOKEN_SECONDS", 1)
    over = asyncio.Event()

    async def script(http, body):
        prompt = prompt_of(body)
        if prompt.endswith("slow"):
            response = await send_stream(http, [])
            while not over.is_set():
                await response.write(event(piece("x")))
                await asyncio.sleep(0.05)
            await response.write(event(piece(finish="stop")))
            return response
        if engine.prompts().count(prompt) == 1:
            await over.wait()
        return None

    def relayed(prompt, **fields):
        return stage.call(gateway, "/v1/chat/completions", chat(prompt, **fields))

    engine = await stage.engine(script=script)
    fleet = await stage.attach(engine, stall_timeout=2)
    gateway = await stage.serve(fleet)
    healthy = asyncio.gather(
        complete(fleet, ask("slow", max_tokens=1)),
        complete(fleet, ask("long", max_tokens=1000)),
        relayed("relayed slow", max_tokens=1, stream=True),
        relayed("relayed long"),
    )
    await until(lambda: engine.running == 4)
    reply, (status, _) = await asyncio.gather(
        complete(fleet, ask("lost", max_tokens=1)), relayed("relayed lost", max_tokens=1)
    )
    over.set()
    await healthy
    assert (reply.text, status, fleet.workers()[0].restarts) == ("lost|0", 200, 0)
    assert sorted(engine.prompts()[4:]) == ["lost", "lost", "relayed lost", "relayed lost"]


async def test_silence_is_not_counted_while_a_request_may_be_in_a_queue():
    model, request = FakeModel(delay=lambda _: 600), RequestState(budget=1)
    model.http = SimpleNamespace(progress=0)
    watching = asyncio.create_task(
        watchdog.Watchdog(model, 0.001, {request}).interrupt_silent_requests()
    )
    await until(lambda: model.running)
    await asyncio.sleep(0.1)
    watching.cancel()
    assert request.interruption is None


async def test_a_lost_probe_does_not_lift_the_limit_on_silence():
    delays = iter([600])
    model, request = FakeModel(delay=lambda _: next(delays, 0)), RequestState(0, [])
    model.http = SimpleNamespace(progress=0)
    watching = asyncio.create_task(
        watchdog.Watchdog(model, 0.001, {request}).interrupt_silent_requests()
    )
    await until(lambda: request.silence > watchdog._SILENT_STALLS)
    watching.cancel()
    await until(lambda: not model.running)


async def test_a_replica_that_fails_everything_does_not_swallow_the_queue(stage):
    async def fail(*_):
        return refusal(500, "CUDA error")

    fleet = await stage.attach(await stage.engine(script=fail), await stage.engine(), concurrency=4)
    prompts = [f"10 {i}" for i in range(40)]
    assert prompts_of(await fleet.agenerate(prompts)) == prompts
    assert "CUDA error" in fleet.workers()[0].reason


async def test_a_server_whose_counters_advance_but_which_answers_nothing_is_given_up(
    stage, monkeypatch
):
    monkeypatch.setattr(watchdog, "_SILENT_STALLS", 1)
    monkeypatch.setattr(watchdog, "_TOKEN_SECONDS", 0)
    tokens = itertools.count()
    metrics = {"/metrics": lambda: f"vllm:generation_tokens_total {next(tokens)}"}
    stuck, well = await stage.engine("vllm", pages=metrics), await stage.engine("vllm")
    fleet = await stage.attach(stuck, well, stall_timeout=1)
    stuck.wedged = True
    assert (await complete(fleet, ask("a"))).replica == 1
    assert stuck.prompts() == ["a"]
    assert states(fleet)[0] != "ready"


async def test_a_check_that_is_cancelled_just_as_a_request_fails_ends():
    """Python 3.11's `asyncio.wait_for` would drop the cancellation."""
    http = SimpleNamespace(progress=0, check_health=lambda _: asyncio.sleep(0))
    dog = watchdog.Watchdog(SimpleNamespace(http=http), 120, [])
    checking = asyncio.create_task(dog.until_unhealthy())
    await asyncio.sleep(0.01)
    dog.check_after_failure()
    checking.cancel()
    await asyncio.wait([checking], timeout=5)
    assert checking.cancelled()
