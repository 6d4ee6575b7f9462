"""Finds differences in what the two runs recorded: their settings, requests and weights."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import asdict

from abreast.diff.result import Cause, Finding, SideId
from abreast.diff.sides import SamplePair, SideSample, common_prefix_length
from abreast.model import Sampling
from abreast.plurals import counted
from abreast.row import turn_text
from abreast.runs import Run

_ONLY_WHEN_SAMPLING = ("top_p", "top_k", "min_p")
_NO_EFFECT = ("seed", "logprobs", "prompt_logprobs")  # another seed is chance, and no fault
_ADVICE = "Run both sides with the same settings."


def differing_settings(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    first, second = _settings(a), _settings(b)
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    return {name: (x, y) for name, (x, y) in pairs.items() if x != y and (x or y)}


def differing_requests(pairs: list[SamplePair]) -> Iterator[Finding]:
    """Differences in what was asked, among the samples whose replies differ."""
    diverged = [(a, b) for a, b in pairs if a.text != b.text]
    stages: dict[Cause, Callable[[SideSample, SideSample], tuple[str, SideId | None] | None]]
    stages = {"prompt": _prompt, "sampling": _sampling, "vision": _vision}
    for cause, compare in stages.items():
        found = [(a, difference) for a, b in diverged if (difference := compare(a, b))]
        if found:
            sample, (detail, side) = min(found, key=lambda one: one[0].prompt_tokens or 0)
            samples = counted(len(found), "sample")
            message = f"The sides were not asked the same in {samples}: {detail}."
            yield Finding(
                cause=cause, side=side, evidence=[message], advice=_ADVICE, row=sample.row.id
            )


def differing_weights(a: Run, b: Run) -> str | None:
    """Evidence that the runs loaded different weights, if they recorded any.

    Only fingerprints of one form are compared: a hub commit says nothing about a folder or a GGUF
    file.
    """
    first, second = a.record.basis, b.record.basis
    if first.get("lora") != second.get("lora") and "lora" in first and "lora" in second:
        return "The runs record different LoRA adapters."
    forms = {
        (str(basis.get("weights")).partition(":")[0], basis.get("engine") == "llamacpp")
        for basis in (first, second)
    }
    if len(forms) == 1 and first.get("weights") != second.get("weights"):
        return f"The runs record different weights: {a.record.model} and {b.record.model}."
    return None


def _settings(run: Run) -> dict[str, Any]:
    record = run.record
    settings = record.basis | {
        "model": record.model,
        "grader": record.grader and record.grader.name,
    }
    if record.starts:
        info = record.starts[-1].info
        described = {name: getattr(info, name) for name in ("engine", "dtype", "device", "context")}
        settings |= {name: value for name, value in described.items() if value}
        settings["versions"] = ", ".join(map(" ".join, info.versions.items()))
    return settings


def _changed_side(a_is_plain: bool, b_is_plain: bool) -> SideId | None:
    """The side whose setting is not the default, if only one is."""
    return None if a_is_plain == b_is_plain else "B" if a_is_plain else "A"


def _prompt(a: SideSample, b: SideSample) -> tuple[str, SideId | None] | None:
    x, y = a.row.request, b.row.request
    if x.chat_template_kwargs != y.chat_template_kwargs:
        detail = f"template options {x.chat_template_kwargs} on A, {y.chat_template_kwargs} on B"
        return detail, _changed_side(not x.chat_template_kwargs, not y.chat_template_kwargs)
    first, second = _conversation(a), _conversation(b)
    if first == second:
        return None
    at = max(0, common_prefix_length(first, second) - 10)
    detail = f"row {a.row.id} has {first[at : at + 70]!r} on A, {second[at : at + 70]!r} on B"
    plain = (bool(r.messages) and len(r.messages or ()) == 1 for r in (x, y))
    return detail, _changed_side(*plain)


def _conversation(sample: SideSample) -> str:
    request = sample.row.request
    turns = (f"[{turn['role']}] {turn_text(turn, '<image>')}" for turn in request.messages or ())
    return " ".join(turns) or str(request.prompt)


def _sampling(a: SideSample, b: SideSample) -> tuple[str, SideId | None] | None:
    ignored = {*_NO_EFFECT, *(_ONLY_WHEN_SAMPLING if a.is_greedy and b.is_greedy else ())}
    if min(a, b, key=lambda one: one.sampling.max_tokens).result.finish_reason != "length":
        ignored.add("max_tokens")
    x, y, default = asdict(a.sampling), asdict(b.sampling), asdict(Sampling())
    names = [name for name in x if x[name] != y[name] and name not in ignored]
    if not names:
        return None
    detail = "; ".join(f"{name} is {x[name]!r} on A, {y[name]!r} on B" for name in names)
    return detail, _changed_side(*(all(one[n] == default[n] for n in names) for one in (x, y)))


def _vision(a: SideSample, b: SideSample) -> tuple[str, SideId | None] | None:
    x, y = a.row.request.processor_kwargs, b.row.request.processor_kwargs
    if a.row.image_files != b.row.image_files:
        return f"row {a.row.id} has other images on B than on A", None
    if a.row.image_files and x != y:
        return f"image options {x} on A, {y} on B", _changed_side(not x, not y)
    return None
