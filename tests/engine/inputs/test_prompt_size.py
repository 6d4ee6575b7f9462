"""Prompts far beyond the context are refused early, and a refused image is processed once."""

import io
import resource
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import psutil
import pytest
from msgspec.structs import replace
from PIL import Image

from abreast.engine.inputs import prompt_size
from abreast.engine.inputs.image_preprocessor import ImagePreprocessor
from abreast.engine.inputs.prompt_builder import PromptBuilder
from abreast.engine_settings import EngineSettings
from abreast.errors import RequestError
from abreast.model import Request
from tests.engine import tiny
from tests.engine.checkpoint.saving import load
from tests.engine.driving import chat

VISION_MODELS = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3_vision", "llava"]


@pytest.fixture
def preprocess(monkeypatch):
    counted = Mock(wraps=ImagePreprocessor.__call__)
    monkeypatch.setattr(ImagePreprocessor, "__call__", lambda *arguments: counted(*arguments))
    return counted


@pytest.fixture
def builder(folder_of, preprocess):
    def build(name, context):
        settings = EngineSettings(model=name, max_context=context)
        return PromptBuilder(load(folder_of(name)), settings, paged=True)

    return build


@contextmanager
def memory_cap(megabytes):
    """Lets this process allocate only so much more."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap")
    old = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, old)


def blank(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(("megabytes", "message"), [(4, "more than 1.*tokens"), (7, "characters")])
def test_a_long_text_is_refused_in_little_memory(builder, megabytes, message):
    prompts, text = builder("llama", 131072), "some words" * (megabytes * 100_000)
    for request in (chat(text), Request(prompt=text)):
        with memory_cap(200), pytest.raises(RequestError, match=f"{message}.*context of 131072"):
            prompts.prepare(request)


def test_a_long_text_that_fits_is_tokenized_whole(builder):
    text = "<end_of_utterance>" * 8000  # the slices cut some of these tokens in two
    assert len(builder("llama", 8000).prepare(Request(prompt=text)).ids) == 8000


def test_a_host_of_messages_is_not_rendered(builder):
    with pytest.raises(RequestError, match="1,000 messages"):
        builder("llama", 512).prepare(Request(messages=[{"role": "user", "content": ""}] * 1000))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_image_tokens_are_counted_rightly_before_processing(builder, preprocess, name):
    images = [tiny.picture(0, *size) for size in ((48, 40), (20, 90), (300, 200))]
    prompts = builder(name, 4096)
    tokens = sum(len(image.positions) for image in prompts.prepare(chat("", *images)).images)
    processor = prompts._images._processor
    prompt_size.check_images(tuple(images), {}, processor, tokens)
    preprocess.reset_mock()
    with pytest.raises(RequestError, match=f"has {tokens * 90:,} tokens for its 270 images"):
        prompts.prepare(chat("", *images * 90))
    assert not preprocess.called


@pytest.mark.parametrize(
    ("name", "sizes", "options", "message"),
    [
        ("gemma3_vision", [(9000, 9000)] * 7, {}, "567 megapixels"),
        ("gemma3_vision", [(8, 8)], {"size": {"height": 4000, "width": 4000}}, "at most 32 pixels"),
        ("smolvlm", [(8, 8)], {"max_image_size": {"longest_edge": 4000}}, "at most 32 pixels"),
        ("llava", [(8, 8)], {"crop_size": 4000}, "tokens for its 1"),
        ("llava", [(8, 8)], {"do_pad": True, "pad_size": [4000, 4000]}, "at most 32 pixels"),
        ("llava", [(8, 8)], {"size": 50000}, "at most 4096"),
        ("llava", [(1, 60000)], {"size": {"shortest_edge": 336}}, "too thin"),
        ("qwen3_vl", [(8, 8)], {"min_pixels": 10**10, "max_pixels": 10**10}, "tokens for its 1"),
    ],
)
def test_images_that_would_fill_the_memory_are_refused(builder, name, sizes, options, message):
    files = {size: blank(*size) for size in set(sizes)}
    request = replace(chat("", *map(files.get, sizes)), processor_kwargs=options)
    prompts = builder(name, 4096)
    with memory_cap(100), pytest.raises(RequestError, match=message):
        prompts.prepare(request)


def test_a_refused_image_is_processed_once_for_all_samples(builder, preprocess):
    prompts, image = builder("qwen3_vl", 4096), tiny.picture(0, 900, 3)
    for seed in range(16):
        with pytest.raises(RequestError, match="900x3"):
            prompts.prepare(chat("Hi", image, seed=seed))
    assert preprocess.call_count == 1
