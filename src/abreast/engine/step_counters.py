"""Counts what steps have done, for `Model.counters`."""

from torch import nn

from abreast.engine.scheduling.plan import StepPlan
from abreast.engine.scheduling.scheduler import Scheduler
from abreast.engine.startup.load import LoadedModel


class StepCounters:
    """On a CPU it counts finished layers too, so that the watchdog sees progress within a step.

    There, one step with a large image can take minutes.
    """

    def __init__(self, loaded: LoadedModel, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = loaded.runner, scheduler
        self._steps = self._tokens = self._layers = self._largest_batch = 0
        self._drafted = self._accepted = 0
        model = loaded.checkpoint.model
        for module in model.modules() if model.device.type == "cpu" else ():
            for layer in module if isinstance(module, nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)

    def count_plan(self, plan: StepPlan) -> None:
        self._steps += plan.steps
        self._tokens += plan.steps * (plan.tokens - plan.drafted)
        self._largest_batch = max(self._largest_batch, len(plan.slots) + len(plan.pieces))

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted

    def totals(self) -> dict[str, int]:
        scheduler = self._scheduler
        return {
            "tokens": self._tokens + self._accepted,
            "steps": self._steps,
            "layers": self._layers,
            "largest_batch": self._largest_batch,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "cached_tokens": scheduler.cached_tokens,
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
            "free_pages": scheduler.pages.free,
            "pages": scheduler.pages.count,
            **self._runner.counters(),
        }

    def _count_layer(self, *_: object) -> None:
        self._layers += 1
