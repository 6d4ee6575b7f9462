"""These tests run in the environment that `make test-harnesses` installs."""

import os
from importlib.util import find_spec

import pytest

from tests.peers.harnesses.tools import MODEL

NEEDS = {name: name for name in ("lighteval", "litserve", "lm_eval")} | {"likelihood": "lm_eval"}
collect_ignore = [f"test_{name}.py" for name, package in NEEDS.items() if not find_spec(package)]

# datasets reads the first as it is imported, and would report every load.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def offline():
    """The model is fetched, and then no process that a test starts uses the hub or a GPU."""
    from tests.hub_models import hub_folder

    hub_folder(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}.items():
            patch.setenv(name, value)
        yield
