"""Updates of stand-ins for vLLM and SGLang, launched and attached."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from abreast import ReplicaError, UsageError
from abreast.checkpoint_files import locate
from tests.fakes.serving import FAKE_VLLM, engine_process, until


def checkpoint(folder, value=0.0, shape=(2,), **files):
    folder.mkdir()
    for name, text in ({"config.json": "{}", "tokenizer.json": "{}"} | files).items():
        (folder / name).write_text(text)
    save_file({"weight": np.full(shape, value, np.float32)}, folder / "model.safetensors")
    return str(folder)


async def launched_on(stage, fleet):
    """The fingerprint of the folder that the first replica was launched on."""
    _, launch = await stage.call(fleet.workers()[0], "/launch")
    return locate(launch["arguments"][1]).fingerprint()


async def test_an_engine_without_routes_restarts_on_a_copy_of_the_weights(stage, tmp_path):
    old, new = checkpoint(tmp_path / "old"), checkpoint(tmp_path / "new", 1)
    fleet, fingerprint = await stage.fleet(old, **FAKE_VLLM), locate(new).fingerprint()
    with pytest.raises(UsageError, match=r"weight of .*wide has the shape \[3\], not \[2\]"):
        await fleet.aupdate_weights(checkpoint(tmp_path / "wide", shape=(3,)))
    assert await fleet.aupdate_weights(new) == 1
    shutil.rmtree(new)
    engine_process(fleet.workers()[0]).kill()
    [reply] = await fleet.agenerate(["a"])
    info = await fleet.info()
    assert (reply.weight_version, info.name, info.fingerprint) == (1, old, fingerprint)
    assert await launched_on(stage, fleet) == fingerprint

    await fleet.asleep()
    assert fleet.workers()[0].pid is None
    await fleet.awake()
    assert await launched_on(stage, fleet) == fingerprint
    copy = fleet.updated_weights.folder
    await fleet.aclose()
    assert not copy.parent.exists()


async def test_weights_on_which_no_replica_starts_are_withdrawn(stage, tmp_path):
    old = checkpoint(tmp_path / "old")
    fleet = await stage.fleet(old, **FAKE_VLLM)
    bad = checkpoint(tmp_path / "bad", 1, **{"config.json": '{"fake": "fails to load"}'})
    with pytest.raises(ReplicaError, match=r"(?s)no replica took the new weights.*fails to load"):
        await fleet.aupdate_weights(bad)
    [reply] = await fleet.agenerate(["a"])
    assert (reply.weight_version, await launched_on(stage, fleet)) == (0, locate(old).fingerprint())


async def test_a_launched_vllm_with_its_routes_is_not_restarted(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    fleet = await stage.fleet(checkpoint(tmp_path / "old"), **FAKE_VLLM)
    await fleet.aupdate_weights(new := checkpoint(tmp_path / "new", 1))
    (reload, body), (reset, _) = (await stage.call(fleet.workers()[0], "/posts"))[1]
    assert (reload, body["method"], reset) == (
        "/collective_rpc",
        "reload_weights",
        "/reset_prefix_cache",
    )
    sent = locate(body["kwargs"]["weights_path"]).fingerprint()
    assert sent == locate(new).fingerprint() == (await fleet.info()).fingerprint
    assert fleet.workers()[0].restarts == 0


async def test_an_attached_sglang_gets_the_weights_again_when_it_returns(stage, tmp_path):
    def start(port=0):
        return stage.engine("sglang", pages={"/update_weights_from_disk": {}}, port=port)

    engine = await start()
    fleet = await stage.attach(engine)
    await fleet.aupdate_weights(checkpoint(tmp_path / "new"), 5)
    [(_, body)] = engine.posts
    assert (body["weight_version"], Path(body["model_path"]).is_dir()) == ("5", True)
    await engine.stop()
    await until(lambda: fleet.workers()[0].state != "ready")
    again = await start(engine.port)
    assert [reply.weight_version for reply in await fleet.agenerate(["a"])] == [5]
    assert again.posts == engine.posts
    with pytest.raises(UsageError, match="only abreast's own can be put to sleep"):
        await fleet.asleep()


async def test_a_server_that_takes_no_weights_is_named(stage, tmp_path):
    new = checkpoint(tmp_path / "new")
    for owner, message in {"vllm": "no route /collective_rpc", "llamacpp": "not llamacpp"}.items():
        fleet = await stage.attach(await stage.engine(owner))
        with pytest.raises(UsageError, match=message):
            await fleet.aupdate_weights(new)
        assert [reply.weight_version for reply in await fleet.agenerate(["a"])] == [0]
