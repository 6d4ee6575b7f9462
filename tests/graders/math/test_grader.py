import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from abreast import AbreastError, Request, Response, Row, load_grader
from abreast.graders.math.workers import WorkerPool


def row(label):
    return Row(id=0, request=Request(prompt="?"), label=label)


def grader_fixture(name):
    @pytest.fixture(scope="module")
    def fixture():
        grader = load_grader(name)
        yield grader
        asyncio.run(grader.aclose())

    return fixture


math, strict = grader_fixture("math"), grader_fixture("math-strict")


def box(answer):
    return Response(rf"So it is $\boxed{{{answer}}}$.")


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        ("3/4", "0.75"),
        ("0", "0"),
        ("025", "25"),
        ("1,000", "1000"),
        ("1000", "1{,}000"),
        ("10,\\!080", "10080"),
        ("18", r"\$18.00"),
        ("18", r"18 \text{ dollars}"),
        ("5", "x = 5"),
        ("90", r"90^\circ"),
        ("50", r"50\%"),
        ("1001,75", "1001.75"),
        ("1.001,75", "1001.75"),
        ("1\xa0001,75", "1001.75"),
        ("1,001.75", "1001.75"),
        ("12,5", "5, 12"),
        ("1\xa0001", "1001"),
        ("\uff14", "4"),
        ("4.0", "4"),
        ("1.00175E+03", "1001.75"),
        ("1e-07", "10^{-7}"),
        (r"\frac{1}{3}", "0.333333"),
        (r"5 \sqrt { 3 }", r"\sqrt{75}"),
        (r"\frac { 2 \sqrt { 2 } } { 5 }", r"\dfrac{2\sqrt2}{5}"),
        (r"\frac{1}{3^{40}}", "3^{-40}"),
        ("k=3,5,8", "8, 5, 3"),
        (r"\pm 6", "6, -6"),
        (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2"),
        ("4:00", r"4:00 \text{ PM}"),
        ("3:4", r"\frac{3}{4}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
        (r"(-\infty, 2]", r"(-\infty,2]"),
        ("x^2+2x+1", "(x+1)^2"),
        ("6 - 5i", "-5i + 6"),
        ("y = 2x + 3", "y=3+2x"),
        (r"\text{Evelyn}", "Evelyn"),
        (r"\text{(C)}", "C"),
        (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}"),
        (r"Adding gives $\boxed{7}$.", "7"),
        ("$7$", "7"),
        (("2", "3"), "3"),
    ],
)
async def test_equal_answers(math, label, answer):
    assert (await math.grade(row(label), box(answer))).value == 1


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        (r"\frac{1}{3^{40}}", r"\frac{1}{3^{41}}"),
        (r"(1, \frac{1}{2^{900}})", r"(1, \frac{1}{2^{901}})"),
        ("0.0000001", "0.0000002"),
        ("0", "0.0000001"),
        ("100000000000000000001", "10^{20}"),
        ("k=3,5,8", "k=2,4,8"),
        ("k=3,5,8", "8"),
        ("k=3,5,8", "k=3"),
        (r"\pm 6", "6"),
        ("6", r"\pm 6"),
        (r"x = \pm 6", "x = 6"),
        ("4:00", "9:00"),
        ("4:20", "2:10"),
        ("4:00 am", "4:00 pm"),
        ("52_8", "52_9"),
        ("(1,2)", "(2,1)"),
        ("[1,2)", "(1,2)"),
        ("5", "-5"),
        ("5", "5 or 6"),
        ("2", "2x"),
        ("2", r"2\pi"),
        (r"\text{east}", r"\text{seat}"),
        ("east", "seat"),
    ],
)
async def test_unequal_answers(math, label, answer):
    assert (await math.grade(row(label), box(answer))).value == 0


@pytest.mark.parametrize(
    ("text", "label", "value"),
    [
        (r"First \boxed{3}, but no: \boxed{12}", "12", 1),
        (r"First \boxed{12}, but no: \boxed{3}", "12", 0),
        (r"<think>\boxed{12}</think>It is 3.", "12", 0),
        (r"Surely \boxed{3}.</think>It is 12.", "12", 1),
        ("The answer is **12**, as 3 boxes hold 4.", "12", 1),
        ("The answer is 12 apples. I checked it 2 times.", "12", 1),
        ("The answer is $12 and not $3.", "12", 1),
        ("The answer is simple. 3 times 4 is 12.", "12", 1),
        ("**Final Answer:**\n\\[\n\\frac{24}{2}\n\\]", "12", 1),
        ("3 * 4 = <<3*4=12>>12\n#### 12", "12", 1),
        ("#### 1. Multiply\nWe get 12.", "12", 1),
        ("<answer>12</answer> after 3 tries", "12", 1),
        ("Each costs $4, so 3 cost $12.", "12", 1),
        ("3 + 9 = 12", "12", 1),
        ("3 x 4 = 12", "12", 1),
        ("She pays $1,200.", "1200", 1),
        ("Answer: 5sqrt(3)", r"5\sqrt{3}", 1),
        ("They meet at 4:00 p.m. sharp.", "4:00", 1),
        ("They meet at 9:00.", "4:00", 0),
    ],
)
async def test_the_final_answer_is_read(math, text, label, value):
    assert (await math.grade(row(label), Response(text))).value == value


@pytest.mark.parametrize(
    "response",
    [
        Response(r"<think>Perhaps \boxed{12}, but let me recheck", cut=True),
        Response("First we have 12", cut=True),
        Response(r"So \boxed{12", cut=True),
        Response("I cannot tell."),
        Response("No"),
        Response("Twenty minus eight is 20 - 8."),
        Response("3 * 4"),
        Response(""),
    ],
)
async def test_no_answer(math, response):
    score = await math.grade(row("12"), response)
    assert (score.value, score.answer, score.unparsed) == (0, None, True)


async def test_equal_answers_vote_together(math):
    scores = [await math.grade(row("1"), box(a)) for a in ("0.5", r"\frac{2}{4}", "x=1/2")]
    assert {score.canonical for score in scores} == {"1/2"}


async def test_a_decimal_of_thousands_of_places_needs_no_worker(math, monkeypatch):
    monkeypatch.setattr(WorkerPool, "call", None)
    reply = Response("The answer is 0." + "3" * 3900)
    scores = [await math.grade(row(label), reply) for label in ("1/3", "8", "0.3")]
    assert [score.value for score in scores] == [1, 0, 0]
    assert all(len(score.canonical) <= 200 for score in scores)


def test_any_thread_may_grade(math):
    def grade(n):
        return asyncio.run(math.grade(row("3/4"), box("0.75" if n % 2 else "0.7"))).value

    with ThreadPoolExecutor(8) as threads:
        assert [grade(1), *threads.map(grade, range(16))] == [1, *[0, 1] * 8]


@pytest.mark.parametrize(
    ("label", "text", "value"),
    [
        ("12", "The answer is 12.", 0),
        ("12", r"\boxed{12} or rather \boxed{12", 0),
        ("12", r"<think>\boxed{12}", 1),
        (r"\boxed{12}", r"\boxed{x = 12}", 1),
        ("12", r"\boxed{12^\circ}", 1),
        ("12", r"\boxed{12\text{ cm}}", 1),
        ("12", r"\boxed{12.0}", 1),
        ("1200", r"\boxed{\$1,200}", 1),
        ("12", r"\boxed{\frac{24}{2}}", 0),
        ("1/2", r"\boxed{\dfrac12}", 1),
        ("1/2", r"\boxed{0.5}", 1),
        ("3/4", r"\boxed{0.75}", 1),
        (r"\frac{1}{2}", r"\boxed{\frac{2}{4}}", 0),
        ("1/3", r"\boxed{0.333333}", 0),
        (r"5 \sqrt { 3 }", r"\boxed{\sqrt{75}}", 1),
        ("(1, x+1)", r"\boxed{\left(1, 1+x\right)}", 1),
        ("(1, 2)", r"\boxed{[1, 2]}", 0),
    ],
)
async def test_strict_rules(strict, label, text, value):
    assert (await strict.grade(row(label), Response(text))).value == value


def test_an_old_math_verify_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.5.2")
    with pytest.raises(AbreastError, match=r"needs math-verify 0\.8 or later, not 0\.5\.2"):
        load_grader("math")
