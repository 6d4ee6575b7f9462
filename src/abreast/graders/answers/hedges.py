"""Collects the other guesses that a reply gives with its answer, before it and after it."""

import re
from collections.abc import Iterable
from itertools import islice, pairwise, takewhile, tee

from abreast.graders.answers import links
from abreast.graders.answers.explanation import is_only_explained
from abreast.graders.answers.mention import Answer, Link, Mention, Reader, Source
from abreast.graders.answers.open_questions import answer_left_open
from abreast.graders.answers.other_cases import follows_doubt
from abreast.graders.answers.wording import REACH, following, plain

_Linked = list[tuple[Link, Mention]]

_HAS_WORDS = re.compile(r"[^\W_]")
_CLAUSE_ENDS = re.compile(
    r"[ )\]]*(?:$|[\n.,;!?(]|(?:because|since|as|depending|respectively)\b|[^\W\d]{1,3}\. )"
)
_SENTENCE_ENDS_SOON = re.compile(
    r"(?: ?[^\W\d]{1,30}+){0,2}[ )\]]*(?:$|[\n.!?]|,? (?:if|depending)\b)"
)
_VERB = re.compile(r"\)? (?:is|are|was|were|being|ha(?:s|ve)|do|does|can|would|both|all)(?:n't)?\b")
_NOT_A_GUESS = re.compile(
    r"\)? (?:of|decimal|significant|(?:is|are|would be) (?:not|wrong|incorrect))\b"
)


def with_other_guesses(
    text: str, main: Mention, earlier: Iterable[Mention], reader: Reader
) -> Answer:
    """The answer that `main` is part of. `earlier` has the marked answers, last first."""
    before, after = _before(text, main, earlier, reader), _after(text, main, reader)
    if not (before or after) and (other := answer_left_open(text, main, reader)):
        before = [(Link.OR, other)]
    if not (before or after):
        return Answer(main.values, main.source, main.link)
    guesses = [*reversed(_until_parts(before)), (main.link, main), *_until_parts(after)]
    everything = [*reversed(before), (main.link, main), *after]
    link = max(max(link, mention.link) for link, mention in guesses)
    parts = _values(everything) if len(everything) > len(guesses) else ()
    return Answer(_values(guesses), main.source, link, parts)


def _before(text: str, main: Mention, earlier: Iterable[Mention], reader: Reader) -> _Linked:
    if main.start < 2:
        return []
    if main.source is not Source.PROSE:
        marked = _chain(text, main, earlier)
        if marked or not links.ends_in_alternative(text, main.start):
            return marked
    mentions = list(reader.mentions(text, max(0, main.start - REACH), main.start))
    chain = _chain(text, main, reversed(mentions))
    is_pair = len(chain) == 1 and chain[0][0] is Link.AND and _is_comma(text, chain[0][1], main)
    return [] if is_pair and not _CLAUSE_ENDS.match(following(text, main)) else chain


def _after(text: str, main: Mention, reader: Reader) -> _Linked:
    if not _HAS_WORDS.search(text, main.end, main.end + REACH):
        return []
    if is_only_explained(text, main, reader):
        return []
    end = main.end + 2 * REACH
    mentions, again = tee(reader.mentions(text, main.end, end))
    chain = _chain(text, main, mentions)
    while chain and not _ends_as_a_guess(text, [main, *(mention for _, mention in chain)], chain):
        chain = chain[:-1] if _stands_on_a_new_line(text, chain) else []
    if links.may_have_afterthought(text[main.end : end]):
        later = islice(again, len(chain), None)
        chain += [(Link.MAYBE, mention) for mention in later if _is_afterthought(text, mention)]
    return chain


def _chain(text: str, main: Mention, others: Iterable[Mention]) -> _Linked:
    """The mentions that are linked to `main`, each through the one before it."""
    chain: _Linked = []
    last = main
    for other in others:
        first, second = (other, last) if other.start < last.start else (last, other)
        if first.end > second.start:
            continue  # such as the statement in which a box stands
        if (link := links.link_between(text, first, second)) is None:
            break
        chain.append((link, other))
        last = other
    return chain


def _ends_as_a_guess(text: str, mentions: list[Mention], chain: _Linked) -> bool:
    """Whether what follows the answer is more answers, and not the subject of a new clause."""
    rest = following(text, mentions[-1])
    gap = plain(text[mentions[0].end : mentions[1].start])
    if _NOT_A_GUESS.match(rest):
        return False
    if chain[0][0] is Link.OR or (chain[0][0] is Link.MAYBE and re.search(r"\bor\b", gap)):
        return True
    if chain[0][0] is Link.MAYBE:
        return bool(_SENTENCE_ENDS_SOON.match(rest))
    if "\n" in text[mentions[0].end : mentions[-1].start]:
        return not _HAS_WORDS.search(rest.partition("\n")[0])
    if _CLAUSE_ENDS.match(rest) or links.is_possible_too(text, mentions[-1]):
        return True
    unit = re.match(r" ?[^\W\d]{2,}", gap)
    if unit and unit[0].strip() != "and" and rest.startswith(unit[0]):
        return True
    is_list = len(chain) > 1 or (rest.startswith(": ") and not re.search("[(—-]", gap))
    return is_list and not (re.search(r"[.!?;]", gap) or _VERB.match(rest))


def _stands_on_a_new_line(text: str, chain: _Linked) -> bool:
    """Whether the last of a chain may be dropped alone, because it begins a line or a sentence."""
    return any(
        re.search(r"\n|[.!?]\s", text[first.end : second.start])
        for (_, first), (_, second) in pairwise(chain)
    )


def _is_afterthought(text: str, mention: Mention) -> bool:
    """Whether a later mention is offered as an answer too, as in "though it may be 7"."""
    if links.is_possible_too(text, mention):
        return True
    rest = following(text, mention)
    lead = text[max(0, mention.start - 60) : mention.start]
    return bool(_SENTENCE_ENDS_SOON.match(rest)) and (
        links.ends_in_maybe(lead) or follows_doubt(text, mention)
    )


def _is_comma(text: str, first: Mention, second: Mention) -> bool:
    return plain(text[first.end : second.start]).strip() == ","


def _until_parts(chain: _Linked) -> _Linked:
    return list(takewhile(lambda linked: linked[0] is not Link.PARTS, chain))


def _values(chain: _Linked) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value for _, mention in chain for value in mention.values))
