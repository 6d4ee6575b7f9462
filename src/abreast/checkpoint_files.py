"""Finds the files of a model and its adapters, and fingerprints them, without importing torch."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from abreast.errors import ReplicaError, UsageError, one_line
from abreast.file_hash import digest, file_hash

ADAPTER_CONFIG = "adapter_config.json"
IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")

_SMALL_FILES = (
    "config.json", ADAPTER_CONFIG, "generation_config.json", *IMAGE_CONFIGS,
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json",
)  # fmt: skip
# Alternatives, of which transformers reads the first that exists.
_VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_MAX_ADAPTERS = 8  # stacked on each other; more means that their configs form a circle


class Source(Struct, frozen=True):
    """One model or adapter: a local folder, or a hub repository at one commit."""

    name: str  # a path or a hub name
    folder: Path
    commit: str | None = None  # None for a local folder

    def first_of(self, *names: str) -> Path | None:
        return next((self.folder / name for name in names if (self.folder / name).is_file()), None)

    def read_json(self, name: str) -> dict[str, Any]:
        """The contents of a JSON file, or {} if there is none."""
        try:
            return dict(json.loads(path.read_bytes())) if (path := self.first_of(name)) else {}
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"cannot read {name} of {self.name}: {error}") from None

    @property
    def has_tokenizer(self) -> bool:
        return self.first_of(*_VOCABULARIES) is not None

    def chat_template(self) -> str | None:
        """The default chat template, from whichever file holds it."""
        if path := self.first_of("chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        saved = self.read_json("chat_template.json") or self.read_json("tokenizer_config.json")
        template = saved.get("chat_template")
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}.get("default")
        return template

    def fetch_small_files(self) -> None:
        """Download a hub model's configs and tokenizer."""
        if self.commit:
            from huggingface_hub import snapshot_download

            names = [*_SMALL_FILES, *_VOCABULARIES, "merges.txt"]
            snapshot_download(self.name, revision=self.commit, allow_patterns=names)

    def weight_files(self) -> list[Path]:
        if self.folder.is_file():  # a GGUF file
            return [self.folder]
        found = [self.first_of(*_WEIGHTS), self.first_of(*_ADAPTER_WEIGHTS)]
        if found[0] and found[0].suffix == ".json":
            shards = self.read_json(found[0].name).get("weight_map", {}).values()
            found += map(self.first_of, sorted(set(shards)))
        return list(filter(None, found)) or sorted(self.folder.glob("*.safetensors"))

    def files(self) -> list[Path]:
        """The files that decide the model's replies. Logs and optimizer states do not."""
        return [*self.small_files(), *self.weight_files()]

    def small_files(self) -> list[Path]:
        """Those of `files` that hold no weights: the configs, the tokenizer and the template."""
        names = [*_SMALL_FILES, *([] if self.first_of("tokenizer.json") else ["merges.txt"])]
        own_code = json.dumps(self.read_json("config.json").get("auto_map"))
        names += sorted({f"{module}.py" for module in re.findall(r'"(\w+)\.', own_code)})
        found = [*map(self.first_of, names), self.first_of(*_VOCABULARIES)]
        found += sorted(self.folder.glob("additional_chat_templates/*.jinja"))
        return list(filter(None, found))

    def stamps(self) -> dict[str, tuple[int, ...]]:
        """What the file system says of each file. Any write or rename changes it."""
        stamps: dict[str, tuple[int, ...]] = {}
        with suppress(OSError, UsageError):  # a file is half written, so the stamps will differ
            for file in self.files():
                stat = file.stat()
                stamps[file.name] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return stamps


class CheckpointFiles(Struct, frozen=True):
    """A base model, and the adapters to merge into it, in order."""

    base: Source
    adapters: tuple[Source, ...] = ()

    def fingerprint(self) -> str:
        """A hash of the files' names and contents, which is the same wherever they are."""
        hashes = []
        for source in (self.base, *self.adapters):
            if not source.weight_files():
                raise UsageError(f"{source.name} holds no weights")
            files = source.files()
            with ThreadPoolExecutor() as threads:
                contents = threads.map(file_hash, files)
                hashes.append(list(zip([file.name for file in files], contents, strict=True)))
        return fingerprint_of(hashes)

    def small_files_hash(self) -> str:
        """A hash of everything but the weights."""
        sources = (self.base, *self.adapters)
        return digest([{f.name: file_hash(f) for f in one.small_files()} for one in sources])

    def chat_template(self) -> str | None:
        """The template of the last adapter that has one, or else the base model's."""
        sources = (*reversed(self.adapters), self.base)
        return next(filter(None, (source.chat_template() for source in sources)), None)

    def notes(self) -> list[str]:
        """What the user should know about files that are not loaded.

        verl's model_merger saves a LoRA run as the untrained weights, with the adapter in a
        subfolder. That is not applied unasked, as the weights may have been merged since.
        """
        inner = self.base.folder / "lora_adapter"
        is_given = any(adapter.folder.resolve() == inner.resolve() for adapter in self.adapters)
        if is_given or not (inner / ADAPTER_CONFIG).is_file():
            return []
        return [
            f"The adapter in the subfolder {inner.name} of {self.base.name} was not applied. If "
            f"verl saved this folder, it is the untrained model without --lora {inner}"
        ]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise ReplicaError at the end of the block if a file was written to during it.

        That replaces any error from the block, which a half-written file would explain.
        """
        sources = (self.base, *self.adapters)
        before = [source.stamps() for source in sources]
        try:
            yield
        finally:
            for source, old in zip(sources, before, strict=True):
                new = source.stamps()
                # A hub model's files appear as they are downloaded.
                names = old.keys() if source.commit else old.keys() | new.keys()
                if changed := sorted(name for name in names if old.get(name) != new.get(name)):
                    raise ReplicaError(
                        f"{changed[0]} of {source.name} changed while it was being loaded; "
                        "wait until the checkpoint is saved, or load a copy"
                    )


def fingerprint_of(hashes: list[list[tuple[str, str]]]) -> str:
    """The fingerprint of files by name and hash, in a list for the model and for each adapter."""
    return "sha256:" + digest(hashes)


def locate(
    model: str, revision: str | None = None, lora: str | None = None, download: bool = True
) -> CheckpointFiles:
    """Find a model's files. If `model` is an adapter, its config names the base model.

    Of a hub model this downloads only the config, and of an adapter all that is needed. Without
    `download` it looks in the cache alone. Raises UsageError if something cannot be found.
    """
    source = _find(model, revision, download, f"the model {model}")
    adapters = [_find(lora, None, download, f"the LoRA adapter {lora}")] if lora else []
    while source.first_of(ADAPTER_CONFIG) and (source.commit or not source.first_of(*_WEIGHTS)):
        adapters.insert(0, source)
        config = source.read_json(ADAPTER_CONFIG)
        remedy = f"give its base model as MODEL, and {source.name} as --lora"
        if not (base := config.get("base_model_name_or_path")) or len(adapters) > _MAX_ADAPTERS:
            raise UsageError(f"{source.name} is an adapter that names no base model: {remedy}")
        try:
            source = _find(base, config.get("revision"), download, f"its base model {base}")
        except UsageError as error:
            raise UsageError(f"{source.name} is an adapter: {remedy}. It {error}") from None
    return CheckpointFiles(source, tuple(adapters))


def _find(name: str, revision: str | None, download: bool, what: str) -> Source:
    if (path := Path(name).expanduser()).exists():
        return Source(str(path), path)
    if name.startswith((".", "/", "~")):
        raise UsageError(f"cannot load {what}: there is no such folder")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def fetch(file: str, revision: str | None) -> Path:
        if download:
            return Path(hf_hub_download(name, file, revision=revision))
        # Even with `local_files_only`, hf_hub_download may contact the hub.
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
        raise LocalEntryNotFoundError(f"its {file} is not in the hub's cache")

    try:
        try:
            folder = fetch(ADAPTER_CONFIG, revision).parent
        except EntryNotFoundError:
            folder = fetch("config.json", revision).parent
        else:
            for file in (*_SMALL_FILES, *_VOCABULARIES, "merges.txt", *_ADAPTER_WEIGHTS):
                with suppress(EntryNotFoundError):
                    fetch(file, folder.name)
    except Exception as error:  # the hub's client and its HTTP library have errors of their own
        raise UsageError(f"cannot load {what}: {one_line(error)}") from error
    return Source(name, folder, commit=folder.name)
