"""Checkpoints with weights that a language model would not use."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from abreast.errors import UsageError
from tests.engine import tiny
from tests.engine.checkpoint.saving import add_weights, edit, load


def test_a_token_classifier_is_refused_by_its_name_or_by_its_head(folder):
    config = tiny.text_config("llama", tie_word_embeddings=True, num_labels=1)()
    hf.AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    with pytest.raises(UsageError, match=r"reward model or classifier \(LlamaFor"):
        load(folder)
    edit(folder / "config.json", architectures=["LlamaForCausalLM"])
    with pytest.raises(UsageError, match=r"reward model or classifier \(it has score\."):
        load(folder)


@pytest.mark.parametrize("in_config", [False, True])
def test_modelopt_fp8_is_refused(folder, in_config):
    name = "model.layers.0.mlp.up_proj.weight"
    stored = torch.ones(136, 64).to(torch.float8_e4m3fn)
    add_weights(folder, {name: stored, f"{name}_scale": torch.tensor(0.5)})
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    if in_config:
        edit(folder / "config.json", quantization_config={"quant_method": "modelopt"})
    with pytest.raises(UsageError, match=r"is quantized .*weight_scale"):
        load(folder)


@pytest.mark.parametrize(
    "name", ["model.layers.3.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias"]
)
def test_weights_that_the_config_leaves_out_are_refused_unless_named(folder, name):
    add_weights(folder, {name: torch.ones(136)})
    with pytest.raises(UsageError, match=f"no place for, such as {name}"):
        load(folder)
    assert name in load(folder, ignore_weights="up_proj").findings.notes[0]


@pytest.mark.parametrize(
    "name", ["v_head.summary.weight", "mtp.fc.weight", "model.layers.3.eh.weight"]
)
def test_a_critic_or_a_draft_layer_is_left_out_with_a_note(folder, name):
    add_weights(folder, {name: torch.ones(1, 64)})
    edit(folder / "config.json", num_nextn_predict_layers=1)
    assert name in load(folder).findings.notes[0]


def test_weights_under_a_wrappers_names_are_refused_as_such(folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {f"policy.{name}": tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"has policy\.(.*) in place of \1: .* wrapper"):
        load(folder)
