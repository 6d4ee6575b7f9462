"""What an outside engine loaded is known from its files."""

import asyncio
import json

import pytest

from abreast import Fleet, ReplicaError, UsageError
from abreast.model import complete
from tests.fakes.serving import FAKE_VLLM, ask, engine_process, until


def save(folder, weights="old", **files):
    folder.mkdir(exist_ok=True)
    for name, text in ({"config.json": "{}", "model.safetensors": weights} | files).items():
        (folder / name).write_text(text)
    return str(folder)


async def test_a_replica_may_not_restart_on_a_checkpoint_that_was_saved_over(stage, tmp_path):
    fleet = await stage.fleet(save(tmp_path), **FAKE_VLLM)
    assert (await fleet.info()).fingerprint.startswith("sha256:")
    save(tmp_path, "new")
    assert (await complete(fleet, ask("a"))).text == "a|0"  # from the weights in memory
    engine_process(fleet.workers()[0]).kill()
    with pytest.raises(ReplicaError, match=r"no replica is left.*other weights"):
        await complete(fleet, ask("a"))


async def test_a_checkpoint_that_is_saved_during_the_load_is_refused(stage, tmp_path):
    fleet = Fleet(save(tmp_path), **FAKE_VLLM)
    starting = asyncio.create_task(fleet.info())
    await until(lambda: fleet.workers() and fleet.workers()[0].pid)
    save(tmp_path, "new")
    with pytest.raises(ReplicaError, match="changed while it was being loaded"):
        await starting


async def test_an_adapter_brings_its_base_its_template_and_one_date(stage, tmp_path):
    base, adapter = save(tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    (adapter / "adapter_model.safetensors").write_text("weights")
    (adapter / "chat_template.jinja").write_text("{% set date_string = strftime_now('%d') %}")
    with pytest.raises(UsageError, match="give it as --lora"):
        await stage.fleet(str(adapter), **FAKE_VLLM | {"engine": "sglang"})
    fleet = await stage.fleet(str(adapter), **FAKE_VLLM)
    await complete(fleet, ask("a"))
    _, launch = await stage.call(fleet.workers()[0], "/launch")
    command = " ".join(launch["arguments"])
    assert command.startswith(f"serve {base} ")
    assert f"--lora-modules {adapter}={adapter} " in command
    assert f"--chat-template {adapter}/chat_template.jinja" in command
    _, [body] = await stage.call(fleet.workers()[0], "/bodies")
    options = body["chat_template_kwargs"]
    assert options["today"] == (await fleet.info()).date
    assert options["date_string"].endswith(options["today"][:4])


async def test_an_adapter_left_in_a_subfolder_is_named(stage, tmp_path):
    save(tmp_path / "lora_adapter", **{"adapter_config.json": "{}"})
    fleet = await stage.fleet(save(tmp_path), **FAKE_VLLM)
    assert any(f"--lora {tmp_path}/lora_adapter" in note for note in (await fleet.info()).notes)
