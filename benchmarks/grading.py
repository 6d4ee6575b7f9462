"""The time that `math`, `choice` and `exact` take for one reply, beside another checkout's.

Run from the repository's root: python benchmarks/grading.py ANSWERS.jsonl OTHER_CHECKOUT
A line of the file has a worked `response` and its numeric `label`, as GSM8K's model solutions do.
Every kind of reply is made from those. Each checkout has a process, and the two take turns.
"""
# ruff: noqa: RUF001

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

METALS = ("Wood", "Glass", "Copper", "Paper")
LABELS = {"choice": "C", "exact": "Paris"}
# A kind's grader and reply, in which WORK is a worked solution without its answer, and @ the label.
KINDS = {
    "as published": ("math", "RESPONSE"),
    "bare number": ("math", "@"),
    "statement": ("math", "WORK\nThe answer is @."),
    "last number": ("math", "WORK\nSo she has @ left."),
    "box": ("math", "WORK\nWORK\nWORK\nSo the answer is $\\boxed{@}$."),
    "box after reasoning": ("math", "<think>LONG</think>\nWORK\n**Total**\n\\[\n\\boxed{@}\n\\]"),
    "box after long prose": ("math", "LONG\nTherefore, she has \\(\\boxed{@}\\) left."),
    "box after Unicode": ("math", "**Step 1** — she’s at 3 × 4 ≈ 12.\nWORK\nWORK\n$$\\boxed{@}$$"),
    "number, then why": ("math", "The answer is @.\n\nExplanation: WORK"),
    "number in tags": ("math", "<think>WORK</think>\n<answer>@</answer>"),
    "number in JSON": ("math", "JSON"),
    "unended reasoning": ("math", "<think>LONG"),
    "bare letter": ("choice", "@"),
    "letter and text": ("choice", "@. Copper"),
    "stated letter": ("choice", "WORK\nThe answer is @."),
    "letter after long prose": ("choice", "LONG\nAnswer: @"),
    "letter, then why": ("choice", "The correct answer is **@**.\n\nWORK"),
    "boxed letter": ("choice", "<think>LONG</think>\nWORK\n$\\boxed{@}$"),
    "letter in JSON": ("choice", "JSON"),
    "no letter": ("choice", "WORK"),
    "bare text": ("exact", "@"),
    "wrong bare text": ("exact", "New York"),
    "stated text": ("exact", "WORK\nAnswer: @"),
    "wrong stated text": ("exact", "WORK\nThe answer is Lyon."),
    "text, then why": ("exact", "Answer: @\n\nWORK"),
    "text in tags": ("exact", "<think>LONG</think>\n<answer> @ </answer>"),
    "text in JSON": ("exact", "JSON"),
    "no statement": ("exact", "WORK"),
}  # fmt: skip


def replies(kind, items):
    from abreast import Request, Response, Row

    grader, form = KINDS[kind]
    for item in items:
        label = LABELS.get(grader, str(item["label"]))
        work = re.sub("<<.*?>>", "", item["response"].rpartition("\nA:")[0])
        parts = {"RESPONSE": item["response"], "WORK": work, "LONG": f"{work}\n" * 40, "@": label}
        parts["JSON"] = json.dumps({"reasoning": work, "answer": label})
        text = re.sub("|".join(parts), lambda name, parts=parts: parts[name[0]], form)
        choices = METALS if grader == "choice" else ()
        yield Row(id=0, request=Request(prompt="?"), label=label, choices=choices), Response(text)


async def serve(items):
    """For each kind that is named on stdin, print the microseconds that a reply takes."""
    from abreast import load_grader

    graders = {name: load_grader(name) for name in ("math", "choice", "exact")}
    for line in sys.stdin:
        kind = line.strip()
        grader, pairs = graders[KINDS[kind][0]], list(replies(kind, items))
        start = time.perf_counter()
        for row, response in pairs:
            await grader.grade(row, response)
        print((time.perf_counter() - start) / len(pairs) * 1e6, flush=True)
    await graders["math"].aclose()


def start(checkout):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout, "src").resolve())}
    command = [sys.executable, *sys.argv, "--serve"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)


def measure(process, kind):
    print(kind, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def summary(times):
    return f"{statistics.median(times):.1f} ({min(times):.1f}-{max(times):.1f})"


def compare(other, kinds, rounds):
    print(f"{'µs a reply':32}{'this checkout':26}{'the other':26}ratio")
    with start(Path(__file__).parent.parent) as ours, start(other) as theirs:
        for kind in kinds:
            pairs = [(measure(ours, kind), measure(theirs, kind)) for _ in range(1 + rounds)][1:]
            a, b = zip(*pairs, strict=True)
            ratio = statistics.median(x / y for x, y in pairs)
            print(f"{KINDS[kind][0]:7}{kind:25}{summary(a):26}{summary(b):26}{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    parser.add_argument("other", help="a checkout of another version")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        lines = flags.answers.read_text("utf-8").splitlines()[: flags.rows]
        asyncio.run(serve(list(map(json.loads, lines))))
    else:
        compare(flags.other, flags.kinds, flags.rounds)
