"""A fleet's answers all come from one model, whatever happens to its replicas."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from abreast import ReplicaError, RequestError, UsageError
from abreast.fleet.supervision.admission import Admission
from abreast.model import complete
from tests.fakes.model import FakeModel
from tests.fakes.serving import FAKE_BUILTIN, ask, engine_process, until
from tests.fleet.replies import states

OLD = {"fingerprint": "sha256:old", "context": 4096, "dtype": "float32"}


async def test_a_replica_that_restarts_on_other_weights_continues_no_reply(stage, monkeypatch):
    monkeypatch.setenv("FAKE_INFO", json.dumps(OLD))
    fleet = await stage.fleet("m", **FAKE_BUILTIN)
    stream = fleet.stream(ask("long " * 700))
    while not (await anext(stream)).text:
        pass
    monkeypatch.setenv("FAKE_INFO", json.dumps(OLD | {"fingerprint": "sha256:new"}))
    engine_process(fleet.workers()[0]).kill()
    with pytest.raises(ReplicaError, match=r"no replica is left.*sha256:new, not sha256:old"):
        async for _ in stream:
            pass
    monkeypatch.setenv("FAKE_INFO", json.dumps(OLD))
    await until(lambda: states(fleet) == ["ready"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "sha256:new"}, "other weights"),
        ({"fingerprint": None}, "other weights"),
        ({"context": 2048}, "context of 2048 tokens, not 4096"),
        ({"dtype": "bfloat16"}, "in bfloat16"),
        ({"versions": {"torch": "9"}}, "would give other answers"),
    ],
)
async def test_a_server_that_is_replaced_between_checks_gets_no_work(stage, change, message):
    replaced, kept = FakeModel(lambda _: "new", **OLD), FakeModel(lambda _: "old", **OLD)
    server = await stage.serve(replaced)
    fleet = await stage.attach(server, await stage.serve(kept))
    replaced.described = replace(replaced.described, **change)
    await server.load()
    assert {reply.text for reply in await fleet.agenerate(list("abcd"))} == {"old"}
    await until(lambda: states(fleet) == ["failed", "ready"])
    assert message in fleet.workers()[0].reason


async def test_servers_with_different_weights_make_no_fleet(stage):
    servers = [await stage.serve(FakeModel(fingerprint=f"sha256:{name}")) for name in "ab"]
    with pytest.raises(UsageError, match=r"different weights.*sha256:a.*sha256:b"):
        await stage.attach(*servers)


async def test_replicas_that_fused_different_layers_are_not_exact_together(stage, caplog):
    models = [FakeModel(fusion=fusion, **OLD) for fusion in "aab"]
    first, second, other = [await stage.serve(model) for model in models]
    info = await (await stage.attach(first, other)).info()
    assert not info.exact and "fused different layers" in info.notes[0]

    fleet = await stage.attach(first, second)
    assert (await fleet.info()).exact
    models[1].described = models[2].described
    await second.load()
    await fleet._coordinator.replicas[1].restart("it was replaced")
    await until(lambda: states(fleet) == ["ready", "ready"])
    info = await fleet.info()
    assert not info.exact and "fused different layers" in info.notes[0] in caplog.text


def test_a_replica_that_is_no_longer_exact_is_refused_with_its_own_reason():
    admission, info = Admission(), FakeModel(**OLD).described
    admission.settle([("url", info)], 1, launched=True)
    with pytest.raises(ReplicaError, match=r"replica 0 is no longer exact\. It has no kernel"):
        admission.check("replica 0", info, replace(info, exact=False, notes=("It has no kernel",)))


async def test_every_replica_keeps_to_the_smallest_context_and_the_first_date(stage):
    first = FakeModel(lambda _: "x" * 200, context=50, date="2030-01-01")
    second = FakeModel(lambda _: "x" * 200, context=100, date="2030-01-02")
    fleet = await stage.attach(await stage.serve(first), await stage.serve(second))
    replies = await fleet.agenerate(["aa", "bb"])
    assert [(r.replica, len(r.text), r.reduced_max_tokens) for r in replies] == [
        (0, 48, 48),
        (1, 48, 48),
    ]
    assert second.requests[0].chat_template_kwargs == {"today": "2030-01-01"}
    with pytest.raises(RequestError) as caught:
        await fleet.agenerate(["a" * 60, "b" * 60])
    assert all(isinstance(reply, RequestError) for reply in caught.value.replies)


async def test_an_outside_server_is_known_by_what_it_reports(stage, monkeypatch):
    monkeypatch.setattr("abreast.fleet.supervision.watchdog._CHECKS_BETWEEN_DESCRIPTIONS", 1)
    pages = {"/model_info": {"model_path": "/models/policy", "weight_version": "1"}}
    fleet = await stage.attach(await stage.engine("sglang", pages=pages), stall_timeout=4)
    assert (await fleet.info()).fingerprint == "reported:/models/policy 1"
    pages["/model_info"]["weight_version"] = "2"
    await until(lambda: states(fleet) != ["ready"])
    with pytest.raises(ReplicaError, match="policy 2, not reported:/models/policy 1"):
        await asyncio.wait_for(complete(fleet, ask("a")), 30)


async def test_outside_servers_at_different_paths_get_a_warning(stage):
    fleet = await stage.attach(*[await stage.engine("vllm", root=path) for path in ("/a", "/b")])
    info = await fleet.info()
    assert info.fingerprint is None
    assert "may have different weights" in info.notes[0]
