"""Runs the vision tower on one image. On a GPU, a shape that recurs gets a CUDA graph."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils

from abreast.engine.graphs import capture

_GRAPHED_TYPES = {"qwen2_5_vl", "qwen3_vl"}
_MOST_GRAPHS = 16
_MOST_PATCHES = 4096  # beyond this the GPU is slower than Python, and a graph gains nothing
_SIGHTINGS = 3  # a capture costs a few plain runs


class Encoder:
    def __init__(self, model: Any, graphs: bool) -> None:
        self._model = model
        self._graphs_on = graphs and model.config.model_type in _GRAPHED_TYPES
        self._graphs: dict[tuple[int, ...], tuple[Any, dict[str, Any], Tensor]] = {}
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._pool = torch.cuda.graph_pool_handle() if self._graphs_on else None

    def __call__(self, inputs: dict[str, Any]) -> Tensor:
        """Features as [levels, tokens, hidden]."""
        if not self._graphs_on or len(inputs["pixel_values"]) > _MOST_PATCHES:
            return self._run(self._on_device(inputs))
        grid = inputs["image_grid_thw"]
        shape = tuple(grid.flatten().tolist())
        self._seen[shape] += 1
        if self._seen[shape] == _SIGHTINGS and len(self._graphs) < _MOST_GRAPHS:
            fixed = self._on_device(inputs) | self._indices(grid)
            graph, features = capture(lambda: self._run(fixed), self._pool)
            self._graphs[shape] = graph, fixed, features
        if shape not in self._graphs:
            return self._run(self._on_device(inputs))
        graph, fixed, features = self._graphs[shape]
        fixed["pixel_values"].copy_(inputs["pixel_values"], non_blocking=True)
        graph.replay()
        return features.clone()

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_as_rows(level) for level in levels])

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self._model.device, non_blocking=True)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    def _indices(self, grid: Tensor) -> dict[str, Any]:
        """What the tower derives from an image's shape, which it cannot do inside a graph.

        Tensors that it turns into Python lists stay on the host.
        """
        tower, on_device = self._model.base_model.visual, grid.to(self._model.device)
        merge = tower.spatial_merge_size
        indices = {
            "image_grid_thw": grid,
            "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
            "position_ids": vision_utils.get_vision_position_ids(on_device, merge),
        }
        if hasattr(tower, "window_size"):
            order, bounds = vision_utils.get_vision_window_index(
                on_device, merge, tower.window_size, tower.patch_size
            )
            return indices | {
                "window_index": order.to(on_device),
                "cu_window_seqlens": bounds.cpu(),
            }
        taps, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            on_device,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=merge,
        )
        return indices | {"interp_indices": taps, "interp_weights": weights}


def _as_rows(features: Any) -> Tensor:
    """Models give a tensor, or a list with one for each image or tile."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
