"""Starts engines, asks them things, and asks transformers the same."""

import asyncio
from contextlib import asynccontextmanager

import torch
import transformers as hf

from abreast.engine import Engine
from abreast.engine_settings import EngineSettings
from abreast.images import open_image
from abreast.model import Request, Sampling, complete


@asynccontextmanager
async def running(model, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "cache_tokens": 16384, "threads": 1}
    engine = Engine(EngineSettings(model=model, **(defaults | settings)))
    try:
        yield engine
    finally:
        await engine.aclose()


def chat(text, *images, **sampling):
    content = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}]
    messages = [{"role": "user", "content": content if images else text}]
    return Request(messages=messages, images=images, sampling=Sampling(**sampling))


async def answers(model, requests, concurrency=None):
    room = asyncio.Semaphore(concurrency or len(requests))

    async def answer(request):
        async with room:
            return await complete(model, request)

    return await asyncio.gather(*map(answer, requests))


class Reference:
    """The unmodified model in float32 on the CPU, with its own processor."""

    def __init__(self, name):
        self.processor = hf.AutoProcessor.from_pretrained(name)
        self.sees = hasattr(self.processor, "image_processor")
        kind = hf.AutoModelForImageTextToText if self.sees else hf.AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    def inputs(self, request):
        text = self.processor.apply_chat_template(
            [self._readable(turn) for turn in request.messages],
            tokenize=False,
            add_generation_prompt=True,
        )
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        if request.images:
            images = [[open_image(image) for image in request.images]]
            options |= {"images": images, **request.processor_kwargs}
        return dict(self.processor(text=[text], **options))

    def _readable(self, turn):
        """A vision model's template may drop content that is not a list of parts."""
        if self.sees and isinstance(turn["content"], str):
            return turn | {"content": [{"type": "text", "text": turn["content"]}]}
        return turn

    @torch.no_grad()
    def logprobs(self, request, output):
        """Over the vocabulary, for every token of the prompt and output but the first."""
        inputs, extra = self.inputs(request), torch.tensor([output], dtype=torch.int64)
        tails = {"input_ids": extra, "attention_mask": torch.ones_like(extra)}
        for name in inputs.keys() & {*tails, "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], tails.get(name, torch.zeros_like(extra))], 1)
        return self.model(**inputs).logits[0, :-1].log_softmax(-1)

    def generate(self, request, **options):
        inputs = self.inputs(request)
        budget = request.sampling.max_tokens
        ids = self.model.generate(**inputs, do_sample=False, max_new_tokens=budget, **options)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()
