"""Attaching to servers, and restarting replicas."""

import asyncio
import signal

import pytest

from abreast import Fleet, ReplicaError, UsageError
from tests.fakes.serving import FAKE_VLLM, engine_process, until
from tests.fleet.replies import prompts_of, states


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("abreast.fleet.supervision.replica._FIRST_PAUSE", 0.03)
    monkeypatch.setattr("abreast.fleet.supervision.startup._LISTEN_SECONDS", 0.5)


async def test_a_launched_replica_is_replaced(stage):
    async def survive(fault):
        fleet = await stage.fleet("model", stall_timeout=2, **FAKE_VLLM)
        process = engine_process(fleet.workers()[0])
        process.send_signal(fault)
        assert prompts_of(await fleet.agenerate(["50 a", "50 b"])) == ["50 a", "50 b"], fault
        assert not process.is_running(), fault
        assert (await fleet.counters())["restarts"] == 1, fault

    await asyncio.gather(*map(survive, [signal.SIGKILL, signal.SIGSTOP, signal.SIGUSR2]))


async def test_with_no_replica_left_callers_get_the_cause(stage, tmp_path):
    gone = tmp_path / "gone"
    fleet = await stage.fleet("model", engine_args={"die_if": str(gone)}, **FAKE_VLLM)
    gone.touch()
    engine_process(fleet.workers()[0]).kill()
    for _ in range(2):
        with pytest.raises(ReplicaError, match=r"(?s)no replica is left.*the weights are gone"):
            await fleet.agenerate(["a"])
    gone.unlink()
    await until(lambda: states(fleet) == ["ready"])


async def test_an_attached_server_that_goes_away_is_reported_and_awaited(stage):
    engine = await stage.engine()
    fleet = await stage.attach(engine)
    await engine.stop()
    with pytest.raises(ReplicaError, match=f"no replica is left.*listening at {engine.url}"):
        await fleet.agenerate(["a"])
    impostor = await stage.engine(name="other", port=engine.port)
    await until(lambda: "now serves other" in fleet.workers()[0].reason)
    impostor.entry["id"] = "fake"
    await until(lambda: states(fleet) == ["ready"])


async def test_attaching_waits_for_a_server_that_is_loading(stage):
    engine = await stage.engine()
    engine.loading = True
    with pytest.raises(ReplicaError, match=r"not ready after 0.5 s.*Loading model"):
        await stage.attach(engine, start_timeout=0.5)
    asyncio.get_running_loop().call_later(0.3, setattr, engine, "loading", False)
    assert states(await stage.attach(engine)) == ["ready"]


async def test_attaching_names_what_is_wrong(stage):
    engine = await stage.engine(key="sesame")
    for settings, message in [
        ({}, "needs an API key"),
        ({"url_key": "barley"}, "refuses the API key"),
        ({"url_key": "sesame\n"}, "key holds a line break"),
        ({"url_key": "sesame", "model": "other"}, "does not serve other; it serves fake"),
    ]:
        with pytest.raises(UsageError, match=message):
            await stage.attach(engine, **settings)
    with pytest.raises(UsageError, match="different models"):
        await stage.attach(engine, await stage.engine(name="other"), url_key="sesame")
    fleet = await stage.fleet("fake", url=engine.url + "/v1/", url_key="sesame")
    assert prompts_of(await fleet.agenerate(["in"])) == ["in"]
    assert "sesame" not in repr(fleet.settings)
    await engine.stop()
    with pytest.raises(ReplicaError, match=f"nothing is listening at {engine.url}"):
        await Fleet(url=engine.url).info()
