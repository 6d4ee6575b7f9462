"""Makes a fleet's own copy of new weights: a whole checkpoint, on which a replica can start."""

import logging
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from abreast.checkpoint_files import (
    ADAPTER_CONFIG,
    IMAGE_CONFIGS,
    CheckpointFiles,
    Source,
    fingerprint_of,
)
from abreast.errors import ReplicaError, UsageError
from abreast.file_hash import Span, joined_hash
from abreast.fleet.launch.checkpoint import find_files
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.fingerprint import CopyFingerprint
from abreast.fleet.state.weights import Weights
from abreast.fleet.updates.headers import check_safetensors
from abreast.fleet.updates.shards import Part, plan_copy

_Files = list[tuple[str, list[Span]]]  # each file's name, and where its bytes are

_warn_once = cache(logging.getLogger(__name__).warning)


def take_snapshot(
    source: object,
    folder: Path,
    version: int | str,
    settings: FleetSettings,
    now: Weights | None,
    spare: Path | None,
) -> Weights:
    """Copy a folder's files, or write a model's tensors, into the empty `folder`.

    `settings` and `now` say which model the fleet has. It supplies a config or a tokenizer that
    the source lacks. `spare` is an earlier copy, whose files may be written over. Raises
    UsageError.
    """
    copy, create = Source(str(folder), folder), partial(_create, spare)
    name = (
        os.path.normpath(os.path.expanduser(source))
        if isinstance(source, str | os.PathLike)
        else None
    )
    try:
        if name:  # an attached server hashes the copy itself, and must find the source's files
            weights = _copy_checkpoint(Source(name, Path(name)), folder, create, not settings.url)
        else:
            from abreast.trainer_weights import save_weights  # it imports torch

            save_weights(source, folder, create)
            weights = _whole(copy.weight_files())
        if not (_is_adapter(copy) or settings.url):
            _complete(copy, settings, now)
        files = [*_whole(copy.small_files()), *weights]
    except OSError as error:
        raise UsageError(
            f"cannot copy the weights to {folder.parent}: {error}. TMPDIR chooses that place"
        ) from None
    if not name:
        _check_config(source, folder)
    fingerprint = CopyFingerprint(copy, partial(_fingerprint, files))
    return Weights(folder, fingerprint, version, name, *_adapter_and_base(copy, settings))


def size_of(source: object) -> int | None:
    """About how many bytes a copy will take. None if that cannot be known before it is made."""
    if isinstance(source, str | os.PathLike):
        files = Path(os.path.expanduser(source)).glob("*.safetensors")
        with suppress(OSError):  # copying will say what is wrong
            return sum(file.stat().st_size for file in files)
        return None
    from abreast.trainer_weights import weights_size  # it imports torch

    return weights_size(source)


def settings_after_update(settings: FleetSettings, folder: str) -> FleetSettings:
    """The settings by which a run would know a fleet's model, after an update from this folder."""
    source = Source(folder, Path(folder))
    fingerprint = CopyFingerprint(source, CheckpointFiles(source).fingerprint)
    weights = Weights(source.folder, fingerprint, 0, folder, *_adapter_and_base(source, settings))
    return weights.as_given(settings)


def _is_adapter(source: Source) -> bool:
    return all(file.name.startswith("adapter_") for file in source.weight_files())


def _adapter_and_base(source: Source, settings: FleetSettings) -> tuple[bool, str | None]:
    """`Weights.is_adapter` and `Weights.base`."""
    return (True, _model_under_adapter(source, settings)) if _is_adapter(source) else (False, None)


def _check_config(source: object, folder: Path) -> None:
    """Warn if a model's config differs from the fleet's.

    It is not refused, because a trainer may set entries that matter only to training.
    """
    from abreast.trainer_weights import config_change

    if change := config_change(source, folder):
        _warn_once(
            f"the trainer's model has {change}. The fleet takes only its weights, so its replies "
            "may differ from the trainer's: start the fleet on a folder with the trainer's config"
        )


def _create(spare: Path | None, file: Path, size: int) -> None:
    """Make a file of this size, out of the spare copy's file of the same name if there is one.

    Its pages are already in memory, so it is faster to write and to load than a new file.
    """
    file.parent.mkdir(exist_ok=True)
    if spare and (spare / file.name).is_file():
        (spare / file.name).rename(file)
    with file.open("ab") as opened:
        opened.truncate(size)


def _copy_checkpoint(
    source: Source, folder: Path, create: Callable[[Path, int], None], may_split: bool
) -> _Files:
    """Copy a checkpoint's files. Returns where the bytes of its weight files are in the copy."""
    if not source.folder.is_dir():
        raise UsageError(f"there is no folder {source.name}")
    try:
        with CheckpointFiles(source).unchanged(), ThreadPoolExecutor() as threads:
            check_safetensors(source)
            parts = plan_copy(source, folder, may_split)
            for part in parts:
                create(part.path, part.size)
            _require_room([part.path for part in parts], folder)
            list(threads.map(Part.write, sorted(parts, key=lambda part: -part.size)))
            return [
                (file.name, [part.copied for part in parts if part.origin.path == file])
                for file in source.weight_files()
            ]
    except ReplicaError as changed:
        raise UsageError(str(changed)) from None


def _require_room(files: list[Path], folder: Path) -> None:
    """Check for the blocks that the files still lack, so as not to fill the disk in vain."""
    stats = [file.stat() for file in files]
    if (
        sum(max(0, one.st_size - 512 * one.st_blocks) for one in stats)
        > shutil.disk_usage(folder).free
    ):
        raise OSError(f"it lacks room for {sum(one.st_size for one in stats) / 1e9:.1f} GB")


def _whole(files: list[Path]) -> _Files:
    return [(file.name, [Span.whole(file)]) for file in files]


def _fingerprint(files: _Files) -> str:
    with ThreadPoolExecutor() as threads:
        hashes = threads.map(joined_hash, (spans for _, spans in files))
        return fingerprint_of([list(zip((name for name, _ in files), hashes, strict=True))])


def _complete(copy: Source, settings: FleetSettings, now: Weights | None) -> None:
    """Add the fleet's own config, tokenizer or image processor, if the copy lacks them."""
    is_whole = copy.has_tokenizer and copy.first_of("config.json")
    if is_whole and (
        copy.first_of(*IMAGE_CONFIGS) or "vision_config" not in copy.read_json("config.json")
    ):
        return
    for source in reversed(_current_files(settings, now)):
        for file in source.small_files():
            target = copy.folder / file.relative_to(source.folder)
            if file.name != ADAPTER_CONFIG and not target.exists():
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
    if not (copy.has_tokenizer and copy.first_of("config.json")):
        raise UsageError(
            f"the config.json and tokenizer of {settings.model} are not on this machine, or no "
            "longer: update from a folder that has them"
        )


def _current_files(settings: FleetSettings, now: Weights | None) -> list[Source]:
    if now:
        settings = now.applied_to(settings, str(now.folder))
    if (files := find_files(settings, download=True)) is None:
        return []
    if not files.base.has_tokenizer:  # on Ray, only the nodes have fetched it
        files.base.fetch_small_files()
    return [files.base, *files.adapters]


def _model_under_adapter(adapter: Source, settings: FleetSettings) -> str | None:
    """The model for a new adapter, if the adapter's folder could be a fleet's MODEL by itself.

    That is so if its config names the fleet's model, or if the fleet's model is another adapter.
    """
    files = None if settings.url or settings.lora else find_files(settings)
    if not (files and files.adapters):
        config = adapter.read_json(ADAPTER_CONFIG)
        has_revision = config.get("revision") or settings.engine_options().get("revision")
        names_model = config.get("base_model_name_or_path") == settings.model
        return settings.model if names_model and not has_revision else None
    parent = (files.base, *files.adapters)[-2]
    return parent.name if settings.ray else str(parent.folder)
