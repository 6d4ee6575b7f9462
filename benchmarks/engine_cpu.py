"""The builtin engine on a CPU, beside vLLM and transformers' `generate`.

python -m benchmarks.engine_cpu GSM8K_TEST.jsonl [builtin] [vllm] [transformers] [--dtype D]

vLLM is the one that `make test-peers` installs.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import torch
import transformers as hf

from abreast import Fleet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS, CONCURRENCY = 64, 64, 32
LONE_PROMPTS = 3  # for concurrency 1
ENGINES = {
    "builtin": {"engine_args": {"prefix_cache": False, "speculate": False}},
    "vllm": {
        "engine_command": ".peers/vllm/bin/vllm",
        "engine_args": {"enforce-eager": True, "no-enable-prefix-caching": True},
    },
}


def workload(path, tokenizer):
    """The first questions whose chat prompts have 60 to 200 tokens."""
    questions = (json.loads(line)["question"] for line in Path(path).read_text().splitlines())
    chats = ([{"role": "user", "content": question}] for question in questions)
    fitting = (one for one in chats if 60 <= len(encode(tokenizer, [one])["input_ids"][0]) <= 200)
    return [next(fitting) for _ in range(PROMPTS)]


def encode(tokenizer, chats):
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )


def rate(generate, chats, concurrency):
    start = time.perf_counter()
    tokens = generate(chats, concurrency)
    assert tokens == len(chats) * NEW_TOKENS
    return tokens / (time.perf_counter() - start)


def compare(engines, chats, concurrency, rounds):
    """The engines take turns, so that a shared machine's slow spells fall on all alike."""
    rates = {name: [] for name in engines}
    for _ in range(rounds):
        for name, generate in engines.items():
            rates[name].append(rate(generate, chats, concurrency))
    for name, values in rates.items():
        median, each = statistics.median(values), ", ".join(f"{value:.0f}" for value in values)
        print(f"{name}: {median:.0f} tokens/s at concurrency {concurrency} ({each})", flush=True)


def descendants():
    return set(psutil.Process().children(recursive=True))


def peak_gigabytes(processes):
    """Peak resident memory, summed."""
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) * 1024 / 1e9


@contextmanager
def fleet_of(engine, dtype):
    others, start = descendants(), time.perf_counter()
    with Fleet(MODEL, engine=engine, dtype=dtype, max_context=2048, **ENGINES[engine]) as fleet:
        fleet.generate(["Hello"], max_tokens=1)
        print(f"{engine}: first answer after {time.perf_counter() - start:.1f} s", flush=True)
        processes = descendants() - others

        def answer(chat):
            [reply] = fleet.generate([chat], max_tokens=NEW_TOKENS, ignore_eos=True)
            return reply.completion_tokens

        def generate(chats, concurrency):
            with ThreadPoolExecutor(concurrency) as clients:
                return sum(clients.map(answer, chats))

        yield generate
        print(f"{engine}: {peak_gigabytes(processes):.2f} GB at its peak", flush=True)


def plain_generate(tokenizer, dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))

    def generate(chats, concurrency):
        tokens = 0
        for start in range(0, len(chats), concurrency):
            inputs = encode(tokenizer, chats[start : start + concurrency])
            ids = model.generate(
                **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None
            )
            tokens += ids[:, inputs["input_ids"].shape[1] :].numel()
        return tokens

    return generate


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("engines", nargs="*", default=[*ENGINES, "transformers"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CPU_KVCACHE_SPACE="1",
        VLLM_CPU_OMP_THREADS_BIND=",".join(map(str, sorted(os.sched_getaffinity(0)))),
    )
    if unknown := set(options.engines) - {*ENGINES, "transformers"}:
        parser.error(f"no engine is called {unknown.pop()}")
    hf.logging.disable_progress_bar()
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = workload(options.data, tokenizer)
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(fleet_of(name, options.dtype))
            if name in ENGINES
            else plain_generate(tokenizer, options.dtype)
            for name in options.engines
        }
        compare(engines, chats, CONCURRENCY, options.rounds)
        compare(engines, chats[:LONE_PROMPTS], 1, options.rounds)


if __name__ == "__main__":
    main()
