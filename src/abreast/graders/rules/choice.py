"""`choice`: the response picks the right option, or all the right options."""

from abreast.data.lone_choices import with_verl_choices
from abreast.graders.answers.find import find_answer
from abreast.graders.answers.mention import Answer, Link
from abreast.graders.answers.normalize import normalize, without_latex_styles
from abreast.graders.grader import NO_ANSWER, SEVERAL_ANSWERS, Score
from abreast.graders.rules.choice_reader import ChoiceReader
from abreast.graders.rules.letters import USUAL_LETTERS, Options, label_letters
from abreast.graders.rules.likelihood import grade_likelihoods
from abreast.reasoning import strip_reasoning
from abreast.row import LETTERS, Response, Row


def grade_choice(row: Row, response: Response) -> Score:
    if response.option_logprobs:
        return grade_likelihoods(row, response)
    row = with_verl_choices(row)
    letters = LETTERS[: len(row.choices)] or USUAL_LETTERS
    labels = [label_letters(label, letters) for label in row.labels]
    if None in labels:
        return Score(None, reason=f"the label is not one or more letters from A to {letters[-1]}")
    if (answer := find_pick(response, Options(letters, row.choices))) is None:
        return NO_ANSWER
    picked = "".join(sorted(answer.values))
    if len(picked) > 1 and (answer.link > Link.AND or all(len(x or "") == 1 for x in labels)):
        return SEVERAL_ANSWERS
    return Score(float(picked in labels), picked)


def find_pick(response: Response, options: Options) -> Answer | None:
    text = without_latex_styles(normalize(strip_reasoning(response.text, response.cut)))
    return find_answer(text, ChoiceReader(options), response.cut)
