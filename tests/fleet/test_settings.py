"""Settings that a fleet refuses before it starts anything."""

from pathlib import Path

import pytest

from abreast import Fleet, UsageError
from tests.fakes.serving import FAKE_VLLM


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 2}, "use --engine vllm"),
        ({"engine_args": {"slot": 4}}, "no --engine-arg slot; it has revision"),
        ({"engine_args": {"slots": "many"}}, "slots"),
        ({"dtype": "int4"}, "int4"),
        ({"model": "./nowhere"}, "no model at ./nowhere"),
        ({}, "holds no config.json"),
        ({"model": "no/such/folder"}, "no model no/such/folder"),
        ({"replicas": 0}, "--replicas must be above 0"),
        ({"replica": 2}, "no setting 'replica'"),
        ({"engine": "tgi"}, "no engine 'tgi'"),
        ({"engine": "vllm", "engine_command": "/nowhere/vllm"}, "cannot find the program"),
        ({"engine": "llamacpp", "model": "gone.gguf"}, "not a GGUF file"),
        ({"engine": "llamacpp", "deterministic": True}, "no batch-invariant mode"),
        ({**FAKE_VLLM, "engine_args": {"port": 1}}, "cannot set port"),
        ({"url": "http://127.0.0.1:1", "lora": "a"}, "--lora has no effect"),
        ({"url": "ftp://127.0.0.1"}, "not a server's address"),
    ],
)
def test_bad_settings_are_refused(monkeypatch, settings, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UsageError, match=message), Fleet(**{"model": "."} | settings):
        pass


def test_paths_may_be_path_objects_and_begin_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = {"model": "~/m", "lora": Path("~/a"), "log_dir": "~/logs"}
    here, on_ray = Fleet(**paths).settings, Fleet(**paths, ray=True).settings
    assert (here.model, here.lora) == (f"{tmp_path}/m", f"{tmp_path}/a")
    assert (on_ray.model, on_ray.lora) == ("~/m", "~/a")
    assert here.log_dir == on_ray.log_dir == f"{tmp_path}/logs"
