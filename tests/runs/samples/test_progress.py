import asyncio
from types import SimpleNamespace

import pytest

from abreast import Chunk
from abreast.runs.samples.progress import Progress, show_progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("abreast.runs.samples.progress.time", clock)
    return clock


def answer(progress, clock, count, **chunk):
    """Replies that take a second each."""
    for _ in range(count):
        with progress.track(1000) as reply:
            clock.now += 1
            progress.add_chunk(reply, Chunk(finish_reason="stop", **chunk))
        progress.add_reply(failed=False)


def test_far_from_the_end_the_pace_gives_the_time_left(clock):
    progress = Progress("t", total=1000, reused=390, started=0)
    answer(progress, clock, 10, completion_tokens=10)
    with progress.track(1000):
        assert progress.describe() == "400/1,000 done, 10 tokens/s, 0:10:00 left"


@pytest.mark.parametrize("streams", [True, False])
def test_a_long_last_reply_may_run_to_its_budget(clock, streams):
    progress = Progress("t", total=10, reused=0, started=0)
    answer(progress, clock, 9, completion_tokens=10)
    with progress.track(1000) as reply:
        progress.add_chunk(reply, Chunk())
        clock.now += 9
        progress.add_chunk(reply, Chunk(token_ids=[0] * 90 * streams))
        assert progress.describe().endswith("0:00:02 to 0:01:31 left")


def test_no_time_is_given_for_last_replies_of_unknown_speed(clock):
    progress = Progress("t", total=10, reused=0, started=0)
    answer(progress, clock, 9)
    with progress.track(1000):
        assert progress.describe() == "9/10 done"


def test_kept_scores_do_not_count_as_speed(clock):
    progress = Progress("t", total=100, reused=100, generates=False, grades=True, started=0)
    for kept in [True] * 89 + [False]:
        progress.add_score(1, kept)
    clock.now = 6
    assert progress.describe() == "90/100 done, 0:01:00 left, score 1.000"


def test_a_grader_that_lags_is_shown(clock):
    progress = Progress("t", total=3, reused=3, grades=True, started=0)
    progress.add_score(1)
    assert progress.describe() == "3/3 done, 2 to grade, score 1.000"


async def test_plain_lines_name_a_finished_run_once(monkeypatch, capsys):
    monkeypatch.setattr("abreast.runs.samples.progress._LINE_SECONDS", (0,))
    async with show_progress([Progress("a", total=1, reused=1), Progress("b", total=1, reused=0)]):
        for _ in range(5):
            await asyncio.sleep(0)
    lines = capsys.readouterr().err.splitlines()
    assert lines.count("a: 1/1 done") == 1 < lines.count("b: 0/1 done")
