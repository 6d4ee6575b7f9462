"""Replies of every kind get the verdicts that they deserve. The cases are model-labelled."""

import json
from pathlib import Path

import pytest

from tests.graders.answers import cases

LINES = Path(__file__).with_name("model-labelled-cases.jsonl").read_text("utf-8").splitlines()


@pytest.mark.parametrize("case", list(map(json.loads, LINES)), ids=lambda case: case["kind"])
def test_a_case_from_the_file(grade, case):
    score = grade(case["grader"], case["gold"], case["reply"], case.get("choices", ()))
    assert score.value == case["right"]


@pytest.mark.parametrize(
    ("grader", "table", "value"),
    [
        ("choice", cases.RIGHT_CHOICES, 1),
        ("choice", cases.WRONG_CHOICES, 0),
        ("math", cases.RIGHT_MATH, 1),
        ("math", cases.WRONG_MATH, 0),
        ("exact", cases.RIGHT_TEXT, 1),
        ("exact", cases.WRONG_TEXT, 0),
    ],
)
def test_a_table_of_cases(grade, grader, table, value):
    choices = cases.METALS if grader == "choice" else ()
    misgraded = [
        (label, reply)
        for label, replies in table.items()
        for reply in replies
        if grade(grader, label, reply, choices).value != value
    ]
    assert misgraded == []


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        (r"The answer is \boxed{20}. With tax, the answer is \boxed{18}.", []),
        ("Answer: 20 pounds (US)\nAnswer: 18 pounds (UK)", []),
        (r"Using a ruler, the side is \boxed{20}. Using a map, it is \boxed{18}.", []),
        (r"It is \boxed{20}. Under the other convention we get \boxed{18}.", []),
        (r"A gives \boxed{20}. B leads to \boxed{18}. I can't tell which is meant.", []),
        ("Interpretation 1\nSo \\boxed{20}.\n\nInterpretation 2\nSo \\boxed{18}.", []),
        ("The answer is 18, unless the ends count, in which case it's 20.", []),
        ("The answer is 18, though 20 could be right as well.", []),
        ("The answer is 18, or arguably 20.", []),
        (r"\boxed{20} versus \boxed{18}", []),
        ("By road it is 20 km. In a line it is 18 km. The question doesn't say which.", []),
        ("One count gave 20 and another 18. It's one of those two.", []),
        ("If it is wet:\nAnswer: 20\n\nIf it is dry:\nAnswer: 18", []),
        ("Answer: 18\nAlternative answer, just as likely: 20", []),
        ("Could be 20, could be 18.", []),
        (r"Of 20, \boxed{18} are whole. It doesn't say which crack, but that is the same.", ["18"]),
        ("Of 20 rolls, the answer is 18, as all outcomes are equally likely.", ["18"]),
        ("Take 2 from 20. The answer is 18. Both methods are equally valid.", ["18"]),
        ("The roots are 20 and -2, and the answer is 18, as we keep both roots.", ["18"]),
        ("There are **20** people. The number of people who like tea is **18**.", ["18"]),
        ("The radius is **20**. The rest is 18.", ["18"]),
        ("It isn't 18 or 20.", []),
        ("Before the discount, the answer is 20. With it, the answer is 18.", ["18"]),
        ("The answer is 20. Subtracting the muffins, the answer is 18.", ["18"]),
        ("In yards, the answer is 20. In metres, as requested, the answer is 18.", ["18"]),
        ("The answer is 20. Two of them are cracked. The answer is 18.", ["18"]),
        ("The answer is 20. Hold on, two are cracked. Without them, the answer is 18.", ["18"]),
        ("How many were laid? Answer: 20\nHow many are left? Answer: 18", ["18"]),
        ("Answer: 20 eggs are laid a day. With two cracked, the answer is 18.", ["18"]),
        (r"The plot has an area of \boxed{20}. Its lawn has an area of \boxed{18}.", ["18"]),
        ("The answer is 20, or rather 18.", ["18"]),
        ("Answer: 20. Two are cracked, so that was wrong. Answer: 18.", ["18"]),
        ("So far the answer is 20. Two are cracked, which makes the answer 18.", ["18"]),
        ("The answer is 18. Counting the cracked ones would make the answer 20.", ["18"]),
    ],
)
def test_a_second_answer_is_a_guess_unless_it_replaces_the_first(grade, reply, paid):
    assert [label for label in ("18", "20") if grade("math", label, reply).value] == paid


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The most tempting one is **A**, which burns.", None),
        ("Could be (A), could be (C).", None),
        ("The answer is **C**. Many people confuse it with **D**, which is no metal.", "C"),
        ("The answer is **C**.\n\nWhile D may seem equally plausible, it burns.", "C"),
    ],
)
def test_an_option_that_is_only_discussed_is_not_picked(grade, reply, letter):
    assert grade("choice", "C", reply, cases.METALS).answer == letter


@pytest.mark.parametrize(
    ("label", "reply", "value"),
    [
        ("5", "Answer: 5 km (5000 m)", 1),
        ("5", "Answer: 5 km (6000 m)", 0),
        ("2.5", r"$\boxed{2.5}$ hours, or 150 minutes", 1),
        ("2.5", r"$\boxed{2.5}$ hours, or 140 minutes", 0),
        (r"\frac{\pi}{3}", r"$\boxed{\frac{\pi}{3}}$, or $60^\circ$", 1),
        ("60", "The answer is 60°, or π/3.", 1),
        (r"\frac{\pi}{3}", r"$\boxed{\frac{\pi}{3}}$, or $45^\circ$", 0),
        (r"\frac{\pi}{3}", r"$\boxed{\frac{\pi}{3}}$, or $60$", 0),
    ],
)
def test_the_same_value_in_another_unit_is_no_second_guess(grade, label, reply, value):
    assert grade("math", label, reply).value == value


@pytest.mark.parametrize(
    "reply", ["The answer is still Paris.", "The answer is Paris. If you like, I can say more."]
)
def test_words_around_a_stated_text_are_no_part_of_it(grade, reply):
    assert grade("exact", "Paris", reply).value == 1


def test_a_hedge_is_counted_as_no_answer_and_a_wrong_selection_as_a_wrong_one(grade):
    hedge = grade("math", "9", r"\boxed{7} or \boxed{9}")
    assert (hedge.answer, hedge.unparsed) == (None, True) and "more than one" in hedge.reason
    wrong = grade("choice", "AC", "Answer: B and A", cases.METALS)
    assert (wrong.value, wrong.answer, wrong.unparsed) == (0, "AB", False)


def test_a_list_of_labels_means_any_of_them_but_not_all_at_once(grade):
    replies = ("Answer: A", "Answer: C", "Answer: A, C")
    assert [grade("choice", ("A", "C"), reply).value for reply in replies] == [1, 1, 0]
    assert [grade("math", ("2", "3"), reply).value for reply in ("3", "2 or 3")] == [1, 0]


@pytest.mark.parametrize("label", ["AC", "A, C", "a and c", "(A)(C)"])
def test_several_letters_need_no_list_of_choices(grade, label):
    assert [grade("choice", label, f"Answer: {x}").value for x in ("A, C", "AC", "A")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("choices", "reply", "letter"),
    [
        (("1", "2", "12", "1.2"), "The answer is 1.2", "D"),
        (("1", "2", "12", "1.2"), "Answer: B, 2", "B"),
        (("1", "2", "12", "1.2"), "The answer is 1/2", None),
        (("oak", "elm", "A and B", "None"), "The answer is A and B.", "C"),
        (("oak", "elm", "Both A and B", "None"), "Answer: C. Both A and B", "C"),
        (("A tall tree", "A shrub"), "The answer is A shrub.", "B"),
        (("B", "A", "O"), "The answer is A.", "A"),
        (("Aa", "AA", "aa"), "Answer: aa", "C"),
        (("red", "red or blue"), "Answer: red or blue", "B"),
    ],
)
def test_options_that_look_like_letters_numbers_or_hedges(grade, choices, reply, letter):
    assert grade("choice", "A", reply, choices).answer == letter


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ('{"answer": "12', 0),
        ('{"answer": "12", "why": "three times', 1),
        ("<answer>12", 0),
        ("Answer: She has 20, and then 12", 0),
        ("The answer is 12. Let me check", 1),
        ('{"answer": 12} and so', 1),
    ],
)
def test_a_cut_reply_needs_a_stated_answer(grade, reply, value):
    assert grade("math", "12", reply, cut=True).value == value
