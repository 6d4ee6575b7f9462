"""Decides which of the options that a reply names is its answer."""

import re
from itertools import pairwise

from msgspec.structs import replace

from abreast.graders.answers import links, wording
from abreast.graders.answers.languages import any_word
from abreast.graders.answers.mention import Mention, Source, Statement
from abreast.graders.answers.normalize import EMOJI, lower_case, strip_markup
from abreast.graders.rules.letters import Options, label_letters

# Possessive, because a model that is stuck may write thousands of these marks in a row.
_BEFORE_OPTION = re.compile(
    rf"""(?:[\s*_$:`"'{{}}<>#•={EMOJI}]|-(?![$.]?\d|\\[a-z]|[√π])"""
    r"""|\\[(\[{]|\((?=[*$]*(?i:option|choice))"""
    r"""|\[(?=\[|[ "']*\w["']? ?,)"""
    r"|(?i:options?|choices?|letters?|therefore|thus|then|both|either|clearly|definitely|indeed"
    r"|(?:most )?(?:likely|probably)|actually|still|the (?:option|choice|letter)"
    r"|la(?= \W?[A-Z]\b)|(?:la |a |l')?op[cçtz]\w+)\b,?"
    rf"|(?i:{any_word('filler')}),?|[选選][项項择擇]?)*+"
)
_MAY_BEGIN_TEXT = re.compile(r"[-<>=#]|[A-Za-z]+")
_SMALL_LETTERS = re.compile(r"[a-z](?:(?:, ?| and | )[a-z])*(?=[*$.)\"' ]*(?:$|\n)|\. )")
_PICK = re.compile(
    r"\b(?:(?:correct|best|right|closest|true|final|valid|most (?!tempting)(?:\w+ly )?\w+)"
    r"(?: matching)? (?:option|choice|one|statement|match|response|selection|description)s?\b"
    r"(?:[^.!?\n]{0,80}?\b(?:is|are|would be)\b|\W{0,3}:| [—-] )"
    r"|(?<![^\n#*] )(?:correct|best) (?:option|choice)(?=\**\n)"  # as a heading
    r"|(?:i|we)(?:'d|'ll| would| will)? (?:choose|pick|select|answer|go (?:with|for))"
    r"|\bans[.:]|(?:that|this|which) leaves(?: only)?|my (?:choice|pick) is"
    r"|(?:correspond(?:s|ing) to|match(?:es|ing)|(?:which|this|that) is)"
    r"(?= \W{0,2}(?:option|choice|answer|\([a-z]\))))"
    r"|(?<!不)(?<!不能)[选選](?:[择擇]|[项項][是为為])?"
)
_IS_RIGHT = re.compile(
    r"[)*$ ]{0,4}(?:(?:is|are|seems|must be) (?:(?:both|all|also) )?(?:the )?(?:only )?"
    r"(?:correct|right|best|answer|closest|most (?:accurate|likely|appropriate))\b(?!\?)"
    r"|the (?:correct|right|best) (?:answer|choice|option)\.|正确|正確)"
)
_CONCLUDES = re.compile(r"(?:\b(?:is|are|be|it's|so|thus|therefore|hence),?|[:→])$")
_RULES_OUT = re.compile(
    r"\b(?:not|wrong|incorrect|eliminat\w+|rul\w+ out|if|whether)\b|n't\b"
    r"|\b(?:(?:unlike|than)(?: option)?|the (?:second|next))$|\b(?:second|next)(?:-$|[ -]best)"
)
_LISTED = re.compile(r"^[ \t*(#-]{0,9}(?:Option )?([A-Za-z])[.):]", re.MULTILINE)
_PUNCTUATED = re.compile(r"[*$ ]{0,3}(?:[.:,\n]| ?[—-] )")
_LETTER_AND_TEXT = re.compile(r"[(\[]?\w[).:\]][* ]{1,3}(?!is |are )\S")
_WORDS_FOLLOW = re.compile(r"[*$)]* (?!but|because|since|as|not)[a-z]")
_GOES_ON = re.compile(r"(?![*$)]*(?:[.!;]|,? (?:because|since|as)\b))[^\n\w]*\w")
_NEXT_ITEMS = re.compile(  # with no heading, and no second A, before B
    r".*\n(?:(?![^\w\n]*(?:Option )?A[.):]|.*[:?]\**\n).*\n)*?"
    r"[^\w\n]*(?:Option )?B[.):](?:.*\n)+?[^\w\n]*(?:Option )?C[.):]"
)
_THEREFORE = re.compile(
    r"(?:(?<!is )\b(?:so|thus|therefore|hence),?(?: it is| it's| only)?(?: option)?|因此|所以)\W*$"
)
_ONLY_MARKS = re.compile(r"(?:\\[)\]]|[^\w?]|_)*+")
_ENDING_CHARS = 600  # how much of a reply's end is searched for a closing phrase
_PHRASE_CHARS = 6000  # and how much for a phrase that picks or affirms an option


class ChoiceReader:
    def __init__(self, options: Options) -> None:
        self._options, self.mentions, self.may_hold = options, options.guesses, options.may_hold

    def whole(self, text: str, source: Source) -> Mention | None:
        if source is Source.PROSE and len(text) > 5 and (len(text) > 400 or "\\" not in text):
            return None  # an option's plain text is found as a line of its own
        bare = strip_markup(text[:2000])
        if len(bare) == 1 and bare.upper() in self._options.letters:
            return Mention(0, len(text), (self._options.with_small_text(bare) or bare.upper(),))
        letters = self._options.spelled(bare)
        return Mention(0, len(text), letters) if letters else None

    def stated(self, text: str, statement: Statement, cut: bool) -> Mention | None:
        if found := self._at(text, statement.end):
            return None if statement.is_heading and self._is_discussed(text, found) else found
        # A sentence may follow a heading, as in "Answer: It is the metal, option C."
        start = _skip_marks(text, statement.end)
        line = text[start : start + _ENDING_CHARS].partition("\n")[0]
        with_marks = text[statement.end : start].lstrip(": \n") + line  # as "-" may be a sign
        for written in (with_marks, line):
            if spelled := self.whole(written, Source.STATEMENT):
                return replace(spelled, start=start, end=start + len(line))
        if not statement.is_heading or cut or not statement.end:
            return None
        return self._closing_phrase(text[: start + len(line)], start)

    def unmarked(self, text: str, cut: bool) -> Mention | None:
        start = max(0, len(text) - _ENDING_CHARS)
        found = self._picked(text) or self._on_a_line_of_its_own(text, cut)
        return found or (None if cut else self._closing_phrase(text, start)) or self._affirmed(text)

    def _at(self, text: str, position: int) -> Mention | None:
        """The option that is named first thing after a position."""
        start = _skip_marks(text, position)
        # An option's own text may begin with what was skipped, as "-x" and "Both of them" do.
        for mark in _MAY_BEGIN_TEXT.finditer(text, max(position, start - 30), start):
            if (found := self._options.at(text, mark.start())) and found.end > start:
                return found
        small = _SMALL_LETTERS.match(text, start)
        if small and (letters := label_letters(small[0], self._options.letters)):
            letters = self._options.with_small_text(small[0]) or letters
            return Mention(start, small.end(), tuple(letters))
        if (found := self._options.at(text, start)) or start == position:
            return found
        # All of an option's text may have been skipped, as with "Both".
        return self._options.at(text, position + text.startswith(" ", position))

    def _picked(self, text: str) -> Mention | None:
        """After the last phrase such as "the closest option is"."""
        start = max(0, len(text) - _PHRASE_CHARS)
        for pick in reversed(list(_PICK.finditer(lower_case(text), start))[-16:]):
            if (found := self._at(text, pick.end())) is None or self._is_discussed(text, found):
                continue
            # In "A and B are wrong, which leaves C", the words before rule out the others.
            is_left = "leaves" in pick[0] and _ONLY_MARKS.fullmatch(text, found.end)
            if is_left or not _RULES_OUT.search(wording.sentence_before(text, pick.start())[-30:]):
                return found
        return None

    def _is_discussed(self, text: str, found: Mention) -> bool:
        """Whether an option only begins a review of the options, and so is not the answer."""
        if not _GOES_ON.match(text, found.end):
            return False
        return _is_first_item(text, found) or self._concludes_otherwise(text, found)

    def _concludes_otherwise(self, text: str, found: Mention) -> bool:
        """Whether the reply later arrives at another option, as in "so C" and "so C is right"."""
        closing = self._closing_phrase(text, max(found.end, len(text) - _ENDING_CHARS))
        for later in filter(None, (closing, self._affirmed(text))):
            is_concluded = _THEREFORE.search(wording.sentence_before(text, later.start))
            if is_concluded and later.start >= found.end and not links.is_possible_too(text, later):
                return found.values[0] not in later.values
        return False

    def _on_a_line_of_its_own(self, text: str, cut: bool) -> Mention | None:
        """A last or first line such as "B" or "B. the elm", unless the options are being listed."""
        last = text.rfind("\n") + 1
        is_listing = last > 0 and len({x.upper() for x in _LISTED.findall(text)}) > 1
        for start in (0,) if cut or not last else (last, 0):
            if (found := self._at(text, start)) is None:
                continue
            rest = text[found.end : found.end + 200].partition("\n")[0]
            if _ONLY_MARKS.fullmatch(rest):
                is_item = is_listing and (
                    _next_to_listed(text, start) or self._concludes_otherwise(text, found)
                )
                if not is_item:
                    return found
            if is_listing or not self._leads_its_line(text, found, rest):
                continue
            is_remark = start and not _LETTER_AND_TEXT.match(text, found.start)
            if not (self._is_discussed(text, found) or (is_remark and self._affirmed(text))):
                return found
        return None

    def _leads_its_line(self, text: str, found: Mention, rest: str) -> bool:
        """Whether a letter is followed by an explanation or more options, and not by a remark."""
        others = list(self._options.mentions(text, found.end, found.end + len(rest)))
        if others and links.link_between(text, found, others[0]) is not None:
            ends_line = _ONLY_MARKS.fullmatch(text[others[-1].end : found.end + len(rest)])
            return bool(ends_line) and not _are_a_subject(text, others)
        is_lettered = text[found.start : found.start + 2].strip("([").upper()[:1] in found.values
        mark = _PUNCTUATED.match(text, found.end) or _LETTER_AND_TEXT.match(text, found.start)
        is_set_off = mark or rest.startswith(" because")
        is_rejected = re.match(r"\W*(?:no|wrong|incorrect|false)\b", rest, re.IGNORECASE)
        return bool(is_lettered and is_set_off and not is_rejected)

    def _closing_phrase(self, text: str, start: int) -> Mention | None:
        """An option with which the reply ends, as in "So the best conductor is **C. Copper**"."""
        mentions = list(self._options.mentions(text, start, len(text)))
        if not mentions or not _ONLY_MARKS.fullmatch(text, mentions[-1].end):
            return None
        first = mentions.pop()
        last = first
        while mentions and links.link_between(text, mentions[-1], first) is not None:
            first = mentions.pop()
        lead = wording.sentence_before(text, first.start)
        is_bold = text[max(0, first.start - 2) : first.start] == "**"
        is_named = lead.endswith(("option", "choice")) or text[first.start] == "("
        is_concluded = lead and (is_bold or is_named or _CONCLUDES.search(lead))
        return last if is_concluded and not _RULES_OUT.search(lead[-40:]) else None

    def _affirmed(self, text: str) -> Mention | None:
        """All the options called right, as in "B is correct", since the last conclusion."""
        found: Mention | None = None
        for phrase in list(_IS_RIGHT.finditer(text, max(0, len(text) - _PHRASE_CHARS)))[-16:]:
            before = list(
                self._options.mentions(text, max(0, phrase.start() - 200), phrase.start() + 2)
            )
            if not before or not -2 <= phrase.start() - before[-1].end < 3:
                continue
            option, lead = before[-1], wording.sentence_before(text, before[-1].start)
            if _RULES_OUT.search(lead.rpartition(",")[2]):
                continue
            is_conclusion = re.match(r"(?:so|thus|therefore|hence|wait|actually|no)\b", lead)
            earlier = () if found is None or is_conclusion else found.values
            found = replace(option, values=tuple(dict.fromkeys((*earlier, *option.values))))
        return found


def _skip_marks(text: str, position: int) -> int:
    marks = _BEFORE_OPTION.match(text, position)
    return marks.end() if marks else position


def _are_a_subject(text: str, options: list[Mention]) -> bool:
    """Whether the first options, as a list, begin a sentence: "A and B are insulators, so C"."""
    for first, second in pairwise(options):
        if links.link_between(text, first, second) is None:
            return _WORDS_FOLLOW.match(text, first.end) is not None
    return False


def _is_first_item(text: str, found: Mention) -> bool:
    """Whether option A begins a line, and lines for B and C follow."""
    lead = text[text.rfind("\n", 0, found.start) + 1 : found.start]
    begins_line = found.values == ("A",) and not lead.strip(" *#-")
    return begins_line and _NEXT_ITEMS.match(text, found.end, found.end + 3000) is not None


def _next_to_listed(text: str, start: int) -> bool:
    """Whether the first or last line is an item of a list of options."""
    lines = text[max(0, start - 400) : start + 400].split("\n")
    own, neighbour = (lines[-1], lines[-2]) if start else (lines[0], lines[min(1, len(lines) - 1)])
    return len(own.strip("*()[]. ")) > 1 and bool(_LISTED.match(neighbour))
