"""The builtin engine on one GPU: each shape and workload beside its roofline.

Run from the repository's root: python -m benchmarks.gpu [SHAPE...] [--workload NAME...]
"""

import argparse
import asyncio
import gc
import json

import torch
import transformers as hf

from benchmarks.engine_cpu import descendants, peak_gigabytes
from benchmarks.gpu import host, roofline, shapes, workloads
from benchmarks.gpu.peer import transformers_rate
from benchmarks.gpu.survey import HEADING, Survey

_WITH_PEER = ("greedy", "images-448")
_ONLY_FOR = {"reasoning": "qwen2-1.5b", "serving": "qwen3.5-9b"}  # these need a larger cache


def run(shape, wanted, rounds, engine_args):
    survey = Survey(shape, engine_args)
    names = [name for name in survey.workloads if not wanted or name in wanted]
    if not wanted:
        names = [name for name in names if _ONLY_FOR.get(name, shape) == shape]
    others = descendants()
    with survey.fleet as fleet:
        if (info := asyncio.run(fleet.info())).slots == 1:
            print(f"{shape:14} is not batched, so only one request is timed.", *info.notes)
            names, rounds = ["one"], 1
        for name in names:
            survey.time(name, rounds)
        memory = peak_gigabytes(descendants() - others)
        print(f"{shape:14} {memory:.1f} GB resident at the peak, summed over its processes")
    for name in set(names).intersection(_WITH_PEER):
        print(f"{shape:14} {name:17} {peer_result(shape, survey.workloads[name])}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


def peer_result(shape, workload):
    try:
        return f"{transformers_rate(shapes.saved(shape), workload):7,.0f} by transformers' generate"
    except torch.OutOfMemoryError:
        return "transformers' generate runs out of memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(shapes.CONFIGS))
    parser.add_argument("--workload", nargs="+", choices=[*workloads.TEXT, *workloads.IMAGES])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine-args", type=json.loads, help='as {"vendor_matmul": true}')
    options = parser.parse_args()
    hf.logging.disable_progress_bar()
    bandwidth, flops = roofline.ceilings()
    torch.cuda.empty_cache()  # the largest shape needs all of the card
    print(
        f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s"
    )
    print(f"{host.processor()}; torch {torch.__version__}, transformers {hf.__version__}")
    print(HEADING, flush=True)
    for shape in options.shapes or shapes.CONFIGS:
        run(shape, options.workload, options.rounds, options.engine_args)


if __name__ == "__main__":
    main()
