"""Encodes images, and puts their features where the decoder reads them."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from abreast.engine.kernels.transfer import upload
from abreast.engine.runners.batch import Batch
from abreast.engine.runners.vision_tower import VisionTower, image_failure
from abreast.engine.scheduling.plan import StepPlan
from abreast.engine.scheduling.sequence import PromptImage, Sequence
from abreast.errors import AbreastError

FEATURE_BYTES = {"cpu": 2**27, "cuda": 2**30}
_PREPARED_AHEAD = 8  # sequences
# These must get token ids. Given embeddings, they would search the vocabulary for the ids.
_TAKE_IDS = {"gemma4", "gemma4_unified"}


class ImageEmbeddings:
    """Caches images' features, and copies those of a step into a buffer that the decoder reads.

    Every step reads the buffer, with or without images, since a CUDA graph cannot branch.
    Level 0 of the buffer replaces token embeddings. Later levels are Qwen3-VL's deepstack
    features, which are added to the output of the first layers.
    """

    def __init__(self, model: Any, tokens: int) -> None:
        self.encoded = 0
        self._failures: dict[bytes, AbreastError] = {}  # images of the last step that failed
        self.tower = VisionTower(model)
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()
        self._bytes = 0
        self._takes_ids = model.config.model_type in _TAKE_IDS
        self._embedding = model.get_input_embeddings()
        self._levels = 1 + len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
        weight = self._embedding.weight
        self._buffer = weight.new_zeros(self._levels, tokens, weight.shape[1])

    def attach(self, decoder: Any) -> list[RemovableHandle]:
        """Add the hooks through which the decoder reads the buffer, and return them."""
        hooks = []
        if self._takes_ids:
            hooks.append(
                decoder.register_forward_pre_hook(self._replace_embeddings, with_kwargs=True)
            )
        for level in range(1, self._levels):
            hook = partial(self._add_deepstack, level)
            hooks.append(decoder.layers[level - 1].register_forward_hook(hook, with_kwargs=True))
        return hooks

    def is_ready(self, sequence: Sequence, waiting: Iterable[Sequence]) -> bool:
        """Whether the rest of a prefill has its images' features or pixels.

        Missing pixels are made on other threads, for the next few waiting sequences too.
        """
        ready = self._prepare(sequence)
        for later in islice(waiting, _PREPARED_AHEAD):
            self._prepare(later)
        return ready

    def failed(self, sequences: Iterable[Sequence]) -> list[tuple[Sequence, AbreastError]]:
        """Those that have an image which the last step could not encode."""
        errors = {
            sequence: self._failures[image.key]
            for sequence in sequences
            for image in sequence.prompt.images
            if image.key in self._failures
        }
        return list(errors.items())

    def fill(self, plan: StepPlan) -> None:
        places = list(_images_in(plan))
        self._encode({image.key: image for image, *_ in places if image.key not in self._features})
        rows, features = [], []
        for image, part, offset in places:
            if image.key not in self._failures:
                rows.append(image.positions[part] + offset)
                features.append(self._features[image.key][:, part])
                self._features.move_to_end(image.key)
        if rows:
            where = upload(np.concatenate(rows), self._buffer.device)
            self._buffer.index_copy_(1, where, torch.cat(features, 1))
        while self._bytes > FEATURE_BYTES[self._buffer.device.type] and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].nbytes

    def drop_features(self) -> None:
        self._features.clear()
        self._bytes = 0

    def model_inputs(self, ids: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self._takes_ids:
            return {"input_ids": ids[None]}
        # An image's placeholder may lie outside the vocabulary.
        words = self._embedding(ids.masked_fill(batch.is_image.bool(), 0))
        return {"inputs_embeds": self._with_images(words[None], batch)}

    def _with_images(self, words: Tensor, batch: Batch) -> Tensor:
        return torch.where(batch.is_image.bool()[:, None], self._buffer[0, : len(batch.ids)], words)

    def _replace_embeddings(self, _: Any, __: Any, options: dict[str, Any]) -> None:
        words, batch = options["inputs_embeds"], options["abreast_batch"]
        options["inputs_embeds"] = self._with_images(words, batch)

    def _add_deepstack(self, level: int, _: Any, __: Any, options: Any, hidden: Tensor) -> Tensor:
        is_image = options["abreast_batch"].is_image.bool()[:, None]
        return torch.where(is_image, hidden + self._buffer[level, : len(is_image)], hidden)

    def _encode(self, images: dict[bytes, PromptImage]) -> None:
        self._failures, inputs = {}, {}
        for key, image in images.items():
            try:
                inputs[key] = image.pixels.take()
            except Exception as error:  # they had to be made again, and that failed
                self._failures[key] = image_failure(error)
        for key, features in self.tower.encode(inputs).items():
            tokens = len(images[key].positions)
            if isinstance(features, AbreastError):
                self._failures[key] = features
            elif features.shape[:2] != (self._levels, tokens):
                misfit = ValueError(f"{features.shape[1]} features for {tokens} tokens")
                self._failures[key] = image_failure(misfit)
            else:
                self._features[key] = features
                self._bytes += features.nbytes
                self.encoded += 1

    def _prepare(self, sequence: Sequence) -> bool:
        ready = [
            image.key in self._features or image.pixels.prepare()
            for image in sequence.prompt.images
            if image.positions[-1] >= sequence.prefilled
        ]
        return all(ready)


def _images_in(plan: StepPlan) -> Iterator[tuple[PromptImage, slice, int]]:
    """Each image in a step, which of its tokens, and the offset from position to row."""
    row = plan.decoding_tokens
    for piece in plan.pieces:
        for image in piece.sequence.prompt.images:
            part = image.between(piece.start, piece.end)
            if part.start < part.stop:
                yield image, part, row - piece.start
        row += piece.end - piece.start
