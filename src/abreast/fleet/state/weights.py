"""The weights that an update has put in place of those that a fleet was started on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.fingerprint import CopyFingerprint
from abreast.model import ModelInfo


class _UpdatedSettings(FleetSettings, frozen=True, kw_only=True):
    first_model: str | None

    @property
    def served_name(self) -> str | None:
        return self.first_model


@dataclass(frozen=True, eq=False)
class Weights:
    folder: Path  # the fleet's own copy, which nothing writes to while it is in use
    fingerprint: CopyFingerprint  # of that folder alone, which equals that of its source
    version: int | str
    source: str | None  # the folder that it was copied from, if any
    is_adapter: bool = False
    base: str | None = None  # the model under an adapter. None: the fleet's, as with `--lora`

    def as_loaded_by(self, info: ModelInfo) -> ModelInfo:
        """The `info` of a launched replica that has loaded these, as the fleet compares it.

        It keeps its own hash of an adapter, since the model under that counts too. It also keeps
        that of a copy which something has changed, and is then refused.
        """
        is_known = not self.is_adapter and self.fingerprint.is_copy_intact()
        return self.fingerprint.as_alias_in(info) if is_known else info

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
