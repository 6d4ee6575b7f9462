"""Data-parallel LLM and vision-language inference for evaluation and RL rewards."""

from abreast.errors import AbreastError, ReplicaError, RequestError, UsageError
from abreast.fleet import Fleet
from abreast.graders import CodeGrader, EditJudge, Grader, Judge, RewardModel, Score, load_grader
from abreast.model import Chunk, Model, ModelInfo, Request, Sampling, ToolCall
from abreast.rewards import RewardClient, trl_reward, trl_rollout
from abreast.row import Response, Row
from abreast.runs import Run, aevaluate, agrade, compare, evaluate, export, grade

__all__ = [
    "AbreastError",
    "Chunk",
    "CodeGrader",
    "EditJudge",
    "Fleet",
    "Grader",
    "Judge",
    "Model",
    "ModelInfo",
    "ReplicaError",
    "Request",
    "RequestError",
    "Response",
    "RewardClient",
    "RewardModel",
    "Row",
    "Run",
    "Sampling",
    "Score",
    "ToolCall",
    "UsageError",
    "aevaluate",
    "agrade",
    "compare",
    "evaluate",
    "export",
    "grade",
    "load_grader",
    "trl_reward",
    "trl_rollout",
]
