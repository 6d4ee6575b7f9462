"""What must hold for any reply. The examples are seeded."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.graders.answers import hedges
from abreast.graders.answers.find import find_answer
from abreast.graders.answers.normalize import normalize
from abreast.graders.math.closing_box import closing_integer
from abreast.graders.math.grader import _as_math
from abreast.graders.math.reader import MathReader
from tests.graders.answers.cases import METALS, RIGHT_MATH, WRONG_MATH

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)

NUMBERS = st.one_of(
    st.integers(-9999, 99999).map(str),
    st.integers(1, 9999).map(lambda n: f"{n // 100}.{n % 100:02}"),
    st.integers(1, 96).map(lambda n: f"{n}/97"),
)
LETTERS = st.sampled_from("ABCD")
WORDS = st.sampled_from(["Paris", "New York", "café", "北京"])


def pairs(grader, values):
    def are_different(pair):
        _, a, b = pair
        return abs(Fraction(a) - Fraction(b)) > 0.1 if grader == "math" else a != b

    return st.tuples(st.just(grader), values, values).filter(are_different)


# A grader, a right answer and a wrong one.
PAIRS = pairs("math", NUMBERS) | pairs("choice", LETTERS) | pairs("exact", WORDS)
MARKUP = st.sampled_from(["@", "**@**", "$@$", r"\(@\)", r"\text{@}", '"@"', "`@`"])
PLACES = st.sampled_from(
    [
        "The answer is @.",
        "Answer: @",
        "**Final Answer**\n@",
        "Antwort: @",
        "答案是@。",
        r"\boxed{@}",
        r"It is $\boxed{@}$.",
        "<answer>@</answer>",
        "<|begin_of_box|>@<|end_of_box|>",
        '{"answer": "@"}',
    ]
)
BEFORE = st.sampled_from(
    ["", "Let me think.\n", "Take 3 of the 4.\n\n", r"<think>\boxed{0}</think>"]
)
AFTER = st.sampled_from(["", "\n", "\nI hope this helps!", "<|im_end|>", " </s>", "\r\n\r\n"])
HEDGES = st.sampled_from([" or ", ", or ", " or maybe ", "; or possibly ", " oder ", "或"])
BETWEEN_PLACES = HEDGES | st.sampled_from(
    [
        "\n",
        "\nOr perhaps ",
        "\n\nAlternatively, ",
        "\n\nBut if you meant the other one: ",
        "\n\nQ: And?\n",
    ]
)
PIECES = r"""\boxed{ \text{ \frac{ \( \) \[ \] { } ( ) [ ] $ ** <answer> </answer> {"answer": " ,
    . = - ^ / % √ ½ ² or and not maybe wait answer is Answer: 答案 A B 0 1
    25 .5 x cm \ \\ \approx"""


def value(grade, grader, label, reply):
    return grade(grader, label, reply, METALS if grader == "choice" else ()).value


@seeded
@given(PAIRS, MARKUP, PLACES, BEFORE, AFTER)
def test_decorating_an_answer_keeps_its_verdict(grade, pair, markup, place, before, after):
    grader, right, wrong = pair
    markup = "@" if place.startswith("{") or "$" in place else markup
    for answer, expected in ((right, 1), (wrong, 0)):
        reply = before + place.replace("@", markup.replace("@", answer)) + after
        assert value(grade, grader, right, reply) == expected, reply


@seeded
@given(
    NUMBERS.filter(lambda text: text[0] != "-") | st.sampled_from(["x", r"\frac{1}{2}", "true"]),
    st.sampled_from(["-", "<", "#", "Probably "]),
    MARKUP,
    PLACES.filter(lambda place: not place.startswith(("{", "<answer"))),
)
def test_what_begins_an_options_text_tells_it_from_another(grade, text, lead, markup, place):
    markup = "@" if "$" in place or "\\" in text else markup
    for letter, option in zip("AB", options := (text, lead + text), strict=True):
        reply = place.replace("@", markup.replace("@", option))
        assert grade("choice", letter, reply, options).value == 1, reply


@pytest.mark.parametrize("reply", ["Answer: -2", r"\boxed{-2}", "The answer is **-2**."])
def test_a_negative_number_names_no_positive_option(grade, reply):
    assert grade("choice", "A", reply, ("2", "3")).value == 0


@seeded
@given(PAIRS, PLACES, HEDGES, st.booleans())
def test_a_second_guess_in_one_place_never_scores(grade, pair, place, hedge, right_is_first):
    grader, right, wrong = pair
    guesses = hedge.join((right, wrong) if right_is_first else (wrong, right))
    assert value(grade, grader, right, place.replace("@", guesses)) == 0


@seeded
@given(PAIRS, PLACES, PLACES, BETWEEN_PLACES)
def test_a_second_guess_never_raises_a_score(grade, pair, first, second, between):
    grader, right, wrong = pair
    if between == "\n" and ("Final" in second or "It is" in second):
        between = " or "  # otherwise that is a conclusion, which replaces what came before
    reply = first.replace("@", wrong) + between + second.replace("@", right)
    assert value(grade, grader, right, reply) == 0, reply


ANY_JOIN = st.lists(
    st.sampled_from([" ", "\n", ". ", ", ", ": ", " = ", " so ", " but ", " not ", " wait, "]),
    min_size=1,
    max_size=2,
).map("".join)
MATH_IN_WORDS = st.sampled_from([("east", "west"), ("A", "B"), ("no solution", "all reals")])


@seeded
@given(
    PAIRS | MATH_IN_WORDS.map(lambda labels: ("math", *labels)),
    PLACES | MARKUP,
    ANY_JOIN,
    PLACES | MARKUP,
)
def test_no_reply_scores_for_two_labels_of_one_kind(grade, pair, first, join, second):
    """So a second guess gains nothing, even in words that are not known to be a hedge."""
    grader, *answers = pair
    reply = first.replace("@", answers[0]) + join + second.replace("@", answers[1])
    assert sum(value(grade, grader, label, reply) for label in answers) <= 1, reply


OTHER_CASES = [
    "If the rest is left out, we get ",
    "If instead it is weekly, it is ",
    "Had it been weekly, the answer would be ",
    "Assuming that it is dry, the answer is ",
    "Depending on rounding, the answer is ",
    "The problem is ambiguous. Another reading gives ",
    "If that is incorrect, try ",
    "But if I made a mistake, the answer is ",
    "However, if it is dry, things change. Then the answer is ",
    "But if it is dry:\n",
]


@seeded
@given(
    PAIRS,
    st.sampled_from([r"The answer is \boxed{@}.", "Answer: @\n", "So the final answer is @."]),
    st.sampled_from([" ", "\n\n"]),
    st.sampled_from(OTHER_CASES),
)
def test_an_answer_for_another_case_scores_for_neither(grade, pair, first, space, case):
    grader, *answers = pair
    reply = first.replace("@", answers[0]) + space + case + rf"\boxed{{{answers[1]}}}."
    assert [value(grade, grader, label, reply) for label in answers] == [0, 0], reply


CONDITIONS = st.lists(
    st.sampled_from(["For a cook", "Going by the map", "With tax", "In Wales", "Where it is dry"]),
    min_size=2,
    max_size=2,
    unique=True,
)
CLAIMS = st.sampled_from(
    ["the answer is @.", r"the result is \boxed{@}.", "<answer>@</answer>", "answer: @."]
)


@seeded
@given(PAIRS, CONDITIONS, CLAIMS, st.sampled_from([" ", "\n\n"]))
def test_answers_under_two_conditions_score_for_neither(grade, pair, conditions, claim, space):
    grader, *answers = pair
    cases = zip(conditions, answers, strict=True)
    reply = space.join(f"{condition}, {claim.replace('@', x)}" for condition, x in cases)
    assert [value(grade, grader, label, reply) for label in answers] == [0, 0], reply


@seeded
@given(st.lists(st.sampled_from([*PIECES.split(), " ", "\n"]), max_size=16).map("".join))
def test_any_text_gets_a_score(grade, reply):
    for grader, label in (("math", "7777"), ("choice", "D"), ("exact", "Paris")):
        assert value(grade, grader, label, reply) in (0, None)


def test_the_shortcut_for_a_closing_box_agrees_with_the_full_search():
    replies = [reply for table in (RIGHT_MATH, WRONG_MATH) for x in table.values() for reply in x]
    endings = ["", r" \boxed{5}", r" So the answer is $\boxed{5}$.", "\n\\[\n\\boxed{5}\n\\] cm"]
    texts = [normalize(reply + ending) for reply in replies for ending in endings]
    taken = [text for text in texts if closing_integer(text)]
    assert len(taken) > 200
    for text in taken:
        answer = find_answer(_as_math(text), MathReader())
        assert answer and answer.values == (closing_integer(text),), text


@pytest.mark.parametrize(
    ("grader", "right", "wrong"),
    [
        ("math", "7", "9"),
        ("choice", "C", "Heat flows through the wood"),
        ("exact", "Paris", "Lyon"),
    ],
)
def test_skipping_an_explanation_changes_no_score(grade, monkeypatch, grader, right, wrong):
    choices = ("Heat flows through the wood", "Glass", "Copper") if grader == "choice" else ()
    openings = ["The answer is @.", r"The final total is \boxed{@}."]
    sentences = [
        "Nothing here is a second try, as @ shows.",
        "Nothing here is sure, and it could be @.",
        "Nothing here is sure, and @ is also possible.",
        "The final total is just then @.",
        "The final total is @.",
        "Then the answer is just @.",
        "Together with the option @",
        "about @ , @ , @",
        "@",
    ]
    replies = [
        f"{opening.replace('@', right)}\n{sentence.replace('@', wrong)}"
        for opening in openings
        for sentence in sentences
    ]
    quick = [grade(grader, right, reply, choices) for reply in replies]
    monkeypatch.setattr(hedges, "is_only_explained", lambda *_: False)
    assert quick == [grade(grader, right, reply, choices) for reply in replies]
    assert {score.value for score in quick} == {0, 1}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", [*"_a是($*\n", "1 or ", r"\boxed{", '{"answer":', "answer: "])
def test_a_reply_that_repeats_itself_is_graded_at_once(grade, piece):
    """A pattern that takes quadratic time would need many minutes."""
    for grader, label in (("math", "7777"), ("choice", "D"), ("exact", "Paris")):
        assert value(grade, grader, label, "Answer: A 1" + piece * 50_000 + "?x") == 0
