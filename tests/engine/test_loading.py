import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from tokenizers import processors

from abreast.errors import UsageError
from abreast.model import Request, complete
from tests.engine import tiny
from tests.engine.driving import Reference, chat, running

REQUEST = chat("Hello", max_tokens=12, ignore_eos=True)


@pytest.fixture
def folder(folder_of, tmp_path):
    return Path(shutil.copytree(folder_of("llama"), tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def output_of(folder, **settings):
    async with running(str(folder), **settings) as engine:
        return (await complete(engine, REQUEST)).token_ids


async def test_lora_is_merged(folder, tmp_path):
    reference = Reference(folder)
    base = reference.generate(REQUEST, eos_token_id=None)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    reference.model = peft.get_peft_model(reference.model, config)
    reference.model.save_pretrained(tmp_path / "adapter")
    adapted = await output_of(folder, lora=str(tmp_path / "adapter"))
    assert adapted == reference.generate(REQUEST, eos_token_id=None) != base

    file = tmp_path / "adapter" / "adapter_model.safetensors"
    weights = safetensors.torch.load_file(file)
    safetensors.torch.save_file({f"other.{name}": one for name, one in weights.items()}, file)
    with pytest.raises(UsageError, match="LoRA adapter"):
        await output_of(folder, lora=str(tmp_path / "adapter"))


async def test_remote_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    expected, mark = await output_of(folder), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        await output_of(folder)
    assert not mark.exists()
    assert await output_of(folder, trust_remote_code=True) == expected


async def test_sampling_defaults_in_the_checkpoint_are_not_inherited(folder):
    expected = await output_of(folder)
    edit(folder / "generation_config.json", do_sample=True, top_k=50, repetition_penalty=5.0)
    assert await output_of(folder) == expected


async def test_bos_is_never_doubled(folder):
    tokenizer, bos = tiny.make_tokenizer(), tiny.ID["<s>"]
    adds_bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.save_pretrained(folder)
    async with running(str(folder)) as engine:
        for request in (chat("hi"), Request(prompt="hi"), Request(prompt="<s>hi")):
            ids = await engine.tokenize(request)
            assert (ids[0], ids.count(bos)) == (bos, 1)


async def test_a_small_cache_shortens_the_context_and_says_so(folder):
    async with running(str(folder), cache_tokens=160) as engine:
        info = await engine.info()
    assert info.context == 160
    assert "160 tokens" in info.notes[0]


async def test_what_cannot_be_loaded_is_named(folder, tmp_path):
    cases = {
        "context of 16384": {"max_context": 20000},
        "holds 160 tokens": {"max_context": 200, "cache_tokens": 160},
        "float16 needs a GPU": {"dtype": "float16"},
    }
    for message, settings in cases.items():
        with pytest.raises(UsageError, match=message):
            await output_of(folder, **settings)
    with pytest.raises(UsageError, match="cannot load the model"):
        await output_of(tmp_path)
    edit(folder / "config.json", num_hidden_layers=4)
    with pytest.raises(UsageError, match="lacks 9 of the model's weights"):
        await output_of(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="cannot load the model"):
        await output_of(folder)
