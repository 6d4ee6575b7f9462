"""Evaluation: rows go through a Model and a Grader into a run folder."""

from abreast.runs.api import aevaluate, agrade, evaluate, grade
from abreast.runs.comparison.compare import compare
from abreast.runs.exporting.export import export
from abreast.runs.folder.run import Run

__all__ = ["Run", "aevaluate", "agrade", "compare", "evaluate", "export", "grade"]
