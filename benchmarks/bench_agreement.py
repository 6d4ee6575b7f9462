"""`abreast bench` beside `vllm bench serve`, in turns against one vLLM server.

make .peers/vllm/installed && .venv/bin/python benchmarks/bench_agreement.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from abreast import Fleet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = str(Path(__file__).parents[1] / ".peers/vllm/bin/vllm")
TOOLS = {"vllm": VLLM, "abreast": str(Path(sys.executable).with_name("abreast"))}
FLAGS = [
    *("--model", MODEL, "--backend", "openai-chat", "--endpoint", "/v1/chat/completions"),
    *("--dataset-name", "random", "--random-input-len", "64", "--random-output-len", "32"),
    *("--num-prompts", "16", "--max-concurrency", "8", "--num-warmups", "1", "--temperature", "0"),
    *("--percentile-metrics", "ttft,tpot,itl,e2el", "--ignore-eos", "--disable-tqdm"),
]
KEYS = [
    *("completed", "total_input_tokens", "total_output_tokens", "request_throughput"),
    *("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "median_itl_ms", "mean_e2el_ms"),
]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


def measure(tool, url, seed):
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-result", "--result-dir", folder, "--result-filename", "result.json"]
        command = [TOOLS[tool], "bench", "serve", *FLAGS, *saving]
        command += ["--base-url", url, "--seed", str(seed)]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode:
            sys.exit(ended.stderr)
        return json.loads(Path(folder, "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ.update(ENVIRONMENT)
    options = {"enforce-eager": True, "max-num-seqs": 8, "max-num-batched-tokens": 512}
    launch = {"engine": "vllm", "engine_command": VLLM, "dtype": "float32", "max_context": 256}
    with Fleet(MODEL, replicas=1, engine_args=options, **launch) as fleet:
        url = fleet.workers()[0].url
        measure("abreast", url, 1000)  # the server's first batches are slow for either tool
        print("tool", *KEYS)
        for seed in range(rounds):
            for tool in TOOLS:
                result = measure(tool, url, seed)
                print(tool, *(f"{result[key]:.4g}" for key in KEYS), flush=True)


if __name__ == "__main__":
    main()
