"""Runs the referee over both sides' replies to some of the rows."""

import logging
import time
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from abreast.diff import thresholds
from abreast.diff.refereeing.margins import RefereedReply, measure_margins, reply_tokens
from abreast.diff.sides import SamplePair, Side, SideSample
from abreast.errors import RequestError

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

KINDS = ("text", "image")
# The noise is measured on this many tokens, or on a quarter of them if that took this many rows.
_NOISE_TOKENS, _NOISE_ROWS = 256, 4
_LEAST_NOISE = 1e-4
_PROGRESS_SECONDS = 15

log = logging.getLogger(__name__)


@dataclass
class RefereeResults:
    """The referee's noise for each kind of row, and its prompts and margins for each sample."""

    referee: "Referee"
    noise: dict[str, float] = field(default_factory=dict)
    prompts: dict[SideSample, list[int]] = field(default_factory=dict)  # as the referee builds them
    replies: dict[SideSample, RefereedReply] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # one for each row that it could not read
    rows: int = 0

    def replies_of(self, side: Side) -> list[RefereedReply]:
        samples = side.samples + side.controls
        return [self.replies[sample] for sample in samples if sample in self.replies]

    def prompts_of(self, side: Side) -> list[tuple[SideSample, list[int]]]:
        return [(s, self.prompts[s]) for s in side.samples + side.controls if s in self.prompts]


def run_referee(
    referee: "Referee", pairs: list[SamplePair], controls: list[SideSample], rows: int
) -> RefereeResults:
    """Measure the rounding noise, then the margins of up to `rows` rows and of the controls."""
    refereed = RefereeResults(referee)
    groups: list[tuple[SideSample, ...]] = [*_choose(pairs, rows)]
    refereed.rows = len(groups)
    groups += [(control,) for control in controls]
    for kind in KINDS:
        samples = [a for group in groups for a in group if a.kind == kind and a.is_greedy]
        if noise := _noise(referee, list({a.row.id: a for a in samples}.values())):
            refereed.noise[kind] = noise
    logged = time.monotonic()
    for done, group in enumerate(groups):
        if time.monotonic() - logged > _PROGRESS_SECONDS:
            log.info("The referee has read %d of %d rows.", done, len(groups))
            logged = time.monotonic()
        try:
            _referee_row(refereed, group)
        except RequestError as error:
            refereed.problems.append(f"row {group[0].row.id}: {error}")
    return refereed


def _referee_row(refereed: RefereeResults, group: tuple[SideSample, ...]) -> None:
    """Record the prompt and the margins of a row's samples. Equal replies are measured once."""
    earlier: RefereedReply | None = None
    for sample in group:
        request = sample.request()
        refereed.prompts[sample] = refereed.referee.prompt_ids(request)
        if not sample.is_greedy or sample.kind not in refereed.noise:
            continue
        if earlier and _is_same_reply(earlier.sample, sample):
            earlier = replace(earlier, sample=sample)
        else:
            near_tie = thresholds.NEAR_TIE * refereed.noise[sample.kind]
            earlier = measure_margins(refereed.referee, sample, near_tie, request)
        if earlier:
            refereed.replies[sample] = earlier


def _is_same_reply(a: SideSample, b: SideSample) -> bool:
    asked = attrgetter("row.request", "row.image_files")
    replied = attrgetter("text", "result.token_ids", "result.finish_reason")
    return bool(asked(a) == asked(b) and replied(a) == replied(b))


def _choose(pairs: list[SamplePair], count: int) -> list[SamplePair]:
    """Up to `count` rows, one sample of each, with text and image rows in turn.

    Probed rows come first, then those whose scores differ, then those whose texts differ.
    """

    def rank(pair: SamplePair) -> tuple[bool, ...]:
        a, b = pair
        was_probed = a.repeat or b.repeat
        return not was_probed, a.result.score == b.result.score, a.text == b.text

    rows: dict[str | int, SamplePair] = {}
    for pair in sorted(pairs, key=rank):
        rows.setdefault(pair[0].row.id, pair)
    kinds = [[pair for pair in rows.values() if pair[0].kind == kind] for kind in KINDS]
    return [pair for pair in chain(*zip_longest(*kinds)) if pair][:count]


def _noise(referee: "Referee", samples: list[SideSample]) -> float | None:
    """The root mean square change that bfloat16 makes to the gap between the two best logits."""
    errors: list[float] = []
    rows = 0
    for sample in samples:
        tokens, _ = reply_tokens(referee, sample)
        try:
            errors += referee.rounding(sample.request(), tokens[:128]).tolist() if tokens else []
        except RequestError:  # reported later, when the row's margins are measured
            continue
        rows += 1
        if len(errors) >= (_NOISE_TOKENS if rows < _NOISE_ROWS else _NOISE_TOKENS / 4):
            break
    return max(_LEAST_NOISE, float(np.sqrt(np.mean(np.square(errors))))) if errors else None
