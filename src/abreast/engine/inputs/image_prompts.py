"""Builds prompts with images: their token ids, and each image's positions and pixel values."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from hashlib import blake2b, sha256
from typing import Any

import msgspec
import numpy as np

from abreast.engine.checkpoint import Checkpoint
from abreast.engine.inputs import prompt_size
from abreast.engine.inputs.image_preprocessor import ImagePreprocessor, Preprocessed
from abreast.engine.inputs.image_workers import ImageWorkers, Preprocess
from abreast.engine.inputs.pixel_values import PixelStore, PixelValues
from abreast.engine.scheduling.sequence import Prompt, PromptImage
from abreast.engine_settings import EngineSettings
from abreast.errors import RequestError
from abreast.images import OutOfMemory
from abreast.model import Request
from abreast.plurals import counted

_RECENT_PROMPTS = 64  # are cached, since the samples of one prompt arrive close together
_GEMMA4_IMAGE_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes
_WITH_WORKERS = {"cuda"}  # on a CPU, encoding an image takes far longer than preprocessing it


class ImagePromptBuilder:
    """Runs the model's processor once for all the requests that share a prompt, or a refusal."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, paged: bool) -> None:
        self._checkpoint = checkpoint
        self._processor = checkpoint.processor
        self._defaults = settings.processor_kwargs
        self._paged = paged
        self._lock = threading.Lock()
        self._recent: OrderedDict[bytes, Future[Prompt | str]] = OrderedDict()
        self._store = PixelStore(settings)
        device, preprocessor = checkpoint.model.device.type, ImagePreprocessor(checkpoint, paged)
        self._process: Preprocess = preprocessor
        if paged and device in _WITH_WORKERS:
            self._process = ImageWorkers(preprocessor, pin=device == "cuda")
        else:
            preprocessor.build_rope_model()

    def prepare(self, text: str, request: Request, context: int) -> Prompt:
        options = {**self._defaults, **request.processor_kwargs}
        self._check(text, len(request.images), options)
        keys = [_digest(sha256(image).digest(), options) for image in request.images]
        key = _digest(text, keys)
        future: Future[Prompt | str] = Future()
        with self._lock:
            shared = self._recent.setdefault(key, future)
            if len(self._recent) > (_RECENT_PROMPTS if self._paged else 1):
                self._recent.popitem(last=False)
        if shared is future:
            try:
                prompt_size.check_images(request.images, options, self._processor, context)
                future.set_result(self._build(text, request.images, keys, options))
            except Exception as error:
                if isinstance(error, RequestError) and not isinstance(error, OutOfMemory):
                    future.set_result(str(error))  # not the error, whose traceback holds the images
                else:  # a retry may succeed
                    future.set_exception(error)
                    with self._lock:
                        self._recent.pop(key, None)
        if isinstance(result := shared.result(), str):
            raise RequestError(result)
        return result

    def close(self) -> None:
        self._store.close()
        if isinstance(self._process, ImageWorkers):
            self._process.close()

    def _check(self, text: str, images: int, options: dict[str, Any]) -> None:
        known = set(self._processor.image_processor.valid_kwargs.__annotations__)
        if unknown := sorted(set(options) - known):
            raise RequestError(
                f"the image processor has no option {unknown[0]}; it has {', '.join(sorted(known))}"
            )
        if (markers := text.count(self._processor.image_token)) != images:
            raise RequestError(
                f"the prompt has {counted(markers, self._processor.image_token + ' marker')} "
                f"for {counted(images, 'image')}"
            )
        token = getattr(self._checkpoint.model.config, "image_token_id", None)
        name = token and self._checkpoint.tokenizer.convert_ids_to_tokens(token)
        if name and name != self._processor.image_token and name in text:
            raise RequestError(f"the text holds {name}, which this model keeps for images")

    def _build(
        self, text: str, files: tuple[bytes, ...], keys: list[bytes], options: dict[str, Any]
    ) -> Prompt:
        whole = self._process(text, files, options)
        ids, rope, shift, inputs = whole
        if not self._paged:
            return Prompt(ids.tolist(), rope=rope, rope_shift=shift, inputs=inputs)
        image_token = self._checkpoint.model.config.image_token_id
        positions, images = np.flatnonzero(ids == image_token), []
        for file, key in zip(files, keys, strict=True):
            # Each image is processed alone, so its features never depend on another.
            make = partial(self._process, self._processor.image_token, (file,), options)
            alone = whole if len(files) == 1 else make()
            count = int((alone.ids == image_token).sum())
            images.append(PromptImage(key, positions[:count], self._pixels(alone, make)))
            positions = positions[count:]
        if len(positions) or not all(len(image.positions) for image in images):
            raise RequestError("the processor gives these images other sizes together than alone")
        longest = longest_span(self._checkpoint)
        spans = _spans(ids == image_token) if longest else ()
        if (tokens := max(map(len, spans), default=0)) > longest:  # it would never fit a step
            raise RequestError(f"an image has {tokens} tokens, and this model takes {longest}")
        return Prompt(ids.tolist(), tuple(images), rope, shift, spans)

    def _pixels(self, ready: Preprocessed, make: Callable[[], Preprocessed]) -> PixelValues:
        return self._store.add(ready.inputs, lambda: make().inputs)


def longest_span(checkpoint: Checkpoint) -> int:
    """The most tokens of an image that attend to each other in both directions, or 0 if none do."""
    config = checkpoint.model.config
    if config.model_type == "gemma3":
        return int(config.mm_tokens_per_image)
    both_ways = getattr(checkpoint.text_config, "use_bidirectional_attention", None) == "vision"
    return _GEMMA4_IMAGE_TOKENS if both_ways and checkpoint.processor else 0


def _spans(marked: Any) -> tuple[range, ...]:
    """The ranges of consecutive true values."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return tuple(range(start, stop) for start, stop in edges.reshape(-1, 2).tolist())


def _digest(*parts: Any) -> bytes:
    return blake2b(msgspec.msgpack.encode(parts, order="sorted"), digest_size=16).digest()
