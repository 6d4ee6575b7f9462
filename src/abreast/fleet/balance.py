"""Moving running work to replicas that would otherwise stand idle.

A moved job goes on from the tokens that it has, so its reply does not change, and it runs in
one place at a time: racing duplicates would favour short answers.
"""

from abreast.fleet.job import Job, Moved
from abreast.fleet.replica import Replica
from abreast.model import ModelInfo

INTERVAL = 0.2
_SLOWER = 1.5  # what counts as slow, beside another replica
# A move costs a new prefill, so the job must be a long one, and it is not passed around.
_LEAST_SECONDS, _LEAST_TOKENS_LEFT, _MOST_MOVES = 0.5, 32, 3


def note_pace(replica: Replica, seconds: float, tokens: int) -> None:
    pace = seconds / tokens
    replica.pace = pace if replica.pace is None else 0.9 * replica.pace + 0.1 * pace


def rebalance(replicas: list[Replica], now: float) -> None:
    """Move some jobs. Call it only when none is waiting."""
    ready = [replica for replica in replicas if replica.state == "ready" and replica.info.exact]
    loads = {replica: replica.load for replica in ready}
    for taker in sorted(ready, key=lambda replica: replica.load):
        offers = [(_wanted(taker, giver, loads), giver) for giver in ready if giver is not taker]
        for count, giver in sorted(offers, key=lambda offer: -offer[0]):
            if jobs := _movable(giver, now)[:count] if count > 0 else []:
                for job in jobs:
                    job.prefer, job.moves = taker, job.moves + 1
                    job.interrupt(Moved())
                loads[giver] -= len(jobs)
                loads[taker] += len(jobs)
                break


def _wanted(taker: Replica, giver: Replica, loads: dict[Replica, int]) -> int:
    """How many of the giver's jobs would run faster on the taker."""
    if taker.paused or taker.suspects or kind(taker.info) != kind(giver.info):
        return 0
    ratio = giver.pace / taker.pace if giver.pace and taker.pace else 1.0
    half_the_gap = (loads[giver] - loads[taker]) // 2
    if ratio > _SLOWER:
        count = max(1, half_the_gap)
    else:
        count = half_the_gap if loads[taker] == 0 and ratio > 1 / _SLOWER else 0
    return min(count, int(taker.room) - loads[taker])


def kind(info: ModelInfo) -> tuple[object, ...]:
    """Replicas give the same tokens only if these are the same."""
    return info.engine, info.device, info.dtype, info.versions


def _movable(replica: Replica, now: float) -> list[Job]:
    jobs = [
        job
        for job in replica.jobs
        if job.tokens_left >= _LEAST_TOKENS_LEFT
        and now - job.since >= _LEAST_SECONDS
        and job.moves < _MOST_MOVES
        and not (job.interruption or job.company)
    ]
    return sorted(jobs, key=lambda job: -job.tokens_left)
