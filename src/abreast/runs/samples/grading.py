"""How a sample gets its score, and when a score from an earlier command still holds."""

import asyncio
import io

from msgspec.structs import replace

from abreast import reasoning
from abreast.errors import AbreastError, RequestError
from abreast.file_hash import digest
from abreast.graders import Grader, Score
from abreast.row import Response, Row
from abreast.runs.folder.schema import ReplyEntry, RunRecord, ScoreEntry, StoredRow
from abreast.runs.samples.judges import start_judge


def score_key(record: RunRecord, row: StoredRow) -> str | None:
    """A hash of what decides a score, apart from the reply. None if the run has no grader."""
    if (grader := record.grader) is None:
        return None
    columns = {} if record.task.get("pairwise") else row.columns  # its pairs do not alter a score
    return digest([grader.name, grader.fingerprint, row.label, row.choices, columns])


async def grade_reply(
    grader: Grader, row: Row, reply: ReplyEntry, key: str, is_pairwise: bool
) -> ScoreEntry:
    """The journal entry with a reply's score. If the grader fails, the sample is unscored."""
    graded = ScoreEntry(row=reply.row, sample=reply.sample, key=key, score=Score(None))
    text = reasoning.OPEN + reply.text if reply.began_in_reasoning else reply.text
    given = row.responses[reply.sample] if row.responses else None
    if given and given.text:
        given = replace(given, text=reasoning.after_prompt(row.prompt, given.text))
    await start_judge(grader)
    try:
        response = given or Response(
            text,
            cut=reply.finish_reason == "length",
            option_logprobs=reply.option_logprobs,
            reasoning=reply.reasoning,
            tool_calls=tuple(reply.tool_calls),
            transcript=tuple(reply.transcript),
            reward=reply.reward,
        )
        if is_pairwise:
            response = await asyncio.to_thread(_resized_to_source, row, response)
        score = await grader.grade(row, response)
        if not isinstance(score, Score):
            raise AbreastError(f"it returned {score!r:.80}, and not a Score")
        graded.score = score
    except Exception as error:  # a user's grader may raise anything
        kind = "" if isinstance(error, AbreastError) else f"{type(error).__name__}: "
        graded.error = f"the grader failed: {kind}{error}"
    return graded


def _resized_to_source(row: Row, response: Response) -> Response:
    """The edited image at the size of its source image, as EditReward-Bench judges it."""
    from abreast.images import open_image

    try:
        size, edited = open_image(row.request.images[0]).size, open_image(response.image or b"")
    except (RequestError, IndexError):
        return response  # the judge reports what is wrong with it
    if edited.size == size:
        return response
    file = io.BytesIO()
    edited.resize(size).save(file, "PNG", compress_level=1)
    return Response(image=file.getvalue())
