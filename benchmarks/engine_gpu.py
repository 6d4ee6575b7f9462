"""The builtin engine on one GPU, through `Fleet.generate`, beside transformers' `generate`.

Run from the repository's root: python -m benchmarks.engine_gpu [text] [vendor] [vision]
"""

import io
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import PIL.Image
import torch
import transformers as hf
from triton.testing import do_bench

from abreast import Fleet
from abreast.model import Request
from benchmarks import real_shapes
from tests.engine import tiny

PROMPTS = PROMPT_TOKENS = NEW_TOKENS = 256
LONG_ROWS, LONG_CONTEXT = 8, 16_000
ROUNDS = 3
FOLDER = Path(tempfile.gettempdir(), "abreast-benchmark-models")
# transformers runs in this process, and needs the rest of the card.
ENGINE = {"memory_fraction": 0.5}

rng = random.Random(0)


def token_prompts(count=PROMPTS, length=PROMPT_TOKENS):
    """New ones for every round, so that the prefix cache never helps."""
    return [rng.choices(range(300, real_shapes.VOCABULARY), k=length) for _ in range(count)]


def image_prompts(sides=(448,)):
    def request():
        text = "".join(rng.choices("abcdefgh ", k=32))
        content = [{"type": "image"}, {"type": "text", "text": text}]
        image = tiny.picture(rng.getrandbits(32), *rng.choices(sides, k=2))
        return Request(messages=[{"role": "user", "content": content}], images=(image,))

    return [request() for _ in range(PROMPTS)]


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def rate(label, generate, make_prompts, rounds=ROUNDS):
    """The median output tokens/s of a few rounds, after one round to warm up."""
    rates = []
    for _ in range(1 + rounds):
        prompts = make_prompts()
        tokens, seconds = timed(lambda prompts=prompts: generate(prompts))
        assert tokens == PROMPTS * NEW_TOKENS
        rates.append(tokens / seconds)
    median = statistics.median(rates[1:])
    each = ", ".join(f"{value:,.0f}" for value in rates[1:])
    print(f"{label}: {median:,.0f} tokens/s ({each}; warm-up {rates[0]:,.0f})", flush=True)
    return median


def through(fleet, new_tokens=NEW_TOKENS, **sampling):
    def generate(prompts):
        replies = fleet.generate(prompts, max_tokens=new_tokens, ignore_eos=True, **sampling)
        return sum(len(reply.token_ids) for reply in replies)

    return generate


def plain(model, **inputs):
    inputs = {name: value.cuda() for name, value in inputs.items()}
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    return ids[:, inputs["input_ids"].shape[1] :].cpu().numel()


def ceilings():
    """The card's bytes/s and FLOP/s."""
    block = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    copy, product = do_bench(block.clone), do_bench(lambda: square @ square)
    return 2 * block.nbytes / copy * 1000, 2 * 8192**3 / product * 1000


def rooflines(model):
    """The best possible tokens/s for the workload, and seconds for a step of the long tail."""
    bandwidth, flops = ceilings()
    config, head = model.config, model.lm_head.weight.numel()
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    head_size = config.hidden_size // config.num_attention_heads
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * head_size

    def step(rows, context):
        moved = 2 * (body + head) + rows * context * token_bytes
        return max(moved / bandwidth, 2 * rows * (body + head) / flops)

    prefill = 2 * PROMPTS * (PROMPT_TOKENS * body + head) / flops
    decode = sum(step(PROMPTS, PROMPT_TOKENS + done) for done in range(1, NEW_TOKENS))
    print(f"the card: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s")
    return PROMPTS * NEW_TOKENS / (prefill + decode), step(LONG_ROWS, LONG_CONTEXT)


def long_tail_step(fleet):
    """The prompts are cached, and the difference of two runs leaves only decoding steps."""
    prompts = token_prompts(LONG_ROWS, LONG_CONTEXT)
    seconds = [timed(lambda n=n: through(fleet, n)(prompts))[1] for n in (1, 20, 276)]
    print(f"long tail prefill: {LONG_ROWS * LONG_CONTEXT / seconds[0]:,.0f} tokens/s")
    return (seconds[2] - seconds[1]) / 256


def text():
    folder = real_shapes.text_model(FOLDER / "text")
    with Fleet(folder, replicas=1, engine_args=ENGINE) as fleet:
        greedy = rate("abreast, greedy", through(fleet), token_prompts)
        sampler = through(fleet, temperature=0.6, top_p=0.95)
        sampled = rate("abreast, temperature 0.6, top-p 0.95", sampler, token_prompts)
        step = long_tail_step(fleet)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")
    best_rate, best_step = rooflines(model)
    print(f"sampled: {sampled / greedy:.0%} of greedy; roofline: {best_rate:,.0f} tokens/s")
    print(f"long tail: {step * 1000:.2f} ms a step, {step / best_step:.2f}x its roofline")
    rate("transformers", lambda ids: plain(model, input_ids=torch.tensor(ids)), token_prompts, 1)


def vendor():
    folder = real_shapes.text_model(FOLDER / "text")
    with Fleet(folder, replicas=1, engine_args=ENGINE | {"vendor_matmul": True}) as fleet:
        rate("abreast with vendor matmuls, greedy", through(fleet), token_prompts)


def vision():
    folder = real_shapes.vision_model(FOLDER / "vision")
    with Fleet(folder, replicas=1, engine_args=ENGINE) as fleet:
        rate("abreast, images", through(fleet), image_prompts)
        varied = partial(image_prompts, range(224, 700))
        rate("abreast, images of many sizes", through(fleet), varied, 1)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, device_map="cuda")
    processor = hf.AutoProcessor.from_pretrained(folder)

    def generate(requests):
        chats = [request.messages for request in requests]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [PIL.Image.open(io.BytesIO(request.images[0])) for request in requests]
        return plain(model, **processor(text=texts, images=images, return_tensors="pt"))

    rate("transformers, images", generate, image_prompts, 1)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {hf.__version__}"
    )
    workloads = {"text": text, "vendor": vendor, "vision": vision}
    for name in sys.argv[1:] or workloads:
        workloads[name]()
