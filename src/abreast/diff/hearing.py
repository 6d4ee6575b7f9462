"""Which side is off? The referee reads both sides' replies to a sample of the rows."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from abreast.diff import limits
from abreast.diff.reading import Reading, read, reply_tokens
from abreast.diff.sides import Answer, Pair, Side
from abreast.errors import RequestError

if TYPE_CHECKING:
    from abreast.engine.referee import Referee

KINDS = ("text", "image")
_NOISE_TOKENS, _NOISE_ROWS = 256, 4  # measuring the noise stops at the first of these
_LEAST_NOISE = 1e-4
_PROGRESS_SECONDS = 15

_log = logging.getLogger(__name__)


@dataclass
class Hearing:
    referee: "Referee"
    noise: dict[str, float] = field(default_factory=dict)
    prompts: dict[Answer, list[int]] = field(default_factory=dict)  # as the referee builds them
    readings: dict[Answer, Reading] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # one for each row that it could not read
    rows: int = 0

    def readings_of(self, side: Side) -> list[Reading]:
        answers = side.answers + side.controls
        return [self.readings[answer] for answer in answers if answer in self.readings]

    def prompts_of(self, side: Side) -> dict[Answer, list[int]]:
        return {a: self.prompts[a] for a in side.answers + side.controls if a in self.prompts}


def hear(referee: "Referee", pairs: list[Pair], controls: list[Answer], rows: int) -> Hearing:
    hearing = Hearing(referee)
    groups: list[tuple[Answer, ...]] = [*_choose(pairs, rows)]
    hearing.rows = len(groups)
    groups += [(control,) for control in controls]
    for kind in KINDS:
        answers = [a for group in groups for a in group if a.kind == kind and a.is_greedy]
        if noise := _noise(referee, list({a.row.id: a for a in answers}.values())):
            hearing.noise[kind] = noise
    for group in _with_progress(groups):
        try:
            _hear(hearing, group)
        except RequestError as error:
            hearing.problems.append(f"row {group[0].row.id}: {error}")
    return hearing


def _hear(hearing: Hearing, group: tuple[Answer, ...]) -> None:
    earlier: Reading | None = None
    for answer in group:
        request = answer.request()
        hearing.prompts[answer] = hearing.referee.prompt_ids(request)
        if not answer.is_greedy or answer.kind not in hearing.noise:
            continue
        if earlier and _same(earlier.answer, answer):
            earlier = replace(earlier, answer=answer)
        else:
            near_tie = limits.NEAR_TIE * hearing.noise[answer.kind]
            earlier = read(hearing.referee, answer, near_tie, request)
        if earlier:
            hearing.readings[answer] = earlier


def _same(a: Answer, b: Answer) -> bool:
    parts = attrgetter(
        "row.request", "row.image_files", "text", "result.token_ids", "result.finish_reason"
    )
    return bool(parts(a) == parts(b))


def _choose(pairs: list[Pair], count: int) -> list[Pair]:
    """One sample of a row, and both kinds of row. Those that say most about the gap come first."""

    def rank(pair: Pair) -> tuple[bool, ...]:
        a, b = pair
        was_probed = a.repeat or b.repeat
        return not was_probed, a.result.score == b.result.score, a.text == b.text

    rows: dict[str | int, Pair] = {}
    for pair in sorted(pairs, key=rank):
        rows.setdefault(pair[0].row.id, pair)
    kinds = [[pair for pair in rows.values() if pair[0].kind == kind] for kind in KINDS]
    return [pair for pair in chain(*zip_longest(*kinds)) if pair][:count]


def _noise(referee: "Referee", answers: list[Answer]) -> float | None:
    """The root mean square of what bfloat16 does to this model's choices on these rows."""
    errors: list[float] = []
    rows = 0
    for answer in answers:
        tokens, _ = reply_tokens(referee, answer)
        try:
            errors += referee.rounding(answer.request(), tokens[:128]).tolist() if tokens else []
        except RequestError:  # reading the row fails too, and says so
            continue
        rows += 1
        if len(errors) >= _NOISE_TOKENS or (
            rows >= _NOISE_ROWS and len(errors) >= _NOISE_TOKENS / 4
        ):
            break
    return max(_LEAST_NOISE, float(np.sqrt(np.mean(np.square(errors))))) if errors else None


def _with_progress(groups: list[tuple[Answer, ...]]) -> Iterator[tuple[Answer, ...]]:
    said = time.monotonic()
    for done, group in enumerate(groups):
        if time.monotonic() - said > _PROGRESS_SECONDS:
            _log.info("The referee has read %d of %d rows.", done, len(groups))
            said = time.monotonic()
        yield group
