"""The weights that an update has put in place of those that a fleet was started on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo


class _UpdatedSettings(FleetSettings, frozen=True, kw_only=True):
    first_model: str | None

    @property
    def served_name(self) -> str | None:
        return self.first_model


@dataclass(frozen=True, eq=False)
class Weights:
    folder: Path  # the fleet's own copy, which nothing writes to
    hash_files: Callable[[], str]  # gives `fingerprint`
    version: int | str
    source: str | None  # the folder that it was copied from, if any
    is_adapter: bool = False
    base: str | None = None  # the model under an adapter. None: the fleet's, as with `--lora`

    @property
    def alias(self) -> str:
        """Stands for the fingerprint within the fleet, whose replicas all load the one copy."""
        return f"update:{self.folder.name}"

    def with_alias(self, info: ModelInfo) -> ModelInfo:
        """The `info` of a launched replica that has loaded the copy."""
        if self.is_adapter:  # the model under it counts too, so the replica's own hash is kept
            return info
        _, *other_files = (info.fingerprint or "").split("+")  # as in `launch/checkpoint.py`
        return replace(info, fingerprint="+".join([self.alias, *other_files]))

    async def without_alias(self, info: ModelInfo) -> ModelInfo:
        if self.alias not in (aliased := info.fingerprint or ""):
            return info
        return replace(info, fingerprint=aliased.replace(self.alias, await self.fingerprint()))

    async def fingerprint(self) -> str:
        """It is computed on first use, since that takes longer than an update's other steps."""
        return await asyncio.shield(asyncio.wrap_future(self._hashing))

    @cached_property
    def _hashing(self) -> Future[str]:
        thread = ThreadPoolExecutor(1, "abreast-hash")
        hashing = thread.submit(self.hash_files)
        thread.shutdown(wait=False)
        return hashing

    def files(self) -> list[str]:
        """The copy's files, relative to its folder."""
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return [str(path.relative_to(self.folder)) for path in found]

    def as_given(self, settings: FleetSettings) -> FleetSettings:
        """The settings of a new fleet on the source, by which a run names and knows its model."""
        if settings.url or not self.source:
            return settings
        if self.is_adapter and not self.base:
            return replace(settings, lora=self.source)
        return replace(settings, model=self.source, lora=None)

    def applied_to(self, settings: FleetSettings, folder: str) -> FleetSettings:
        """The settings that load these weights from `folder`, under the fleet's name."""
        if settings.url:
            return settings
        changes: dict[str, Any] = {"model": folder, "lora": None}
        if self.is_adapter:
            changes = {"model": self.base or settings.model, "lora": folder}
        return _UpdatedSettings(**asdict(settings) | changes, first_model=settings.model)
