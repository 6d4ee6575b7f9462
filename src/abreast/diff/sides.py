"""The two sides of a comparison: finished runs, paired sample by sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from abreast.diff.live import Probe, probe_request, read_probes
from abreast.diff.result import SideId
from abreast.errors import UsageError
from abreast.model import Chunk, Request, Sampling
from abreast.plurals import counted
from abreast.runs import Run
from abreast.runs.folder.schema import SUMMARY, Result, StoredRow


@dataclass(eq=False)
class SideSample:
    """One sample on one side: its row and its result."""

    run: Run
    row: StoredRow
    result: Result
    repeat: Chunk | None = None  # a live side's second reply to the same row
    is_control: bool = False  # the row was asked without its images

    @property
    def text(self) -> str:
        return self.result.text

    @property
    def failed(self) -> bool:
        return self.result.finish_reason == "error"

    @property
    def kind(self) -> str:
        return "image" if self.row.image_files and not self.is_control else "text"

    @property
    def sampling(self) -> Sampling:
        return self.row.request.sampling

    @property
    def is_greedy(self) -> bool:
        """Whether the reply was generated greedily and without a grammar or a bias."""
        sampling = self.sampling
        rules = sampling.json_schema, sampling.regex, sampling.choice, sampling.logit_bias
        is_free = rules == (None,) * 4 and self.row.request.tool_choice in ("auto", "none")
        is_generated = not self.result.option_logprobs
        return is_generated and is_free and (sampling.temperature == 0 or sampling.top_k == 1)

    @property
    def prompt_ids(self) -> list[int] | None:
        return self.repeat.prompt_token_ids if self.repeat else None

    @property
    def prompt_tokens(self) -> int | None:
        return len(self.prompt_ids) if self.prompt_ids else self.result.prompt_tokens or None

    def request(self) -> Request:
        request = self.run.request(self.run.with_images(self.row), self.result.sample)
        return probe_request(request, True) if self.is_control else request

    def tokens_in(self, characters: int) -> float:
        """An estimate of the tokens in the reply's first `characters` characters."""
        tokens = self.result.completion_tokens or len(self.text) / 4
        return tokens * characters / max(1, len(self.text))


SamplePair = tuple[SideSample, SideSample]


@dataclass
class Side:
    """One of the two runs. Its `controls` are image rows that were asked without their images."""

    id: SideId
    name: str
    run: Run
    samples: list[SideSample] = field(default_factory=list)  # in the same order as the other side's
    controls: list[SideSample] = field(default_factory=list)


def pair_up(a: Side, b: Side, limit: int | None) -> list[str]:
    """Fill both sides with the samples that they share. Returns a note on those left out."""
    first, second = _samples(a, limit), _samples(b, None)
    shared = [key for key in first if key in second]
    if not shared:
        raise UsageError(f"{a.name} and {b.name} have no row id in common; use the same data")
    a.samples, b.samples = [first[key] for key in shared], [second[key] for key in shared]
    alone = len(first) - len(shared) + (0 if limit else len(second) - len(shared))
    samples, verb = counted(alone, "sample"), "is" if alone == 1 else "are"
    return [f"{samples} that only one side was asked {verb} left out."] if alone else []


def answered(a: Side, b: Side) -> list[SamplePair]:
    """The pairs in which neither side failed."""
    pairs = zip(a.samples, b.samples, strict=True)
    return [(x, y) for x, y in pairs if not (x.failed or y.failed)]


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """How many leading items the sequences have in common."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def _samples(side: Side, limit: int | None) -> dict[tuple[str, int], SideSample]:
    run = side.run
    count = min(run.record.data.rows, limit or run.record.data.rows)
    if not (run.path / SUMMARY).exists():
        raise UsageError(f"{run.path} is not finished; run its command again to finish it")
    rows = {str(row.id): row for row in islice(run.stored_rows(), count)}
    has_turns = any(row.later_turns for row in rows.values())
    if has_turns or run.record.tools or run.record.basis.get("environment"):
        raise UsageError(
            f"{run.path} holds episodes, and diff compares single replies: use `abreast compare`"
        )
    probes = [probe for probe in read_probes(run) if str(probe.id) in rows]
    repeats = {str(probe.id): probe.reply for probe in probes if not probe.without_images}
    side.controls = [_control(run, rows[str(p.id)], p) for p in probes if p.without_images]
    return {
        (key, result.sample): SideSample(run, rows[key], result, repeats.get(key))
        for result in run.results()
        if (key := str(result.id)) in rows
    }


def _control(run: Run, row: StoredRow, probe: Probe) -> SideSample:
    reply = probe.reply
    result = Result(
        id=row.id,
        sample=0,
        text=reply.text,
        token_ids=reply.token_ids,
        finish_reason=reply.finish_reason or "error",
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        label=None,
        answer=None,
        score=None,
        error=None,
    )
    return SideSample(run, row, result, reply, is_control=True)
