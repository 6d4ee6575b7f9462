"""Every step that a GPU's scheduler plans has a CUDA graph, with room for all its parts."""

import random

import numpy as np
import pytest

from abreast.engine.runners.shapes import BatchShapes
from abreast.engine.scheduling.scheduler import Scheduler, SchedulerLimits
from abreast.engine.scheduling.sequence import Prompt, Sequence


@pytest.mark.parametrize("state_layers", [False, True])
@pytest.mark.parametrize(("slots", "drafted"), [(512, 1024), (512, 0), (100, 1024), (3, 32)])
def test_each_plan_fits_a_captured_shape(slots, drafted, state_layers):
    rng, rows = random.Random(0), max(slots, 64)
    limits = SchedulerLimits(slots, 8192, rows, 100_000, False, 0, 7 * bool(drafted), drafted)
    shapes = BatchShapes(slots, 32_768, state_layers, 1024, 10, rows, drafted)
    scheduler, graphs = Scheduler(limits), shapes.for_graphs(limits.step_tokens)
    for step in range(150):
        for _ in range(rng.choice([0, 0, 1, 40])):
            length = rng.choice([1, 30, 300, 1500 if step > 75 else 30])
            scheduler.add(Sequence(Prompt([0] * length), length + 1000))
        plan = scheduler.plan(fill=rng.randint(0, drafted))
        if plan.drafted:
            scheduler.accept(plan.slots, np.zeros_like(plan.slots))
        if plan.tokens:
            needed = shapes.of(plan)
            assert (padded := shapes.padded(needed)) in graphs
            for size in ("tokens", "logit_rows", "tiles", "parts", "pages"):
                assert getattr(needed, size) <= getattr(padded, size)
        if scheduler.running and rng.random() < 0.5:
            scheduler.remove(next(iter(scheduler.running.values())))
