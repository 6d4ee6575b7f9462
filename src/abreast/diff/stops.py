"""Faults of sampling that show in the replies themselves, with no referee."""

from collections.abc import Iterator

from abreast.diff import limits
from abreast.diff.result import Finding, Letter
from abreast.diff.sides import Answer, Pair, shared_length

DEFAULTS = (
    "Look for a default or an override on the server, such as the model's "
    "generation_config.json (vLLM: --generation-config vllm; SGLang: --sampling-defaults openai)."
)
STOPS = "Compare the engine's end tokens and default stop strings with the model's own."


def check_replies(letter: Letter, pairs: list[Pair]) -> Iterator[Finding]:
    """Of the side that comes first in each pair."""
    mine = [answer for answer, _ in pairs]
    if capped := [answer for answer, other in pairs if _is_capped(answer, other)]:
        first = capped[0].result
        said = (
            f"{len(capped)} of its replies were cut short of their budget: row {first.id} after "
            f"{first.completion_tokens} of {capped[0].sampling.max_tokens} tokens."
        )
        yield _finding(letter, capped, said, "Look for a cap on output tokens or on the context.")
    if leaked := [answer for answer, other in pairs if _leaks(answer) and not _leaks(other)]:
        said = f"{len(leaked)} of its replies hold a stop string that should have ended them."
        yield _finding(letter, leaked, said, "Check that `stop` reaches the engine.")
    repeated = [
        (a, a.repeat.text) for a in mine if a.repeat and a.is_greedy and not a.result.sample
    ]
    if limits.part_early(repeated):
        changed = [answer for answer, text in repeated if not answer.text.startswith(text)]
        said = (
            f"It is not greedy: asked again with another seed, it soon changes {len(changed)} "
            f"of {len(repeated)} replies."
        )
        yield _finding(letter, changed, said, DEFAULTS)


def check_endings(letter: Letter, pairs: list[Pair]) -> Iterator[Finding]:
    """Replies that end where the other side's go on. Only a referee knows which is right."""
    alike = [(a, b) for a, b in pairs if a.row.request == b.row.request and a.is_greedy]
    early = [
        (a, b.text[len(a.text) :])
        for a, b in alike
        if a.result.finish_reason == "stop" and b.text.strip() != a.text.strip()
        if b.text.startswith(a.text)
    ]
    if len(early) > max(1, limits.allowed(len(alike), limits.ODD_ROW)):
        rests = [rest[:20] for _, rest in early]
        following = rests[0][: shared_length(*rests)]
        where = f", each time before {following!r}" if following else ""
        said = f"{len(early)} of {letter}'s replies end where the other side's go on{where}."
        yield _finding(None, [answer for answer, _ in early], said, STOPS)


def _leaks(answer: Answer) -> bool:
    sampling = answer.sampling
    return not sampling.min_tokens and any(stop in answer.text for stop in sampling.stop)


def _is_capped(answer: Answer, other: Answer) -> bool:
    result = answer.result
    budget = result.reduced_max_tokens or answer.sampling.max_tokens
    # Engines differ by a token in how they count the last one.
    most = min(budget, other.result.completion_tokens or 0) - 1
    return result.finish_reason == "length" and 0 < (result.completion_tokens or 0) < most


def _finding(letter: Letter | None, answers: list[Answer], said: str, advice: str) -> Finding:
    smallest = min(answers, key=lambda a: (a.prompt_tokens or 0) + a.tokens_in(len(a.text)))
    return Finding(
        cause="sampling", side=letter, evidence=[said], advice=advice, row=smallest.row.id
    )
