"""A hybrid model on a CPU: the builtin engine beside transformers' batched `generate`.

python -m benchmarks.hybrid_cpu [--dtype D] [--rounds N]

The weights are random, in the shape of Qwen3.5-0.8B.
"""

import argparse
import os
import random
import statistics
import tempfile
import time

import torch
import transformers as hf

from abreast import Fleet, Request, Sampling
from tests.engine import tiny

CONCURRENCY, PROMPT_TOKENS, NEW_TOKENS = 16, 64, 64


def save_model(folder):
    config = hf.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.make_tokenizer(config.vocab_size).save_pretrained(folder)


def with_abreast(fleet):
    sampling = Sampling(max_tokens=NEW_TOKENS, ignore_eos=True)

    def generate(prompts):
        replies = fleet.generate([Request(prompt=ids, sampling=sampling) for ids in prompts])
        return sum(reply.completion_tokens for reply in replies)

    return generate


def with_transformers(folder, dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def generate(prompts):
        options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
        return model.generate(torch.tensor(prompts), **options)[:, PROMPT_TOKENS:].numel()

    return generate


def rate(generate, rng):
    prompts = [rng.choices(range(300, 65_000), k=PROMPT_TOKENS) for _ in range(CONCURRENCY)]
    start = time.perf_counter()
    tokens = generate(prompts)
    assert tokens == CONCURRENCY * NEW_TOKENS
    return tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    options, rng = parser.parse_args(), random.Random(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        settings = {"dtype": options.dtype, "max_context": 2048}
        with Fleet(
            folder, engine_args={"slots": CONCURRENCY, "speculate": False}, **settings
        ) as fleet:
            fleet.generate(["Hello"], max_tokens=2)
            engines = {
                "builtin": with_abreast(fleet),
                "transformers": with_transformers(folder, options.dtype),
            }
            rounds = [[rate(one, rng) for one in engines.values()] for _ in range(options.rounds)]
    for name, rates in zip(engines, zip(*rounds, strict=True), strict=True):
        each = ", ".join(f"{value:.1f}" for value in rates)
        print(f"{name}: {statistics.median(rates):.1f} tokens/s ({each})")


if __name__ == "__main__":
    main()
