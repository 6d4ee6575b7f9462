"""Which files an outside engine loaded. It cannot tell us, so we look at them as it starts."""

import os
import threading
from contextlib import ExitStack, suppress
from datetime import date
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from abreast.capabilities import capabilities
from abreast.checkpoint_files import CheckpointFiles, Source, locate
from abreast.dates import prints_date
from abreast.errors import ReplicaError, UsageError
from abreast.file_hash import file_hash
from abreast.fleet.settings import FleetSettings
from abreast.model import ModelInfo

# Engine arguments that name a further file which decides the answers.
_FILE_OPTIONS = ("mmproj", "chat-template", "chat-template-file")
_hashing = threading.Lock()  # replicas take turns, so that all but the first find cached hashes


class Loaded(Struct, frozen=True):
    """What an engine's files say of the model that it loaded."""

    fingerprint: str
    date: str | None = None
    notes: tuple[str, ...] = ()

    def add_to(self, info: ModelInfo) -> ModelInfo:
        notes = (*info.notes, *self.notes)
        return replace(info, fingerprint=self.fingerprint, date=self.date, notes=notes)


def find_files(settings: FleetSettings, download: bool = False) -> CheckpointFiles | None:
    """The model's files on this machine, or None if only the engine can find them."""
    revision = settings.engine_options().get("revision")
    try:
        return locate(str(settings.model), revision and str(revision), settings.lora, download)
    except UsageError:
        return None


def fetch_configs(settings: FleetSettings) -> None:
    """Download what `find_files` needs of an outside engine's hub model, or hub adapter."""
    names = [name for name in (settings.model, settings.lora) if name and "/" in name]
    if not capabilities(settings.engine).native and not all(map(os.path.exists, names)):
        find_files(settings, download=True)


def fingerprint_on_disk(settings: FleetSettings) -> str | None:
    """The fingerprint that a replica would have if it were launched now, on this machine."""
    if (files := find_files(settings)) is None:
        return None
    with suppress(UsageError, OSError):
        native = capabilities(settings.engine).native
        return files.fingerprint() if native else _fingerprint(_with_options(files, settings))
    return None


class LoadWatch:
    """Made before an engine starts, so that a file which is written meanwhile is noticed."""

    def __init__(self, files: CheckpointFiles, settings: FleetSettings) -> None:
        self._files = _with_options(files, settings)
        self._unchanged = ExitStack()
        self._unchanged.enter_context(self._files.unchanged())

    def finish(self) -> Loaded | None:
        """Call it when the engine is ready. Raises ReplicaError if a file has changed."""
        with self._unchanged, suppress(UsageError, OSError, ValueError):
            fingerprint, template = _fingerprint(self._files), self._files.chat_template()
            notes = tuple(self._files.notes())
            if not prints_date(template):
                return Loaded(fingerprint, notes=notes)
            if "date_string" in str(template):
                return Loaded(fingerprint, date.today().isoformat(), notes)
            note = "the chat template prints today's date, which only the builtin engine can fix"
            return Loaded(fingerprint, notes=(*notes, note))
        return None

    def abandon(self) -> None:
        with suppress(ReplicaError):
            self._unchanged.close()


def _with_options(files: CheckpointFiles, settings: FleetSettings) -> CheckpointFiles:
    given = (str(settings.engine_options().get(name, "")) for name in _FILE_OPTIONS)
    more = [Source(name, Path(name)) for name in given if os.path.isfile(name)]
    return CheckpointFiles(files.base, (*files.adapters, *more))


def _fingerprint(files: CheckpointFiles) -> str:
    with _hashing:
        return "+".join(map(_source_fingerprint, (files.base, *files.adapters)))


def _source_fingerprint(source: Source) -> str:
    if source.commit:  # each engine downloads other files of a hub model
        return f"commit:{source.commit}"
    if source.folder.is_file():  # without its name, so that it may be renamed
        return f"sha256:{file_hash(source.folder)}"
    return CheckpointFiles(source).fingerprint()
