"""The model that the step thread runs, and what may be done to it while no request does."""

import logging
from dataclasses import replace

import torch

from abreast.engine.checkpoint import read_update
from abreast.engine.device import thread_count
from abreast.engine.layers.overwrite import Mismatch
from abreast.engine.reward_stepper import RewardStepper
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.startup.load import load
from abreast.engine.startup.memory import release_host_memory
from abreast.engine.stepper import Stepper
from abreast.engine.updates.differences import difference
from abreast.engine.updates.in_place import load_in_place
from abreast.engine.updates.sleep import Sleep
from abreast.engine_settings import EngineSettings
from abreast.errors import ReplicaError, UsageError

_log = logging.getLogger(__name__)


class LiveModel:
    """If a method raises UsageError, nothing has changed. After any other error it is unusable."""

    def __init__(self, settings: EngineSettings) -> None:
        self._sleep: Sleep | None = None
        self._load(settings)

    @property
    def is_asleep(self) -> bool:
        return self._sleep is not None

    def update(self, settings: EngineSettings, fingerprint: str | None) -> None:
        """Take the weights of the model that `settings` names, whose fingerprint may be known."""
        live = self.loaded.checkpoint
        new = read_update(settings, live, fingerprint)
        if found := difference(live, new):
            raise UsageError(
                f"{settings.lora or settings.model} has {found}. An update changes only the "
                "weights: start another fleet for it"
            )
        self.wake()
        try:
            load_in_place(live.model, new.model, self.loaded.weights)
        except Mismatch as mismatch:
            # On a CPU, how a weight is packed depends on whether bfloat16 can hold its values.
            if live.model.device.type != "cpu":
                raise
            _log.info("loading the model again, because %s", mismatch)
            self._reload(settings)
            return
        self.loaded.checkpoint = replace(
            live,
            fingerprint=new.fingerprint,
            small_files_hash=new.small_files_hash,
            findings=new.findings,
        )
        self.stepper.drop_caches()
        if isinstance(runner := self.loaded.runner, PagedRunner):
            # One step without a graph, because `BareMatmuls` packs its new weight in its next call.
            runner.dummy_step(1, 1)

    def sleep(self) -> None:
        if not self._sleep:
            self.stepper.drop_caches()
            self._sleep = Sleep(self.loaded)

    def wake(self) -> None:
        try:
            if self._sleep:
                self._sleep.wake()
        except torch.OutOfMemoryError:
            raise UsageError(
                "the GPU has too little free memory for the replica to wake: call "
                "torch.cuda.empty_cache() in the trainer first, or lower memory_fraction"
            ) from None
        self._sleep = None

    def _reload(self, settings: EngineSettings) -> None:
        self.loaded.prompts.close()
        try:
            self._load(settings)
        except UsageError as error:  # not a refusal, since the old weights are partly overwritten
            raise ReplicaError(str(error)) from None
        release_host_memory()

    def _load(self, settings: EngineSettings) -> None:
        self.loaded = load(settings)
        self.stepper = (
            RewardStepper(self.loaded)
            if self.loaded.checkpoint.labels
            else Stepper(self.loaded, thread_count(settings))
        )
