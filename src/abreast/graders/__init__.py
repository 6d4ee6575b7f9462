"""Graders take a row and a response, and give a Score."""

from abreast.graders.grader import Grader, Score
from abreast.graders.registry import GraderSpec, load_grader

__all__ = ["Grader", "GraderSpec", "Score", "load_grader"]
