"""The referee of `abreast diff`: transformers' unmodified forward, scoring engines' replies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.checkpoint import load_checkpoint
from abreast.engine.inputs.prompt_builder import PromptBuilder
from abreast.engine_settings import EngineSettings
from abreast.errors import RequestError, one_line
from abreast.model import Request

Dropped = Literal["pooler_output", "deepstack_features"]

_CANDIDATES = 32  # top logits kept at each position
_CACHED_IMAGES = 16
# Activations are scaled by this while they are rounded, so that bfloat16 ones change too.
_SCALE = 1.37


@dataclass(frozen=True)
class Candidates:
    """For each position of a reply, the likeliest tokens and then the reply's own token."""

    ids: NDArray[np.int64]
    logits: NDArray[np.float32]


class Referee:
    """Runs one sequence at a time, with no KV cache and none of the builtin engine's kernels."""

    def __init__(self, settings: EngineSettings) -> None:
        self._checkpoint = checkpoint = load_checkpoint(settings)
        self._model = model = checkpoint.model
        self._prompts = PromptBuilder(checkpoint, settings, paged=False)
        self.name, self.dtype = settings.model, str(model.dtype).removeprefix("torch.")
        self.vocabulary, self.eos = checkpoint.vocabulary, checkpoint.eos
        self.vocabulary_size = checkpoint.vocabulary_size
        self.bos: int | None = checkpoint.tokenizer.bos_token_id
        self.image_token: int | None = getattr(model.config, "image_token_id", None)
        vision = getattr(model.config, "vision_config", None)
        self.has_deepstack = bool(getattr(vision, "deepstack_visual_indexes", None))
        self._features = _ImageFeatureCache(model.base_model)

    def prompt_ids(self, request: Request) -> list[int]:
        return self._prompts.prepare(request).ids

    def encode(self, text: str) -> list[int]:
        """Tokenize text that continues a prompt, so without a BOS or an added leading space."""
        newline, both = (
            list(self._checkpoint.tokenizer.encode(piece, add_special_tokens=False))
            for piece in ("\n", "\n" + text)
        )
        if both[: len(newline)] == newline:
            return both[len(newline) :]
        return list(self._checkpoint.tokenizer.encode(text, add_special_tokens=False))

    def read(
        self,
        request: Request,
        reply: list[int],
        prompt: list[int] | None = None,
        dropped: Dropped | None = None,
    ) -> Candidates:
        """Score a reply in one forward pass.

        To imitate a fault, `prompt` replaces the request's token ids, and `dropped` names image
        features to set to zero.
        """
        self._features.dropped = dropped
        logits = self._logits(request, reply, prompt)
        chosen = torch.tensor(reply[: len(logits)], device=logits.device)[:, None]
        eos = torch.tensor(sorted(self.eos), dtype=torch.int64, device=logits.device)
        if len(eos):  # a reply's text does not say which EOS ended it, so all count as the best
            logits[:, eos] = logits[:, eos].amax(1, keepdim=True)
        ids = torch.cat([logits.topk(min(_CANDIDATES, logits.shape[1])).indices, chosen], 1)
        return Candidates(ids.cpu().numpy(), logits.gather(1, ids).cpu().numpy())

    def rounding(self, request: Request, reply: list[int]) -> NDArray[np.float32]:
        """For each token, how far bfloat16 activations move the gap between the two best logits."""
        self._features.dropped = None
        plain = self._logits(request, reply)
        with self._rounded():
            moved = self._logits(request, reply) - plain
        best, second = moved.gather(1, plain.topk(2).indices).T
        errors: NDArray[np.float32] = (best - second).cpu().numpy()
        return errors

    @torch.no_grad()
    def _logits(
        self, request: Request, reply: list[int], prompt: list[int] | None = None
    ) -> Tensor:
        """The logits at each position of the reply, up to the first image token in it."""
        model, prepared = self._model, self._prompts.prepare(request)
        history = reply[:-1]
        if self.image_token in history:
            del history[history.index(self.image_token) :]
        ids = torch.tensor([(prompt or prepared.ids) + history])
        inputs = {
            name: value for name, value in prepared.inputs.items() if name != "attention_mask"
        }
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = ids.eq(self.image_token or 0).long()
        if self._checkpoint.has_mrope:
            model.base_model.rope_deltas = None  # left over from the sequence before
        if model._supports_logits_to_keep():
            inputs["logits_to_keep"] = len(history) + 1
        try:
            on_device = {name: self._to_device(value) for name, value in inputs.items()}
            output = model(input_ids=ids.to(model.device), **on_device, use_cache=False)
        except (RuntimeError, ValueError, IndexError) as error:  # most often, out of memory
            raise RequestError(one_line(error)) from None
        logits: Tensor = output.logits[0, -len(history) - 1 :].float()
        if logits.isnan().any():
            raise RequestError("the referee's own logits are not numbers")
        return logits

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = self._model.dtype if value.is_floating_point() else None
        return value.to(self._model.device, dtype)

    @contextmanager
    def _rounded(self) -> Iterator[None]:
        """Round every module's output to bfloat16."""
        with ExitStack() as stack:
            for module in self._model.modules():
                stack.enter_context(module.register_forward_hook(_round_output))
            stack.callback(setattr, self._features, "enabled", True)
            self._features.enabled = False
            yield


def _round_output(_: Any, __: Any, output: Any) -> Any:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return output
    return (output.float() * _SCALE).bfloat16().float().div_(_SCALE).to(output.dtype)


class _ImageFeatureCache:
    """Wraps a model's `get_image_features` to cache its results, and to zero those in `dropped`."""

    def __init__(self, model: Any) -> None:
        self.dropped: Dropped | None = None
        self.enabled = True
        self._cache: dict[bytes, Any] = {}
        self._encode: Any = getattr(model, "get_image_features", None)
        if self._encode:
            model.get_image_features = self._get

    def _get(self, pixel_values: Tensor, *arguments: Any, **options: Any) -> Any:
        if not self.enabled:
            return self._encode(pixel_values, *arguments, **options)
        digest = blake2b()
        for value in (pixel_values, *arguments, *options.values()):
            if isinstance(value, Tensor):
                digest.update(value.float().contiguous().cpu().numpy().data)
        if (key := digest.digest()) not in self._cache:
            self._cache[key] = self._encode(pixel_values, *arguments, **options)
        if len(self._cache) > _CACHED_IMAGES:
            del self._cache[next(iter(self._cache))]
        output = self._cache[key]
        if self.dropped is None:
            return output
        names = {self.dropped, "deepstack_features"} & output.keys()
        return type(output)(**{**output, **{name: _zeros(output[name]) for name in names}})


def _zeros(features: Any) -> Any:
    if isinstance(features, Tensor):
        return torch.zeros_like(features)
    return type(features)(map(_zeros, features))
