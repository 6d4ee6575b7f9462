"""Tiny random models with a tokenizer made on the spot, so that no download is needed."""

import io

import numpy as np
import PIL.Image
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIALS = [
    *("<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>"),
    *("<global-img>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
]
ID = {token: index for index, token in enumerate(SPECIALS)}
VOCABULARY = 320

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 136,  # not a multiple of any vector or tile
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 16384,
    "pad_token_id": ID["<pad>"],
    "bos_token_id": ID["<s>"],
    "eos_token_id": ID["</s>"],
    "initializer_range": 0.1,  # large enough that attention and positions matter
}
WIDE = {
    "vocab_size": 20000,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "head_dim": 128,
    "initializer_range": 0.03,
}
TOWER = {"hidden_size": 32, "intermediate_size": 72, "initializer_range": 0.1}
SIGLIP = TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
ALTERNATING = {
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 48}
HYBRID = ["linear_attention", "full_attention", "linear_attention"]
DELTA_RULE = {
    "layer_types": HYBRID,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
NEMOTRON = {
    "num_hidden_layers": 5,
    "layers_block_type": [*HYBRID, "mlp", "moe"],
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 80,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "ssm_state_size": 16,
    "n_groups": 2,
}
GRANITE = {
    "layer_types": HYBRID,
    "head_dim": 16,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_d_state": 32,
    "shared_intermediate_size": 48,
    "residual_multiplier": 0.5,
    "position_embedding_type": "nope",
}
QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA4_KINDS = ["sliding_attention", "full_attention"]
GEMMA4 = TEXT | {
    "layer_types": ["full_attention", *GEMMA4_KINDS],
    "sliding_window": 80,  # longer than an image
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = GEMMA4 | {
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA4_TOWER = TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 256,
}
GEMMA4_IDS = {
    "boi_token_id": ID["<start_of_image>"],
    "eoi_token_id": ID["<end_of_image>"],
    "image_token_id": ID["<image_soft_token>"],
}


def text_config(kind, **changes):
    return lambda: hf.AutoConfig.for_model(kind, **(TEXT | changes))


def mrope(**extra):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], **extra}
    return TEXT | {"hidden_size": 128, "rope_parameters": rope}


CONFIGS = {
    "llama": text_config("llama"),
    "qwen2": text_config("qwen2"),
    "qwen3": text_config("qwen3"),
    "qwen3_moe": text_config("qwen3_moe", norm_topk_prob=True, **EXPERTS),
    "mistral": text_config("mistral", sliding_window=24),
    "phi3": text_config("phi3", head_dim=16, partial_rotary_factor=0.75, sliding_window=40),
    "gemma3": text_config("gemma3_text", query_pre_attn_scalar=48, **ALTERNATING),
    "mixtral": text_config("mixtral", num_local_experts=4),
    "gemma2": text_config("gemma2", attn_logit_softcapping=0.5, **ALTERNATING),
    "granite": text_config("granite", residual_multiplier=0.98, logits_scaling=2.0),
    "olmo2": text_config("olmo2"),
    "qwen2_moe": text_config(
        "qwen2_moe",
        use_sliding_window=True,
        shared_expert_intermediate_size=48,
        **EXPERTS,
        **ALTERNATING,
    ),
    "gpt_oss": text_config(
        "gpt_oss",
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 4096,
        },
        **ALTERNATING,
    ),
    "qwen3_5": text_config("qwen3_5_text", **DELTA_RULE),
    "qwen3_5_moe": text_config("qwen3_5_moe_text", **DELTA_RULE, **SHARED_EXPERTS),
    "qwen3_next": text_config("qwen3_next", **DELTA_RULE, **SHARED_EXPERTS),
    "lfm2": text_config("lfm2", layer_types=["conv", "full_attention", "conv"], head_dim=16),
    "lfm2_moe": text_config(
        "lfm2_moe", layer_types=["conv", "full_attention", "conv"], head_dim=16, **EXPERTS
    ),
    "nemotron_h": text_config("nemotron_h", **NEMOTRON),
    "granite_hybrid": text_config("granitemoehybrid", **GRANITE, num_local_experts=4),
    # Its state layers are of a kind that the engine has no kernel for.
    "jamba": text_config("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    # Its layers enlarge rounding until transformers' own logits in bfloat16 are far off.
    "deep_gemma4": lambda: hf.Gemma4TextConfig(
        **GEMMA4_LARGE
        | {"num_hidden_layers": 12, "layer_types": GEMMA4_KINDS * 6}
        | {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 8}
        | {"moe_intermediate_size": 40}
    ),
    "qwen3_5_vision": lambda: hf.Qwen3_5Config(
        text_config=mrope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25) | DELTA_RULE,
        vision_config=TOWER
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
        | {"num_position_embeddings": 64},
        **QWEN_IDS,
    ),
    "qwen3_5_moe_vision": lambda: hf.Qwen3_5MoeConfig(
        text_config=mrope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
        | DELTA_RULE
        | SHARED_EXPERTS,
        vision_config=TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
        | {"num_position_embeddings": 64, "deepstack_visual_indexes": []},
        **QWEN_IDS,
    ),
    "smolvlm": lambda: hf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=SIGLIP,
        image_token_id=ID["<image>"],
        pad_token_id=ID["<pad>"],
        scale_factor=2,
    ),
    "llava": lambda: hf.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=SIGLIP | {"model_type": "clip_vision_model"},
        image_token_index=ID["<image>"],
    ),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
        text_config=mrope(),
        vision_config=TOWER
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
        | {"window_size": 16, "fullatt_block_indexes": [1]},
        **QWEN_IDS,
    ),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config=mrope(mrope_interleaved=True),
        vision_config=TOWER
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
        | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64},
        **QWEN_IDS,
    ),
    # Two layers of real width, so that a GPU uses the tiles that it would for a real model.
    "wide_qwen2": text_config("qwen2", **WIDE),
    "wide_qwen3_5": text_config(
        "qwen3_5_text",
        **WIDE | {"hidden_size": 2560, "intermediate_size": 9216, "head_dim": 256},
        num_key_value_heads=4,
        layer_types=HYBRID[:2],
    ),
    "wide_qwen3_next": text_config(
        "qwen3_next",
        **WIDE | {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 256},
        layer_types=HYBRID[:2],
        num_experts=32,
    ),
    "wide_qwen3_5_vision": lambda: hf.Qwen3_5Config(
        text_config=mrope(mrope_section=[11, 11, 10], partial_rotary_factor=0.25)
        | WIDE
        | {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
        | {"head_dim": 256, "layer_types": HYBRID[:2], "linear_num_value_heads": 16},
        vision_config={"depth": 2, "out_hidden_size": 1024},
        **QWEN_IDS,
    ),
    "wide_granite_hybrid": text_config(
        "granitemoehybrid",
        **WIDE | {"intermediate_size": 512, "num_key_value_heads": 4},
        layer_types=HYBRID[:2],
        mamba_n_heads=48,
        mamba_d_head=64,
        mamba_d_state=128,
        num_local_experts=16,
        num_experts_per_tok=6,
        position_embedding_type="nope",
    ),
    "wide_nemotron_h": text_config(
        "nemotron_h",
        **WIDE | {"hidden_size": 4480, "intermediate_size": 15680, "num_hidden_layers": 3},
        layers_block_type=[*HYBRID[:2], "mlp"],
        mamba_head_dim=80,
    ),
    "wide_lfm2": text_config(
        "lfm2",
        **WIDE | {"hidden_size": 2048, "num_attention_heads": 32, "head_dim": 64},
        num_key_value_heads=8,
        layer_types=["conv", "full_attention"],
    ),
    "wide_qwen3_moe": text_config(
        "qwen3_moe",
        **WIDE | {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4},
        num_experts=24,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "wide_gpt_oss": text_config(
        "gpt_oss",
        **WIDE
        | {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64}
        | {"head_dim": 64},
        num_key_value_heads=8,
        num_local_experts=6,
        max_position_embeddings=131072,
    ),
    "wide_gemma4": lambda: hf.Gemma4TextConfig(
        **GEMMA4_LARGE
        | WIDE
        | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"head_dim": 256, "global_head_dim": 512, "layer_types": GEMMA4_KINDS}
        | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "sliding_window": 1024}
    ),
    "wide_qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config=mrope(mrope_section=[24, 20, 20], mrope_interleaved=True) | WIDE,
        vision_config={"depth": 2, "out_hidden_size": 1536, "deepstack_visual_indexes": [0]},
        **QWEN_IDS,
    ),
    "gemma3_vision": lambda: hf.Gemma3Config(
        text_config=TEXT | ALTERNATING,
        vision_config=SIGLIP,
        mm_tokens_per_image=16,
        boi_token_index=ID["<start_of_image>"],
        eoi_token_index=ID["<end_of_image>"],
        image_token_index=ID["<image_soft_token>"],
    ),
    # As E2B and E4B: inputs for each layer, layers that share keys, and causal images.
    "gemma4_small": lambda: hf.Gemma4Config(
        text_config=GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [*GEMMA4["layer_types"], *GEMMA4_KINDS]}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        vision_config=GEMMA4_TOWER | {"use_clipped_linears": True},
        audio_config={"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16},
        **GEMMA4_IDS,
    ),
    # As 26B-A4B, and 31B but for the experts.
    "gemma4_moe": lambda: hf.Gemma4Config(
        text_config=GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0},
        vision_config=GEMMA4_TOWER,
        **GEMMA4_IDS,
    ),
    # As 12B, which has no vision tower.
    "gemma4_unified": lambda: hf.Gemma4UnifiedConfig(
        text_config=GEMMA4_LARGE,
        vision_config={"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32},
        **GEMMA4_IDS,
    ),
}


def template(marker):
    return (
        "<s>{% for turn in messages %}{{ turn.role }}: "
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}"
        "{{ '" + marker + "' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{{ ' hmm' if enable_thinking }}{% endif %}"
    )


def make_tokenizer(size=VOCABULARY, **named_tokens):
    """One token for each byte, and then pairs and triples of them up to `size`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = SPECIALS + alphabet
    letters = alphabet[:94]
    for index in range(size - len(tokens)):
        tokens.append(letters[index % 94] + letters[index // 94 % 94] + letters[index // 94**2])
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template(""),
        extra_special_tokens=named_tokens,
    )


def qwen_processor(kind, tokenizer, patch=4, largest=64):
    images = hf.Qwen2VLImageProcessor(
        patch_size=patch, size={"shortest_edge": 16 * 16, "longest_edge": largest**2}
    )
    videos = (
        hf.Qwen3VLVideoProcessor if kind is hf.Qwen3VLProcessor else hf.Qwen2VLVideoProcessor
    )()
    return kind(images, tokenizer, videos, chat_template=template(QWEN_MARKER))


def gemma4_processor(family):
    tokenizer = make_tokenizer(
        VOCABULARY - 1,  # the processor adds a token for videos
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
        **dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<global-img>"),
    )
    audio, images, videos, kind = (
        getattr(hf, f"{family}{part}")
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    images = images(patch_size=4, max_soft_tokens=70)
    return kind(audio(), images, tokenizer, videos(), chat_template=template("<image_soft_token>"))


PROCESSORS = {
    "gemma4_small": lambda: gemma4_processor("Gemma4"),
    "gemma4_moe": lambda: gemma4_processor("Gemma4"),
    "gemma4_unified": lambda: gemma4_processor("Gemma4Unified"),
    "smolvlm": lambda: hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        make_tokenizer(),
        image_seq_len=16,
        chat_template=template("<image>"),
    ),
    "llava": lambda: hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        make_tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    ),
    "qwen2_5_vl": lambda: qwen_processor(hf.Qwen2_5_VLProcessor, make_tokenizer()),
    "qwen3_vl": lambda: qwen_processor(hf.Qwen3VLProcessor, make_tokenizer()),
    "qwen3_5_vision": lambda: qwen_processor(hf.Qwen3VLProcessor, make_tokenizer()),
    "qwen3_5_moe_vision": lambda: qwen_processor(hf.Qwen3VLProcessor, make_tokenizer()),
    "wide_qwen3_5_vision": lambda: qwen_processor(hf.Qwen3VLProcessor, make_tokenizer(), 16, 448),
    "wide_qwen3_vl": lambda: qwen_processor(hf.Qwen3VLProcessor, make_tokenizer(), 16, 448),
    "gemma3_vision": lambda: hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        make_tokenizer(
            boi_token="<start_of_image>",
            eoi_token="<end_of_image>",
            image_token="<image_soft_token>",
        ),
        image_seq_length=16,
        chat_template=template("<start_of_image>"),
    ),
}


def save_model(name, folder):
    """Writes the model `name` (a key of CONFIGS) into `folder`, and gives the folder's path."""
    torch.manual_seed(0)
    kind = hf.AutoModelForImageTextToText if name in PROCESSORS else hf.AutoModelForCausalLM
    model = kind.from_config(CONFIGS[name]())
    for weight in model.parameters():
        if weight.dim() == 1 or not weight.any():  # biases and norms start out doing nothing
            weight.data += 0.1 * torch.randn_like(weight)
    for module in model.modules():
        if hasattr(module, "dt_bias"):
            slow_the_decay(module)
    model.save_pretrained(folder)
    PROCESSORS.get(name, make_tokenizer)().save_pretrained(folder)
    return str(folder)


def slow_the_decay(layer):
    """Give heads memories of a few to hundreds of tokens, as in trained models.

    As initialised, a state is forgotten within a token, and a test could not see it being lost.
    """
    layer.A_log.data = torch.linspace(-3, 1, len(layer.A_log))
    layer.dt_bias.data = torch.linspace(-3, -1, len(layer.dt_bias))
    layer.conv1d.weight.data.normal_(std=0.5)


def picture(seed, width=48, height=40):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
