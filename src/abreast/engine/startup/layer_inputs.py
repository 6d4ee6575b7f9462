"""Gives each decoder layer the input that it had in the plain forward, to check it on its own.

In 16 bits, rounding sends some tokens to another expert. Later layers can enlarge that difference
until the logits of a right model look wrong, which they cannot do if their inputs are replaced.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

LayerInputs = dict[str, Tensor]  # [1, tokens, hidden], by the layer's name in the decoder, in order

# The share of the hidden state that is added to a layer's change of it, as the scale of an error.
# Without it, the state's own rounding would count against a layer that changes little.
_STATE_SHARE = 0.05


@contextmanager
def recording(decoder: nn.Module) -> Iterator[LayerInputs]:
    """Record the layers' inputs in one forward pass."""
    inputs: LayerInputs = {}

    def record(name: str, x: Tensor) -> Tensor:
        inputs[name] = x.clone()
        return x

    modules = decoder.named_modules()
    names = [name for name, module in modules if isinstance(module, GradientCheckpointingLayer)]
    with _before_layers(decoder, names, record):
        yield inputs


@contextmanager
def replacing(decoder: nn.Module, expected: LayerInputs) -> Iterator[LayerInputs]:
    """Give the layers the `expected` inputs, and record those that they would have had.

    The prompt may be computed in several steps.
    """
    inputs = {name: x[..., :0, :] for name, x in expected.items()}

    def replace(name: str, x: Tensor) -> Tensor:
        start = inputs[name].shape[-2]
        inputs[name] = torch.cat([inputs[name], x], -2)
        return expected[name].narrow(-2, start, x.shape[-2]).clone()

    with _before_layers(decoder, list(expected), replace):
        yield inputs


def errors(got: LayerInputs, expected: LayerInputs) -> Iterator[float]:
    """Each input's mean error over tokens, relative to the change that the layer before made."""
    states = [torch.zeros(()), *(x.float() for x in expected.values())]
    for name, (before, after) in zip(expected, pairwise(states), strict=True):
        scale = (after - before).norm(dim=-1) + _STATE_SHARE * after.norm(dim=-1)
        yield float(((got[name] - after).norm(dim=-1) / scale.clamp(min=1e-30)).mean())


@contextmanager
def _before_layers(
    decoder: nn.Module, names: list[str], change: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    def hook(name: str) -> Any:
        return lambda _, args: (change(name, args[0]), *args[1:]) if args else None

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(decoder.get_submodule(name).register_forward_pre_hook(hook(name)))
        yield
