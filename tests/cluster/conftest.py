import os

from tests.cluster.nodes import RAY_VARIABLES
from tests.fakes.serving import stage  # noqa: F401

os.environ.update(RAY_VARIABLES)  # Ray reads them as it is imported
