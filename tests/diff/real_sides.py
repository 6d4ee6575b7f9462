"""Runs of the real small models, sound and faulty. Each model is loaded once."""

from abreast import Fleet
from abreast.diff.live import PROBES
from tests.diff import planted
from tests.diff.planted import Tampered
from tests.engine.driving import running
from tests.hub_models import hub_folder
from tests.peers.test_engines import ENGINES

LM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"rows": planted.text_rows(), "max_tokens": 48}
MIXED = {
    "rows": planted.image_rows() + planted.text_rows(4),
    "max_tokens": 32,
    "processor_kwargs": {"do_image_splitting": False},
}


async def make_text_runs(folder):
    faults = {
        "float32": None,
        "doubled-bos": planted.doubled_bos,
        "system-prompt": planted.other_system_prompt,
        "penalty": planted.hidden(repetition_penalty=1.1),
        "temperature": planted.hidden(temperature=0.7),
    }
    await _make(folder, faults, TEXT, lambda: _engine(LM))
    await _make(folder, {"bfloat16": None}, TEXT, lambda: _engine(LM, dtype="bfloat16"))
    noisy = planted.perturbed(0.05)
    await _make(folder, {"weights": None}, TEXT, lambda: _changed(LM, folder / "noisy", noisy))


async def make_image_runs(folder):
    faults = {"vlm-float32": None, "vlm-shrunken": planted.shrunken_image}
    await _make(folder, faults, MIXED, lambda: _engine(VLM))
    blind = planted.zeroed("modality_projection")
    await _make(
        folder, {"vlm-dropped": None}, MIXED, lambda: _changed(VLM, folder / "blind", blind)
    )
    await _make(folder, {"vlm-bfloat16": None}, MIXED, lambda: _engine(VLM, dtype="bfloat16"))


async def make_peer_run(folder, engine):
    settings = ENGINES[engine] | {"engine": engine, "max_context": 256}
    await _make(folder, {engine: None}, TEXT, lambda: Fleet(**settings))


def _engine(model, **settings):
    return running(model, threads=2, **settings)


def _changed(name, folder, change):
    return _engine(planted.copy_with(hub_folder(name), folder, change))


async def _make(folder, faults, data, start):
    if missing := [name for name in faults if not (folder / name / PROBES).exists()]:
        async with start() as model:
            for name in missing:
                await planted.run(Tampered(model, faults[name]), folder=folder / name, **data)
