"""`environment`: the score that an episode's environment gave it."""

from abreast.graders.grader import Score
from abreast.row import Response, Row


def grade_by_environment(row: Row, response: Response) -> Score:
    """Reads the reward that was recorded when the episode ended, so it runs no code."""
    if response.reward is None:
        return Score(None, reason="no environment's get_reward gave it a score")
    return Score(response.reward)
