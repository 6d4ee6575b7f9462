"""Chooses the weights for the referee, and loads them."""

import logging
from typing import TYPE_CHECKING, Any

import msgspec

from abreast.engine_settings import EngineSettings
from abreast.errors import AbreastError, UsageError
from abreast.fleet.launch.hub import check_model_name
from abreast.runs import Run

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

log = logging.getLogger(__name__)


def load_referee(
    names: list[str], runs: list[Run], dtype: str, trust_remote_code: bool
) -> "Referee | str":
    """Load the first of `names` that loads, or return the reason why none does.

    A name that a run has recorded is loaded as that run loaded it, with its adapter and revision.
    """
    recorded = {run.record.model: _recorded_settings(run) for run in reversed(runs)}
    reasons = []
    for name in dict.fromkeys(names):
        choice = recorded.get(name, {"model": name})
        # A run folder may be anyone's, so only the command line can allow a model's own code.
        values = choice | {"dtype": dtype, "trust_remote_code": trust_remote_code}
        try:
            return _load(msgspec.convert(values, EngineSettings))
        except (AbreastError, ImportError, msgspec.ValidationError) as error:
            reasons.append(str(error).rstrip("."))
    reason = reasons[0] if reasons else "the runs name no model"
    return f"the referee cannot be loaded: {reason}. Name its weights with --referee"


def _load(settings: EngineSettings) -> "Referee":
    if settings.model.endswith(".gguf"):
        raise UsageError(f"{settings.model} is a GGUF file")
    check_model_name(settings.model)  # quick, and torch takes seconds to import
    log.info("Loading the referee, %s.", settings.model)
    from abreast.engine.referee import Referee

    return Referee(settings)


def _recorded_settings(run: Run) -> dict[str, Any]:
    fleet = run.record.starts[-1].fleet if run.record.starts else {}
    arguments = run.record.basis.get("engine_args", {})
    revision = arguments.get("revision")
    return {
        "model": run.record.model,
        "lora": fleet.get("lora"),
        "revision": revision and str(revision),
        "processor_kwargs": arguments.get("processor_kwargs", {}),
        "ignore_weights": arguments.get("ignore_weights"),
        "today": run.record.starts[-1].info.date if run.record.starts else None,
    }
