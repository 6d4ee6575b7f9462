"""Checks that a model exists. A replica would take many seconds to say so, as it imports torch."""

from pathlib import Path

from abreast.errors import UsageError


def check_model_name(model: str) -> None:
    """Raise only if the model is certainly missing. Anything else is left to the engine."""
    if Path(model).exists():
        if not any(Path(model).glob("*config.json")):
            raise UsageError(f"{model} is not a model's folder: it holds no config.json")
        return
    if model.startswith((".", "/")):
        raise UsageError(f"there is no model at {model}: give a model's folder or its hub name")
    from huggingface_hub import constants

    if Path(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"), "snapshots").exists():
        return
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError

    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=5)
    except HFValidationError:
        raise UsageError(f"there is no model {model}: it is no folder, and no hub name") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        if isinstance(error, RepositoryNotFoundError) or status in (401, 403):
            raise UsageError(
                f"there is no model {model}: it is no folder, and the hub answers {status}. "
                "Check the name; a private or gated model needs `hf auth login`"
            ) from None
    except Exception:  # the hub cannot be reached, and the engine will report that
        return
