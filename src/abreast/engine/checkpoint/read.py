"""Loads a model with its tokenizer and processor, and names the cause when that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import transformers

from abreast.checkpoint_files import CheckpointFiles, locate
from abreast.engine.checkpoint.chat_template import ChatTemplate
from abreast.engine.checkpoint.config import (
    context_of,
    load_config,
    naming_unknown_rope,
    reset_dynamic_rope,
)
from abreast.engine.checkpoint.findings import Findings
from abreast.engine.checkpoint.lora import merge_lora
from abreast.engine.checkpoint.reward_head import is_reward_model
from abreast.engine.checkpoint.stops import find_stops
from abreast.engine.checkpoint.tokenizer import Preprocessors
from abreast.engine.checkpoint.weights import (
    check_not_diverged,
    copy_mapped_weights,
    load_model,
    reads_images,
)
from abreast.engine.device import choose_device
from abreast.engine.vocabulary import Vocabulary
from abreast.engine_settings import EngineSettings
from abreast.errors import UsageError, one_line


@dataclass(frozen=True)
class Checkpoint:
    """A transformers model, ready for inference. Nothing in it depends on its files any more."""

    model: Any
    tokenizer: Any
    processor: Any  # None for a model that reads only text
    template: ChatTemplate
    eos: frozenset[int]  # the tokens that end a reply
    stop_texts: tuple[str, ...]  # the template's end of turn, if that is not one token
    vocabulary: Vocabulary
    fingerprint: str  # of the files that were loaded
    small_files_hash: str  # of those among them that hold no weights
    findings: Findings

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def context(self) -> int:
        """The most tokens that a sequence may have, unless the user asks for another limit."""
        return context_of(self.text_config)[0]

    @property
    def longest_context(self) -> int:
        """The highest limit that the user may ask for."""
        return context_of(self.text_config)[1]

    @property
    def vocabulary_size(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a reward model's outputs. Empty for a model that generates."""
        config = self.model.config
        names = (str(config.id2label[index]) for index in range(config.num_labels))
        return tuple(names) if is_reward_model(config) else ()

    @property
    def has_mrope(self) -> bool:
        """Whether rotary positions have three axes: time, height and width."""
        return hasattr(self.model.base_model, "get_rope_index")


def load_checkpoint(settings: EngineSettings) -> Checkpoint:
    """Load the model onto its device, with its adapters merged.

    Raises UsageError if it cannot be loaded rightly, and ReplicaError if its files change.
    """
    transformers.logging.disable_progress_bar()
    files = locate(settings.model, settings.revision, settings.lora)
    with files.unchanged(), _usage_errors(f"the model {settings.model}"):
        return _load(files, settings, files.fingerprint)


def read_update(settings: EngineSettings, live: Checkpoint, fingerprint: str | None) -> Checkpoint:
    """A checkpoint whose weights are to replace `live`'s. They stay on the host, memory-mapped.

    A tokenizer takes long to load, so the result shares `live`'s if the files are the same.
    """
    files = locate(settings.model, settings.revision, settings.lora)

    def find_fingerprint() -> str:
        return fingerprint or files.fingerprint()

    with files.unchanged(), _usage_errors(f"the model {settings.model}"):
        if files.small_files_hash() != live.small_files_hash:
            return _load(files, settings, find_fingerprint, on_host=True)
        config = load_config(files, settings.trust_remote_code, Findings())
        model = _load_weights(files, config, settings, Findings(), on_host=True)
        return replace(live, model=model, fingerprint=find_fingerprint())


def load_tokenizer(files: CheckpointFiles, trust_remote_code: bool) -> Any:
    """The tokenizer and chat template that `load_checkpoint` gives, without the weights."""
    with _usage_errors(f"the tokenizer of {files.base.name}"):
        config = load_config(files, trust_remote_code, Findings())
        return Preprocessors(files, config, trust_remote_code, Findings()).tokenizer


def _load(
    files: CheckpointFiles,
    settings: EngineSettings,
    find_fingerprint: Callable[[], str],
    on_host: bool = False,
) -> Checkpoint:
    findings = Findings(files.notes())
    config = load_config(files, settings.trust_remote_code, findings)
    loaded = Preprocessors(
        files, config, settings.trust_remote_code, findings, reads_images(config)
    )
    tokenizer, processor = loaded.tokenizer, loaded.processor
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"the builtin engine needs a tokenizer.json, which {files.base.name} lacks"
        )
    backend = tokenizer.backend_tokenizer
    backend.no_padding()  # trainers save these settings with the tokenizer
    backend.no_truncation()

    model = _load_weights(files, config, settings, findings, on_host)
    template = ChatTemplate(settings.model, tokenizer, processor, settings.today or date.today())
    if not template.knows_developer:
        findings.corrections["developer_role"] = "sent as system"
    eos, stop_texts = frozenset[int](), tuple[str, ...]()
    if not is_reward_model(config):
        eos, stop_texts = find_stops(model, loaded, template, files.adapters, findings)
    vocabulary, hashes = Vocabulary(backend), (find_fingerprint(), files.small_files_hash())
    if vocabulary.kept_markers:
        findings.corrections["reasoning_markers"] = "kept in the text"
    return Checkpoint(
        model, tokenizer, processor, template, eos, stop_texts, vocabulary, *hashes, findings
    )


def _load_weights(
    files: CheckpointFiles, config: Any, settings: EngineSettings, findings: Findings, on_host: bool
) -> Any:
    with naming_unknown_rope(config):
        model = load_model(files.base, config, settings, findings, on_host)
    check_not_diverged(model, files.base.name)
    for adapter in files.adapters:
        with _usage_errors(f"the LoRA adapter {adapter.name}"):
            model = merge_lora(model, adapter, choose_device(settings), findings)
        check_not_diverged(model, adapter.name)
    model.eval().requires_grad_(False)
    if not on_host:
        copy_mapped_weights(model)
    reset_dynamic_rope(model)
    return model


@contextmanager
def _usage_errors(what: str) -> Iterator[None]:
    """Turn any failure to load `what` into a UsageError."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each library that reads a file has errors of its own
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{what} comes with its own code, which runs only with --trust-remote-code"
            ) from error
        raise UsageError(f"cannot load {what}: {one_line(error)}") from error
