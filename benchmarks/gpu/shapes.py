"""Random weights in the shapes of real models, so that benchmarks need no download."""

import tempfile
from pathlib import Path

import torch
import transformers as hf

from tests.engine import tiny

_IDS = {key: value for key, value in tiny.TEXT.items() if key.endswith("_token_id")}
_QWEN = {"vocab_size": 151_936, "max_position_embeddings": 40_960, **_IDS}


def _decoder(hidden, inner, layers, heads, kv_heads):
    return _QWEN | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
    }


def _qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    return hf.Qwen3VLConfig(
        text_config=_decoder(2048, 6144, 28, 16, 8)
        | {"rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config={
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "out_hidden_size": 2048,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        tie_word_embeddings=True,
        **tiny.QWEN_IDS,
    )


def _layer_types(layers, attending, other):
    return ["full_attention" if index in attending else other for index in range(layers)]


def _granite_hybrid():
    """granite-4.0-h-micro, whose state layers are Mamba-2."""
    return hf.GraniteMoeHybridConfig(
        **_decoder(2048, 8192, 40, 32, 8) | {"head_dim": 64, "vocab_size": 100_352},
        layer_types=_layer_types(40, (5, 15, 25, 35), "linear_attention"),
        mamba_n_heads=64,
        mamba_d_head=64,
        mamba_d_state=128,
        num_local_experts=0,
        shared_intermediate_size=8192,
        position_embedding_type="nope",
        residual_multiplier=0.22,
        attention_multiplier=1 / 64,
        tie_word_embeddings=True,
    )


def _lfm2():
    return hf.Lfm2Config(
        **_decoder(2048, 12288, 16, 32, 8) | {"head_dim": 64, "vocab_size": 65_536},
        layer_types=_layer_types(16, (2, 5, 8, 10, 12, 14), "conv"),
    )


def _gemma4():
    return hf.Gemma4TextConfig(
        **_decoder(2816, 2112, 12, 16, 8) | {"head_dim": 256, "vocab_size": 262_144},
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    )


# Mixtures of experts have about a third of their layers, so that they load quickly and fit.
CONFIGS = {
    "qwen2-1.5b": lambda: hf.Qwen2Config(**_decoder(1536, 8960, 28, 12, 2)),
    "qwen3-vl-2b": _qwen3_vl,
    "qwen3-8b": lambda: hf.Qwen3Config(**_decoder(4096, 12288, 36, 32, 8)),
    "qwen3-30b-a3b": lambda: hf.Qwen3MoeConfig(
        **_decoder(2048, 6144, 16, 32, 4),
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    "gpt-oss-20b": lambda: hf.GptOssConfig(num_hidden_layers=8, num_local_experts=32, **_IDS),
    "gemma4-26b-a4b": _gemma4,
    "qwen3.5-35b-a3b": lambda: hf.Qwen3_5MoeTextConfig(num_hidden_layers=12, **_IDS),
    "qwen3.5-4b": lambda: hf.Qwen3_5TextConfig(
        hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True, **_IDS
    ),
    "qwen3.5-9b": lambda: hf.Qwen3_5TextConfig(hidden_size=4096, intermediate_size=12288, **_IDS),
    "granite-h-micro": _granite_hybrid,
    "lfm2-1.2b": _lfm2,
}


def sees_images(name):
    return "-vl-" in name


def build(name, device):
    kind = hf.AutoModelForImageTextToText if sees_images(name) else hf.AutoModelForCausalLM
    with torch.device(device):
        return kind.from_config(CONFIGS[name](), dtype=torch.bfloat16)


def saved(name):
    """The model's folder, under TMPDIR. It is written on first use."""
    folder = Path(tempfile.gettempdir(), "abreast-benchmark-models", name)
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        model = build(name, "cuda")
        model.save_pretrained(folder)
        words = tiny.make_tokenizer(model.config.get_text_config().vocab_size)
        if sees_images(name):
            words = tiny.qwen_processor(hf.Qwen3VLProcessor, words, 16, 4096)
        words.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
    return str(folder)
