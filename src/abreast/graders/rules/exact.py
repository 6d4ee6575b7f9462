"""`exact`: the answer is the label, apart from case, spacing, quotes and a full stop."""

import re
import unicodedata
from collections.abc import Iterator

from abreast.data.lone_choices import with_verl_choices
from abreast.graders.answers import links
from abreast.graders.answers.boxes import last_box
from abreast.graders.answers.find import find_answer
from abreast.graders.answers.languages import any_word
from abreast.graders.answers.mention import Link, Mention, Source, Statement
from abreast.graders.answers.normalize import normalize, strip_markup, without_latex_styles
from abreast.graders.grader import NO_ANSWER, SEVERAL_ANSWERS, Score
from abreast.graders.rules import options
from abreast.graders.rules.bare_lines import guesses_below
from abreast.reasoning import strip_reasoning
from abreast.row import Response, Row

_LINE = re.compile(r"\}?[\s*_]*+(\$\$.{1,2000}?\$\$|\\\[.{1,2000}?\\\]|[^\n]{1,2000})", re.DOTALL)
_FIRST_SENTENCE = re.compile(
    r"(.+?)(?:[.!] |,? because )(?=(?:[^\s.,]+ ){2}[^\s.,]+[ ,]|[^\s.,]{8})"
)
_NEXT_CLAUSE = re.compile(r"[.!?;] | because ")
_MORE = re.compile(rf"[.!?;] |,? or |{any_word('or_')}")
_CLAUSE = re.compile(r"[^\n.,;!?()]+")
# As in "not Lyon or Nice".
_DENIES_BOTH = re.compile(r"\s*not (?!.*\b(?:sure|certain|if|whether|but)\b).* or ")
_BEFORE_OR = re.compile(r"(?<!\S)(\w\S*) or\W*$")
_POLITE_ENDING = re.compile(r"です$|입니다$| है$|!$")
_WORDS = re.compile(r"(?!.* (?:and|or) )(?:[^\W\d_]| ){2,}")  # no list, whose order may differ
_MAY_BE_PRODUCT = re.compile(r"(?!(?:yes|no|odd)$)\w{1,3}(?: \w{1,3})*")  # such as "abc"
_VERDICTS = {"yes", "no", "true", "false"}
# As in "Yes, there is a dog", unless another verdict follows, as in "Yes, or maybe no".
_VERDICT = f"(?:{'|'.join(sorted(_VERDICTS))})"
_VERDICT_AND_REMARK = re.compile(
    rf"\W{{0,3}}({_VERDICT})\**(?:[,.!:;\n]| [—-])(?!.*\b(?!\1){_VERDICT}\b(?! \w))",
    re.IGNORECASE | re.DOTALL,
)


def grade_exact(row: Row, response: Response) -> Score:
    row = with_verl_choices(row, takes_values=True)
    if not options.asks_for_option(row):
        return grade_text(row, response)
    by_text = options.as_open_question(row, options.option_texts(row) or row.labels)
    return options.grade_if_lettered(row, response) or grade_text(by_text, response)


def grade_text(row: Row, response: Response) -> Score:
    """Compare the answer with the labels as they are, whatever options the row has."""
    labels, text = _labels(row), normalize(strip_reasoning(response.text, response.cut))
    if 0 < len(text) < 2 * sum(map(len, row.labels)) + 100 and (form := canonical(text)) in labels:
        return Score(1.0, text, canonical=form)
    if (answer := find_answer(text, _TextReader(labels), response.cut)) is None:
        return NO_ANSWER
    if len(answer.values) > 1:
        forms = dict.fromkeys(map(canonical, answer.values))
        if len(forms) > 1 and not labels.issuperset(forms):
            together = ", ".join(forms)
            is_right = answer.link <= Link.AND and together in labels
            return Score(1.0, together) if is_right else SEVERAL_ANSWERS
    form = canonical(answer.values[0])
    return Score(float(form in labels), answer.values[0], canonical=form)


def gives_other_word(row: Row, response: Response) -> bool:
    """Whether the labels are plain words, and the answer or a guess beside it is other words.

    A phrase with more words than the label does not count, since it may repeat the label.
    """
    labels, text = _labels(row), normalize(strip_reasoning(response.text, response.cut))
    if not all(map(_WORDS.fullmatch, labels)) or any(map(_MAY_BE_PRODUCT.fullmatch, labels)):
        return False
    answer = find_answer(text, _TextReader(labels), response.cut)
    given = set(map(canonical, answer.values if answer else ()))
    spaces = max(label.count(" ") for label in labels)
    others = given - labels - {f"{label}s" for label in labels}
    return any(_WORDS.fullmatch(other) and other.count(" ") <= spaces for other in others)


def _labels(row: Row) -> set[str]:
    return {canonical(normalize(last_box(label) or label)) for label in row.labels}


def canonical(text: str) -> str:
    """The form in which two normalized texts are compared."""
    if text.isascii() and text.isalnum():
        return text.lower()
    if text.isascii() and (words := text.removesuffix(".")).replace(" ", "").isalnum():
        return " ".join(words.lower().split())
    bare = strip_markup(without_latex_styles(unicodedata.normalize("NFKC", text)))
    bare = strip_markup(bare.strip("\"'")).strip("\"'")
    return " ".join(bare.casefold().split()).removesuffix(".") or text.strip()


class _TextReader:
    """Any text can be an answer, so the labels tell it where one ends."""

    def __init__(self, labels: set[str]) -> None:
        self._labels = labels

    def whole(self, text: str, source: Source) -> Mention | None:
        is_all = source is not Source.PROSE and (
            canonical(text) in self._labels or "answer" not in text.lower()
        )
        return Mention(0, len(text), (text,)) if is_all else None

    def stated(self, text: str, statement: Statement, cut: bool) -> Mention | None:
        if not (line := _LINE.match(text, statement.end)):
            return None
        start, stated = line.start(1), line[1]
        if found := self._verdict(text, start) or self._label(start, stated):
            return found
        if not _NEXT_CLAUSE.search(stated) and not links.may_hedge(stated):
            return Mention(start, line.end(), (stated,))
        sentence = _FIRST_SENTENCE.match(stated)
        if sentence and (found := self._label(start, sentence[1])):
            return found
        more = _MORE.search(text, start, line.end())  # where another guess may follow
        return Mention(start, more.start() if more else line.end(), (stated,))

    def unmarked(self, text: str, cut: bool) -> Mention:
        return self._verdict(text, 0) or Mention(0, len(text), (text,))

    def _label(self, start: int, stated: str) -> Mention | None:
        value = _POLITE_ENDING.sub("", stated.rstrip(". "))
        is_label = canonical(value) in self._labels
        return Mention(start, start + len(stated), (value,)) if is_label else None

    def _verdict(self, text: str, start: int) -> Mention | None:
        """The first word, if the question is one of yes or no and the rest only explains it."""
        is_asked = self._labels <= _VERDICTS
        found = _VERDICT_AND_REMARK.match(text, start) if is_asked else None
        return Mention(start, found.end(1), (found[1],)) if found else None

    def may_hold(self, word: str) -> bool:
        return False  # a whole sentence is no bare line

    def mentions(self, text: str, start: int, end: int) -> Iterator[Mention]:
        """Only bare lines under `start`, and what is next to a word such as "or" or "maybe"."""
        for guess in guesses_below(text, start, end):
            yield guess
            start = guess.end
        if not links.may_hedge(text[start:end]):
            return
        for clause in _CLAUSE.finditer(text, start, end):
            if not links.may_hedge(clause[0]) or _DENIES_BOTH.match(clause[0]):
                continue
            words = [word.start() for word in re.finditer(r"\S+", clause[0])][-4:]
            lead = next((at for at in words[::-1] if links.ends_in_alternative(clause[0], at)), 0)
            if lead and re.search(r"\w", value := clause[0][lead:].strip()):
                yield Mention(clause.start() + lead, clause.end(), (value,))
            elif clause.end() == end and (either := _BEFORE_OR.search(clause[0])):
                begin = clause.start() + either.start(1)
                yield Mention(begin, begin + len(either[1]), (either[1],))
