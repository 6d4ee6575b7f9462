"""Tells whether a reply that answers twice lets both answers stand.

The conditions under which it may do so have no fixed wording: "For a cook, the answer is A. For a
botanist, the answer is B". So two answers to one question are guesses unless something shows that
the second replaces the first, such as a correction, a calculation or a conclusion.
"""

import re

from abreast.graders.answers.mention import Mention, Source
from abreast.graders.answers.normalize import has_other_letters
from abreast.graders.answers.wording import SENTENCE_BREAK, following, plain, sentence_before

_CONCLUDES = (
    r"so|thus|therefore|hence|final\w*|overall|(?:al)?together|total\w*|combin\w+|all|whole|since"
    r"|because|now|next|correct|actual|real|true|exact\w*|proper\w*|our|here|this case|best"
)
_RECONSIDERS = (
    r"i|my|me|let|hmm+|edit|update|check\w*|verif\w+|again|re-?(?:read|count|do)\w*"
    r"|(?:but|yet|however),? (?:this|that|it|we|the)|(?:make|strike) that|cannot|can't|must"
)
_WAS_ASKED = (
    r"ask\w*|request\w*|requir\w+|instruct\w+|want\w*|specifie[sd]|state[sd]|says|given"
    r"|in the (?:problem|question)"
)
_CALCULATES = (
    r"round(?:ed|ing)?|nearest|decimal|convert\w*|simplif\w+|reduc\w+|express\w+|lowest terms"
    r"|add(?:ed|ing)?|subtract\w*|multipl\w+|divid\w+|substitut\w+|plug\w*|solv\w+|doubl\w+"
    r"|halv\w+|squar(?:ed|ing)|after|as an?|part|step"
)
_REPLACES = re.compile(
    rf"\b(?:{_CONCLUDES}|{_RECONSIDERS}|{_WAS_ASKED}|{_CALCULATES})\b|="
    r"|\?|(?<!\w)[a-e1-9]\)|question ?\d*:"  # the next part of the question
)
_PROVISIONAL = re.compile(
    r"\b(?:would|maybe|tempt\w+|first|initial\w*|rough\w*|tentative\w*|earlier|previous\w*|thought"
    r"|going to|claim\w*|naive\w*|in general|before|so far|to now|per|each|example|part|step)\b|="
)
_ANSWER_IS = re.compile(r"\banswer(?: is|:)?\W*+$")
_STATED_AT_ONCE = re.compile(r"answer(?: is|:) ?(?:\S+ ){0,2}\S+")
_CONDITION_FOLLOWS = re.compile(
    r"(?: ?[^\W\d]++){0,2}?[^\w(]*+(?:$|\(|(?:where|when|while|whereas|for|under|in|with|without|by"
    r"|as long as|assuming|using|according)\b)"
)
_NAMES_A_CASE = re.compile(
    r"\b(?:conventions?|interpretations?|assumptions?|definitions?|typo|ambiguous|in case)\b"
    r"|(?:^ ?|[.!?;] |\n)(?:or|should)\b"
)
_SUBJECTS = ("the", "a", "we", "she", "he", "it")
_SAME_QUANTITY = re.compile(r"(?::|\bit(?:'s| is| \w+s(?: to)?)|there (?:is|are))$")
_SECOND_READING = re.compile(r"\b(?:interpretation|reading|convention) (?:2|b)\b")
_LEAVES_BOTH = re.compile(
    r"\b(?:take your pick|(?:can't|cannot|doesn't) (?:tell|say)(?: us)? which"
    r"|equally (?:defensible|valid|plausible|likely)|whichever|ambiguous|toss-up"
    r"|(?:not sure|unsure|unclear|don't know) which|either (?:could|may|might)"
    r"|just as (?:good|likely|plausible|convincing))\b"
)


def both_stand(text: str, first: Mention, second: Mention, gap: str) -> bool:
    """Whether two marked answers are to one question, and `gap` does not put the first aside.

    An outright correction is left to `link_between`, which looks for one whatever the link.
    """
    if has_other_letters(gap.replace("π", "")):  # the words above are English
        return False
    if _begins_a_solution(text, first, gap):
        return False
    rest = following(text, second)
    if _LEAVES_BOTH.search(rest) or _SECOND_READING.search(gap):
        return True
    leads = _lead(text, first), _lead(text, second)
    if _PROVISIONAL.search(leads[0]) or _REPLACES.search(f"{gap} {SENTENCE_BREAK.split(rest)[0]}"):
        return False
    if _NAMES_A_CASE.search(gap):
        return True
    are_tags = first.source is second.source is Source.TAG
    is_repeated = are_tags or all(map(_ANSWER_IS.search, leads)) or _are_parallel(*leads)
    return is_repeated and not _gives_a_reason(gap, *leads)


def _begins_a_solution(text: str, first: Mention, gap: str) -> bool:
    """As in "Answer: 16 eggs are laid a day", where the number is no answer."""
    return first.source is Source.STATEMENT and not (
        _STATED_AT_ONCE.fullmatch(plain(text[first.start : first.end]).strip())
        and _CONDITION_FOLLOWS.match(SENTENCE_BREAK.split(gap)[0])
    )


def _lead(text: str, mention: Mention) -> str:
    """The words of its sentence before a value. A statement's span begins with "answer"."""
    lead = sentence_before(text, mention.start)
    return f"{lead} answer" if mention.source is Source.STATEMENT else lead


def _are_parallel(first_lead: str, second_lead: str) -> bool:
    """As in "With tax, the cost is" and "Without tax, the cost is" or "With a tip, it is"."""
    one, other = first_lead.split(), second_lead.split()
    if len(one) < 3 or len(other) < 3:
        return False
    is_conditional = one[0] not in _SUBJECTS
    return is_conditional and (
        one[-3:] == other[-3:]
        or (one[0] == other[0] and _SAME_QUANTITY.search(second_lead) is not None)
    )


def _gives_a_reason(gap: str, first_lead: str, second_lead: str) -> bool:
    """Whether sentences between the answers hold numbers, or no condition tells the two apart."""
    between = "".join(SENTENCE_BREAK.split(gap)[1:-1]).strip()
    return bool(between) and (first_lead == second_lead or any(map(str.isdigit, between)))
