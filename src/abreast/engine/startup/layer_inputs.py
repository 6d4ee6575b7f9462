"""Gives each decoder layer the input that it had in the plain forward, to check it on its own.

In 16 bits, rounding sends some tokens to another expert. Later layers can enlarge that difference
until the logits of a right model look wrong, which they cannot do if their inputs are replaced.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer as DecoderLayer

from abreast.engine.startup import agreement, probes

# [1, tokens, hidden] by the layer's name in the decoder, in order, and then the last one's output.
LayerInputs = dict[str, Tensor]
_OUTPUT = "the output"

# An error is relative to the layer's change of its input, plus this share of its output. Without
# that, the output's own rounding would count against a layer that changes little.
_OUTPUT_SHARE = 0.2


@contextmanager
def recording(decoder: nn.Module) -> Iterator[LayerInputs]:
    """Record the layers' inputs in one forward pass."""
    inputs: LayerInputs = {}

    def record(name: str, x: Tensor) -> Tensor:
        inputs[name] = x.clone()
        return x

    names = [name for name, module in decoder.named_modules() if isinstance(module, DecoderLayer)]
    with _changing_inputs(decoder, names, record):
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

    with _changing_inputs(decoder, [name for name in expected if name != _OUTPUT], replace):
        yield inputs


def first_wrong(got: LayerInputs, expected: LayerInputs, dtype: torch.dtype) -> str | None:
    """The name of the first input that differs by more than rounding in `dtype`.

    Most tokens must agree closely. The mean may be larger, since a few go to another expert.
    """
    for name, errors in zip(expected, _token_errors(got, expected), strict=True):
        most_agree = errors.median() < agreement.tolerance(dtype)
        if not (most_agree and probes.is_rounding(float(errors.mean()), dtype)):
            return name
    return None


def _token_errors(got: LayerInputs, expected: LayerInputs) -> Iterator[Tensor]:
    inputs = [torch.zeros(()), *(x.float() for x in expected.values())]
    for name, (before, after) in zip(expected, pairwise(inputs), strict=True):
        scale = (after - before).norm(dim=-1) + _OUTPUT_SHARE * after.norm(dim=-1)
        yield (got[name] - after).norm(dim=-1) / scale.clamp(min=1e-30)


@contextmanager
def _changing_inputs(
    decoder: nn.Module, names: list[str], change: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    """Layers that take their input by keyword, or return more than a tensor, are left alone."""

    def before(name: str, _: nn.Module, args: tuple[Any, ...]) -> Any:
        return (change(name, args[0]), *args[1:]) if args else None

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return change(_OUTPUT, output) if args and isinstance(output, Tensor) else None

    layers = {name: decoder.get_submodule(name) for name in names}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, name)))
        if names:
            hooks.enter_context(layers[names[-1]].register_forward_hook(after, prepend=True))
        yield
