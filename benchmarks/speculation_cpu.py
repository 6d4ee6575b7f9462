"""Speculation on a CPU, on and off, with a real model on GSM8K.

python -m benchmarks.speculation_cpu GSM8K_TEST.jsonl [--questions N] [--lone N]

Both fleets answer each question in turn, so that a shared machine's slow spells fall on both. No
question is asked twice, since a replica would draft from its earlier replies.
"""

import argparse
import json
import time
from itertools import islice

from abreast import Fleet, Request, Sampling

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def timed(fleet, question, samples):
    messages = [{"role": "user", "content": question}]
    requests = [
        Request(messages=messages, sampling=Sampling(max_tokens=512, temperature=0.6, seed=seed))
        for seed in range(samples)
    ]
    began = time.perf_counter()
    replies = fleet.generate(requests)
    return replies, time.perf_counter() - began


def compare(on, off, questions, samples):
    tokens = accepted = 0
    seconds = []
    for question in questions:
        (drafted, with_drafts), (plain, without) = (timed(f, question, samples) for f in (on, off))
        assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
        tokens += sum(reply.completion_tokens for reply in drafted)
        accepted += sum(reply.accepted_tokens for reply in drafted)
        seconds.append((with_drafts, without))
    with_drafts, without = map(sum, zip(*seconds, strict=True))
    ratios = [plain / drafted for drafted, plain in seconds]
    print(
        f"{len(questions)} questions x {samples} at once, {tokens:,} identical tokens: "
        f"{tokens / with_drafts:.1f} against {tokens / without:.1f} tokens/s, "
        f"{without / with_drafts:.2f}x ({min(ratios):.2f}-{max(ratios):.2f} by question), "
        f"{tokens / (tokens - accepted):.2f} tokens a step",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--questions", type=int, default=12, help="with four samples each")
    parser.add_argument("--lone", type=int, default=8, help="questions with one sample")
    options = parser.parse_args()
    with open(options.data) as lines:
        questions = (json.loads(line)["question"] for line in lines)
        [warm_up] = islice(questions, 1)
        shared, lone = (list(islice(questions, n)) for n in (options.questions, options.lone))
    with (
        Fleet(MODEL, replicas=1) as on,
        Fleet(MODEL, replicas=1, engine_args={"speculate": False}) as off,
    ):
        for fleet in (on, off):
            fleet.generate([warm_up], max_tokens=32, temperature=0.6)
        for asked, samples in (shared, 4), (lone, 1):
            if asked:
                compare(on, off, asked, samples)


if __name__ == "__main__":
    main()
