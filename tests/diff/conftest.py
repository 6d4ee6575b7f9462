from tests.fakes.serving import stage  # noqa: F401
from tests.runs.conftest import in_scratch_folder  # noqa: F401
