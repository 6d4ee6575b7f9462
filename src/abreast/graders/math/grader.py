"""The math graders. They find the answer here, and compare formulas in a worker process."""

import re
from functools import partial

from msgspec.structs import replace

from abreast.data.lone_choices import with_verl_choices
from abreast.errors import UsageError
from abreast.graders.answers.boxes import last_box
from abreast.graders.answers.find import find_answer
from abreast.graders.answers.languages import LANGUAGES, words
from abreast.graders.answers.mention import Answer, Source
from abreast.graders.answers.normalize import normalize, strip_markup
from abreast.graders.grader import NO_ANSWER, NO_LABEL, SEVERAL_ANSWERS, GraderCapabilities, Score
from abreast.graders.math.closing_box import closing_integer
from abreast.graders.math.comparison import Comparison
from abreast.graders.math.formula import is_formula, read_formula
from abreast.graders.math.mentions import with_directed_delimiters, with_units_in_boxes
from abreast.graders.math.operands import without_partial_boxes
from abreast.graders.math.reader import MathReader
from abreast.graders.math.spelling import with_symbols
from abreast.graders.math.workers import LimitError, WorkerPool
from abreast.graders.rules import exact, options
from abreast.graders.rules.choice import grade_choice
from abreast.reasoning import strip_end_tokens, strip_reasoning
from abreast.row import LETTERS, Response, Row

# Raise it when a verdict can change, here or in answer extraction, so that runs are graded again.
_RULES_VERSION = 12
_INTEGER = re.compile(r"-?(?:[0-9]{1,30}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,9})")
_ARITHMETIC = re.compile(
    r"[-(\d. ]*[\d)] *(?:[-+*×÷]|\\times|\\cdot|\\div|plus|minus|times|divided by)"  # noqa: RUF001
    r"[-+*×÷/()\d. ]+"  # noqa: RUF001
)
_LIST_OF_ONE = re.compile(r"""\[["']([^"']+)["']\]""")  # some RL sets keep labels as JSON text
_DIGIT = re.compile(r"\d")
_LETTER = re.compile(r"(?:\\text\w*\{)?\(?[A-J]\)?\}?")
# Signs that a reply is in a language that writes 1.000 for a thousand.
_DECIMAL_COMMA = [one for one in LANGUAGES.values() if one.decimal_comma]
_DECIMAL_COMMA_SIGNS = [
    *words("answer", _DECIMAL_COMMA),
    *(f" {verb} " for verb in words("verb", _DECIMAL_COMMA)),
    " €",
]
_MAX_ANSWER_CHARS = 4000
_DEEP_BRACKETS = re.compile(r"[(\[{]{20}")
_NUMBER_READER = MathReader()


class MathGrader:
    """Scores 1 if the answer is mathematically equal to a label.

    `strict` follows slime: only the last box counts, wherever it is, and nothing is rounded.
    `seconds` is the processor time that one comparison may take.
    """

    def __init__(self, *, strict: bool = False, seconds: float = 5) -> None:
        self.name = "math-strict" if strict else "math"
        library = _math_verify_version(self.name)
        self.fingerprint = f"{self.name}/{_RULES_VERSION}/math-verify {library}"
        self._strict, self._seconds = strict, seconds
        self._workers = WorkerPool("abreast.graders.math.symbolic", seconds)
        self.slots = self._workers.size
        start = partial(self._workers.call, "evaluate", "1")  # any call starts the workers
        self.capabilities = GraderCapabilities(start=start, uses_choices=True, takes_values=True)

    async def grade(self, row: Row, response: Response) -> Score:
        row = with_verl_choices(row, takes_values=True)
        if not options.asks_for_option(row):
            return await self._grade_value(row, response)
        if self._strict:  # a text that is itself a letter would let one box fit two options
            letters = set(LETTERS[: len(row.choices)])
            texts = [text for text in options.option_texts(row) if text not in letters]
            return await self._grade_value(replace(row, label=(*row.labels, *texts)), response)
        return options.grade_if_lettered(row, response) or await self._grade_option(row, response)

    async def aclose(self) -> None:
        self._workers.close()

    async def _grade_option(self, row: Row, response: Response) -> Score:
        """Compare the answer with the right option's value.

        `choice` decides where that cannot: for an option with words, and if another has the same
        value, as "20% increase" and "20% decrease" do.
        """
        right, wrong = (options.option_texts(row, is_right) for is_right in (True, False))
        own = await self._grade_value(options.as_open_question(row, right or row.labels), response)
        if not own.value and own is not NO_ANSWER and right and all(map(_is_value, right)):
            return own
        other = await self._grade_value(options.as_open_question(row, wrong), response)
        is_decided = bool(own.value) != bool(other.value)
        return own if is_decided else grade_choice(row, response)

    async def _grade_value(self, row: Row, response: Response) -> Score:
        labels = [last_box(label) or label for label in row.labels]
        if not labels:
            return NO_LABEL
        try:
            if self._strict:
                return await self._grade_strictly(labels, last_box(strip_end_tokens(response.text)))
            return await self._grade(row, response, labels)
        except LimitError:
            reason = f"comparing took over {self._seconds:g} s or too much memory"
            return Score(None, last_box(response.text), reason)

    async def _grade(self, row: Row, response: Response, labels: list[str]) -> Score:
        text = normalize(strip_reasoning(response.text, response.cut))
        if not all(map(_INTEGER.fullmatch, labels)):
            labels = list(map(_label_formula, labels))
            return await self._grade_any(row, response, _as_math(text), labels)
        if given := closing_integer(text):
            return _score_integer(given, labels)
        answer = find_answer(_as_math(text), _NUMBER_READER, response.cut)
        if answer is None or _is_unsolved(answer):
            return NO_ANSWER
        if len(answer.values) == 1 and _INTEGER.fullmatch(answer.values[0]):
            return _score_integer(answer.values[0], labels)
        return await _score(answer, self._comparison(labels, text), labels)

    async def _grade_any(self, row: Row, response: Response, text: str, labels: list[str]) -> Score:
        if max(map(len, labels)) > _MAX_ANSWER_CHARS:
            return Score(None, reason=f"the label has over {_MAX_ANSWER_CHARS:,} characters")
        for grade_as_written in (_grade_letter, _grade_word):
            if (score := grade_as_written(row, response, labels)) is not None:
                return score
        comparison, written = self._comparison(labels, text), "".join(labels)
        takes_list = comparison.takes_list and "[" not in written
        answer = find_answer(text, MathReader(takes_list, not _DIGIT.search(written)), response.cut)
        if answer is None or (comparison.takes_integer and _is_unsolved(answer)):
            return NO_ANSWER
        return await _score(answer, comparison, labels)

    def _comparison(self, labels: list[str], text: str) -> Comparison:
        ending = text[-200:].lower()
        return Comparison(self._workers, labels, any(w in ending for w in _DECIMAL_COMMA_SIGNS))

    async def _grade_strictly(self, labels: list[str], box: str | None) -> Score:
        if not box:
            return NO_ANSWER
        is_right, canonical = await self._workers.call("compare_strictly", labels, box)
        return Score(float(is_right), box, canonical=canonical)


def _grade_letter(row: Row, response: Response, labels: list[str]) -> Score | None:
    """The verdict of `choice`, if the labels are letters and the reply gives one."""
    if not all(map(_LETTER.fullmatch, labels)):
        return None
    lettered = replace(row, label=tuple(re.sub("[^A-J]", "", label) for label in labels))
    score = grade_choice(lettered, response)
    return None if score is NO_ANSWER else score


def _grade_word(row: Row, response: Response, labels: list[str]) -> Score | None:
    """The verdict of `exact` for a label in words, if the reply gives that or another word.

    The math reader passes over plain words, and so would miss a correction or a second guess.
    """
    if not any(map(_is_words, labels)):
        return None
    score = exact.grade_text(row, response)
    return score if score.value or exact.gives_other_word(row, response) else None


def _as_math(text: str) -> str:
    return with_units_in_boxes(without_partial_boxes(with_directed_delimiters(with_symbols(text))))


def _score_integer(given: str, labels: list[str]) -> Score:
    value = _integer(given)
    return Score(float(value in map(_integer, labels)), given, canonical=str(value))


def _integer(text: str) -> int:
    return int(text.replace(",", ""))


async def _score(answer: Answer, comparison: Comparison, labels: list[str]) -> Score:
    written = "".join(answer.parts or answer.values)
    if len(written) > _MAX_ANSWER_CHARS or _DEEP_BRACKETS.search(written):
        return Score(0.0, reason="the answer is too long or too deeply nested", unparsed=True)
    if (verdict := await comparison.verdict(_of_the_labels_kind(answer, labels))) is None:
        return SEVERAL_ANSWERS
    is_right, found, canonical = verdict
    return Score(float(is_right), found, canonical=canonical)


def _label_formula(label: str) -> str:
    """The label or, if it is a sentence such as "She pays $18.", the formula in it."""
    if listed := _LIST_OF_ONE.fullmatch(label):
        label = listed[1].replace("\\\\", "\\")
    text = strip_markup(with_symbols(normalize(label)))
    if is_formula(text.replace("\n", " ")) or not re.search(r"[a-z] |\$", text):
        return text
    found = find_answer(with_directed_delimiters(text), MathReader())
    return ", ".join(found.parts or found.values) if found else text


def _is_value(option: str) -> bool:
    return not _is_words(option) and is_formula(read_formula(option).latex)


def _is_words(label: str) -> bool:
    return not re.search(r"\d", label) and bool(re.search(r"(?<![\\\w])[^\W\d]{2}", label))


def _is_unsolved(answer: Answer) -> bool:
    """Outside a box, arithmetic is no whole number, or repeating "what is 3 - 8" would be right."""
    is_alone = answer.source is not Source.BOX and len(answer.values) == 1
    return is_alone and _ARITHMETIC.fullmatch(answer.values[0][:200]) is not None


def _of_the_labels_kind(answer: Answer, labels: list[str]) -> Answer:
    """A reply may give an option's letter beside its value. Only what the label has counts."""
    letters = tuple(value for value in answer.values if _LETTER.fullmatch(value))
    if len(letters) != 1 or len(answer.values) != 2:
        return answer
    others = tuple(value for value in answer.values if value not in letters)
    return replace(answer, values=letters if all(map(_LETTER.fullmatch, labels)) else others)


def _math_verify_version(grader: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        installed = version("math-verify")
    except PackageNotFoundError:
        raise UsageError(f"the {grader} grader needs `pip install math-verify`") from None
    # lighteval's pins bring 0.5.2, with which equal answers would count as wrong.
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < (0, 8):
        raise UsageError(
            f"the {grader} grader needs math-verify 0.8 or later, not {installed}: "
            "use an environment without lighteval, which pins it"
        )
    return installed
