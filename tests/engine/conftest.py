from functools import cache

import pytest
import torch

from tests.engine import tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a tiny model, by its name."""
    return cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp(name)))
