"""Data layouts: which columns of a record hold the prompt, the answer, the choices and so on.

A layout that only has its own names for columns needs those names added to roles.py. One that
has its own structure gets a module with a `Layout` subclass, listed in `LAYOUTS`. Two layouts do
more than fill roles, and rows.py calls them itself: openai_batch.py and edit_pairs.py.
"""

from functools import lru_cache

from abreast.data.columns import keys_by_folded_name
from abreast.data.layouts.agieval import AGIEval
from abreast.data.layouts.base import Layout
from abreast.data.layouts.bfcl import BFCL
from abreast.data.layouts.gpqa import GPQA
from abreast.data.layouts.hellaswag import HellaSwag
from abreast.data.layouts.livecodebench import LiveCodeBench
from abreast.data.layouts.mathvista import MathVista
from abreast.data.layouts.mmmu import MMMU
from abreast.data.layouts.mt_bench import MTBench
from abreast.data.layouts.verl import VerlTable
from abreast.data.layouts.vlmevalkit import VLMEvalKit

LAYOUTS: tuple[type[Layout], ...] = (
    BFCL, GPQA, HellaSwag, LiveCodeBench, MathVista, MMMU, MTBench, VLMEvalKit, AGIEval, VerlTable,
)  # fmt: skip


@lru_cache(maxsize=256)
def find_layout(columns: tuple[str, ...]) -> type[Layout] | None:
    """The first layout that these columns match."""
    names = set(keys_by_folded_name(columns))
    return next((layout for layout in LAYOUTS if layout.matches(names)), None)
