import gc
import os

import pytest

# Tests share the cores among many processes, where spinning OpenMP threads would starve the rest.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hide what earlier files left from the garbage collector, which each engine runs at load.

    With every test imported, one collection would take longer than loading a tiny model.
    """
    gc.collect()
    gc.freeze()
