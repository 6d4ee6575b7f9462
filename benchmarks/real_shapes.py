"""Random weights in the shapes of real models, so that benchmarks need no download."""

from pathlib import Path

import torch
import transformers as hf

from tests.engine import tiny

VOCABULARY = 151_936
IDS = {key: value for key, value in tiny.TEXT.items() if key.endswith("_token_id")}


def text_model(folder):
    """The shape of DeepSeek-R1-Distill-Qwen-1.5B."""
    config = hf.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        max_position_embeddings=131_072,
        tie_word_embeddings=False,
        **IDS,
    )
    return _save(hf.AutoModelForCausalLM, config, tiny.make_tokenizer(VOCABULARY), folder)


def vision_model(folder):
    """The shape of Qwen3-VL-2B."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = hf.Qwen3VLConfig(
        text_config={
            "vocab_size": VOCABULARY,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_parameters": rope | {"mrope_interleaved": True},
            **IDS,
        },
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
    processor = tiny.qwen_processor(hf.Qwen3VLProcessor, tiny.make_tokenizer(VOCABULARY), 16, 4096)
    return _save(hf.AutoModelForImageTextToText, config, processor, folder)


def _save(kind, config, processor, folder):
    if not Path(folder, "config.json").exists():
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = kind.from_config(config, dtype=torch.bfloat16)
        processor.save_pretrained(folder)
        model.save_pretrained(folder)
    return str(folder)
