"""Weight updates, sleep and reward models on one GPU that nothing else uses, each beside its peer.

Run from the repository's root: python -m benchmarks.gpu.rl [PART ...]
The 8B shape takes 15 GB under TMPDIR, and the fleet's two copies 30 GB more, there or in memory.
"""

import argparse
import asyncio
import logging
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers as hf
import triton
from safetensors.torch import load_file

from abreast import Fleet
from abreast.model import Request, Sampling
from benchmarks.gpu import host, shapes
from benchmarks.gpu.roofline import Roofline
from tests.engine import tiny

CARD = "cuda"
SMALL, LARGE = "qwen2-1.5b", "qwen3-8b"
PARTS = ("update-1.5b", "sleep", "update-8b", "reward")

_SHARED_CARD = {"memory_fraction": 0.3}  # as beside a trainer
_PROMPT = list(range(20, 60))
_PROBE = Request(prompt=_PROMPT, sampling=Sampling(max_tokens=8, logprobs=0))
_REWARD_PROBE = Request(prompt=_PROMPT, sampling=Sampling(max_tokens=0))
_PEER_BATCH = 16


def timed(work, *arguments, **options):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - began, result


def report(shape, what, seconds, more=""):
    print(f"{shape:11} {what:36} {seconds:6.2f} s  {more}", flush=True)


def compiled_kernels():
    return set(Path(triton.knobs.cache.dir).glob("*"))


@contextmanager
def started(shape, folder, engine_args, tries):
    """A fleet, and the seconds that its start took. A start that compiles kernels is repeated."""
    for left in reversed(range(tries)):
        known, began = compiled_kernels(), time.perf_counter()
        with Fleet(folder, replicas=1, engine_args=engine_args) as fleet:
            seconds, compiled = time.perf_counter() - began, compiled_kernels() != known
            report(shape, "starting a fleet", seconds, "compiling included" * compiled)
            if not (compiled and left):
                yield fleet, seconds
                return


def bits(fleet, probe):
    [reply] = fleet.generate([probe])
    return reply.logprobs, reply.scores


def plain_copy(folder):
    """Copy a checkpoint from the page cache to the card, with one `to` for each tensor."""
    for file in Path(folder).glob("*.safetensors"):
        for tensor in load_file(file).values():
            tensor.to(CARD)
    torch.cuda.synchronize()


def updates_from_folder(shape, fleet, folder, start_seconds, rounds):
    plain, _ = timed(plain_copy, folder)
    report(shape, "one plain copy to the card", plain)
    for _ in range(rounds):
        for file in Path(folder).iterdir():
            os.utime(file)  # so that no hash is cached, as for a new checkpoint
        seconds, _ = timed(fleet.update_weights, folder)
        ratios = f"{start_seconds / seconds:.1f}x faster than a start, {seconds / plain:.1f} copies"
        report(shape, "update from a folder", seconds, ratios)
    print(f"{shape:11} the copies are in {fleet.updated_weights.folder.parents[1]}")
    report(shape, "the fingerprint, on first use", timed(asyncio.run, fleet.info())[0])


def small_updates(fleet, folder, start_seconds, rounds):
    before = bits(fleet, _PROBE)
    updates_from_folder(SMALL, fleet, folder, start_seconds, rounds)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map=CARD)
    model.model.layers[0].mlp.down_proj.weight.data *= 2
    for _ in range(rounds):
        report(SMALL, "update from a model on the card", timed(fleet.update_weights, model)[0])
    assert bits(fleet, _PROBE) != before
    fleet.update_weights(folder)
    assert bits(fleet, _PROBE) == before
    assert not fleet.workers()[0].restarts


def used_bytes():
    """The card's memory that is in use, by the driver's count, without this process's tensors."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def sleeps(fleet, used_by_others, rounds):
    before = bits(fleet, _PROBE)
    for _ in range(rounds):
        awake = used_bytes() - used_by_others
        seconds, _ = timed(fleet.sleep)
        kept = used_bytes() - used_by_others
        share = f"frees {1 - kept / awake:.1%} of {awake / 1e9:.1f} GB"
        report(SMALL, "sleep", seconds, f"{share}, and keeps {kept / 1e9:.2f} GB with CUDA's own")
        report(SMALL, "wake", timed(fleet.wake)[0])
    assert bits(fleet, _PROBE) == before
    assert not fleet.workers()[0].restarts


def run_small(options):
    folder = shapes.saved(SMALL)
    used_by_others = used_bytes()
    with started(SMALL, folder, _SHARED_CARD, options.starts) as (fleet, start_seconds):
        if "sleep" in options.parts:  # first, since this process takes more memory for an update
            sleeps(fleet, used_by_others, options.rounds)
        if "update-1.5b" in options.parts:
            small_updates(fleet, folder, start_seconds, options.rounds)


def saved_reward_model():
    """The folder of the 8B shape, with a reward head in place of its head for tokens."""
    folder = Path(tempfile.gettempdir(), "abreast-benchmark-models", f"{LARGE}-reward")
    if not (folder / "tokenizer.json").exists():
        config = shapes.CONFIGS[LARGE]()
        config.num_labels = 1
        with torch.device(CARD):
            model = hf.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        tiny.make_tokenizer(config.vocab_size).save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
    return str(folder)


def random_texts(count, seed):
    """Texts of 200 to 2,000 tokens, whose lengths do not depend on the seed."""
    random, vocabulary = np.random.default_rng(seed), shapes.CONFIGS[LARGE]().vocab_size
    lengths = np.random.default_rng(0).integers(200, 2001, count)
    return [random.integers(20, vocabulary, length).tolist() for length in lengths]


@torch.inference_mode()
def padded_scores(model, texts):
    """transformers' scores, in batches that are padded on the right, in the texts' own order."""
    scores, pad = [], model.config.pad_token_id
    for start in range(0, len(texts), _PEER_BATCH):
        rows = [torch.tensor(text) for text in texts[start : start + _PEER_BATCH]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, pad).to(CARD)
        scores.append(model(ids, attention_mask=ids != pad, use_cache=False).logits[:, 0])
    return torch.cat(scores).float().cpu()


def rewards(fleet, folder, count, rounds):
    warm_up = random_texts(_PEER_BATCH, rounds)
    fleet.generate(warm_up, max_tokens=0)
    roofline, slowest = Roofline(shapes.build(LARGE, "meta")), 0
    for seed in range(rounds):
        texts = random_texts(count, seed)
        best = roofline.seconds(list(map(len, texts)), [1] * count)
        seconds, replies = timed(fleet.generate, texts, max_tokens=0)
        report(LARGE, f"{count} rewards", seconds, f"{best / seconds:.0%} of the roofline")
        slowest = max(slowest, seconds)
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder, device_map=CARD)
    padded_scores(model, warm_up)
    seconds, expected = timed(padded_scores, model, texts)
    error = (torch.tensor([reply.scores[0] for reply in replies]) - expected).abs().median()
    agreement = f"scores differ by a median of {error:.3f}, and spread by {expected.std():.2f}"
    ratio = f"{seconds / slowest:.2f}x our slowest"
    report(LARGE, f"{count} rewards by transformers", seconds, f"{ratio}; {agreement}")


def run_large(options):
    folder, room_for_peer = saved_reward_model(), {"cache_tokens": 65_536}
    with started(LARGE, folder, room_for_peer, options.starts) as (fleet, start_seconds):
        if "update-8b" in options.parts:
            before = bits(fleet, _REWARD_PROBE)
            updates_from_folder(LARGE, fleet, folder, start_seconds, options.rounds)
            assert bits(fleet, _REWARD_PROBE) == before
            assert not fleet.workers()[0].restarts
        if "reward" in options.parts:
            rewards(fleet, folder, options.texts, options.reward_rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=4, help="of each update, and of sleep")
    parser.add_argument("--reward-rounds", type=int, default=2)
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument(
        "--starts", type=int, default=2, help="1 keeps a start that had to compile kernels"
    )
    options = parser.parse_args()
    for part in set(options.parts) - set(PARTS):
        parser.error(f"there is no part {part}")
    hf.logging.disable_progress_bar()
    logging.basicConfig(format="            %(message)s")
    logging.getLogger("abreast.fleet.updates").setLevel(logging.INFO)  # each update's two stages
    print(f"{torch.cuda.get_device_name()}; {host.processor()}; torch {torch.__version__}")
    if {"update-1.5b", "sleep"} & set(options.parts):
        run_small(options)
    if {"update-8b", "reward"} & set(options.parts):
        run_large(options)


if __name__ == "__main__":
    main()
