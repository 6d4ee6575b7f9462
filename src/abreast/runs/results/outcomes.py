"""Each sample's reply and score, read back from the journal in input order."""

from collections.abc import Iterator
from dataclasses import dataclass

from abreast.graders import Score
from abreast.model import Request
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import ReplyEntry, Result, StoredRow
from abreast.runs.folder.turns import all_unpacked

_NO_SCORE = Score(None)
_INTERRUPTED = "not generated: the run was interrupted"
_NOT_SAVED = "not generated: the run was interrupted before this row was saved"


def is_cut(reply: ReplyEntry | Result) -> bool:
    """Whether a reply, or any turn of an episode that did not fail, reached the token limit."""
    if reply.turns and reply.finish_reason != "error":
        return any(turn.finish_reason == "length" for turn in reply.turns)
    return reply.finish_reason == "length"


@dataclass
class Outcome:
    """One sample's reply and score. docs/evaluation.md defines failed, cut and the rest."""

    reply: ReplyEntry
    score: Score
    grader_error: str | None
    needs_score: bool  # the run has a grader

    @property
    def failed(self) -> bool:
        return self.reply.error is not None

    @property
    def cut(self) -> bool:
        return is_cut(self.reply)

    @property
    def unparsed(self) -> bool:
        """A reply that was cut or out of turns before its answer counts there, and not here too."""
        return self.score.unparsed and not (self.cut or self.reply.out_of_turns)

    @property
    def unscored(self) -> bool:
        return self.needs_score and self.score.value is None and not self.failed

    @property
    def reason(self) -> str:
        """The error of the model or of the grader, or else the grader's reason."""
        return self.reply.error or self.grader_error or self.score.reason

    def result(self, row: StoredRow) -> Result:
        reply, score = self.reply, self.score
        return Result(
            id=row.id,
            sample=reply.sample,
            text=reply.text,
            token_ids=reply.token_ids,
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            label=row.label,
            answer=score.answer,
            score=score.value,
            error=reply.error or self.grader_error,
            reason=score.reason,
            unparsed=self.unparsed,
            details=score.details,
            metrics=score.metrics,
            reduced_max_tokens=reply.reduced_max_tokens,
            option_logprobs=[logprob for _, logprob in reply.option_logprobs],
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            transcript=reply.transcript,
            turns=list(all_unpacked(reply.turns)),
            out_of_turns=reply.out_of_turns,
            reward=reply.reward,
        )


def outcomes(run: Run, journal: Journal) -> Iterator[tuple[StoredRow, list[Outcome]]]:
    """Each row with its samples. A sample that the folder lacks counts as failed."""
    record = run.record

    def failure(position: int, row: StoredRow, sample: int, why: str) -> Outcome:
        reply = ReplyEntry(row=position, id=row.id, sample=sample, finish_reason="error", error=why)
        return Outcome(reply, _NO_SCORE, None, needs_score=record.grader is not None)

    def outcome(position: int, row: StoredRow, sample: int) -> Outcome:
        if (reply := journal.reply(position, sample)) is None:
            return failure(position, row, sample, _INTERRUPTED)
        graded = journal.score(position, sample) if record.grader and not reply.error else None
        score, error = (graded.score, graded.error) if graded else (_NO_SCORE, None)
        return Outcome(reply, score, error, needs_score=record.grader is not None)

    position = -1
    for position, row in enumerate(run.stored_rows()):
        yield row, [outcome(position, row, sample) for sample in range(record.samples)]
    for lost in range(position + 1, record.data.rows):  # a full disk can keep rows from the file
        row = StoredRow(id=f"#{lost}", request=Request(prompt=""))
        yield row, [failure(lost, row, sample, _NOT_SAVED) for sample in range(record.samples)]
