"""What a run folder's files hold. docs/run-folder.md describes them.

Old folders must stay readable: add fields only with defaults, and never change a field's meaning.
"""

from typing import Any, Literal

from msgspec import Struct, convert

from abreast.graders import Score
from abreast.model import FinishReason, Message, ModelInfo, ToolCall
from abreast.row import Row
from abreast.tool_schemas import ToolSchema

FORMAT = 1
# Raise this when a release changes the prompt, stop or reply text of some model, and name the
# change in `ModelInfo.corrections`. Even a finished run then starts its model once, to check.
REPLY_RULES = 1
MAX_SAMPLES = 100_000_000  # in a run: the journal's index takes up to 25 bytes of memory for each
MAX_ROW_SAMPLES = 100_000  # of one row, whose replies are in memory together for the summary

RECORD, ROWS, IMAGES, JOURNAL = "run.json", "rows.jsonl", "images", "journal.jsonl"
RESULTS, SUMMARY, REPORT = "results.jsonl", "summary.json", "report.html"
FILES = (RECORD, ROWS, JOURNAL, RESULTS, SUMMARY, REPORT)

ReplyStatus = Literal["stop", "length", "error"]


class DataRecord(Struct, kw_only=True):
    """Where the rows came from."""

    source: str | None
    rows: int  # rows.jsonl has more if an earlier command had a higher limit
    limit: int | None
    fingerprint: str
    columns: dict[str, list[str]]  # for each role, the columns that it was read from


class GraderRecord(Struct, kw_only=True):
    """The grader that gave the scores."""

    name: str
    inferred: bool
    fingerprint: str | None
    model: str | None = None  # the judge model, if the grader has one
    settings: Any = None
    score_range: tuple[float, float] = (0, 1)
    notes: tuple[str, ...] = ()


class StartRecord(Struct, kw_only=True):
    """The model and fleet of one command that generated replies."""

    time: str
    info: ModelInfo
    fleet: dict[str, Any]
    versions: dict[str, str]


class _TaskKeys(Struct):
    """The keys of `RunRecord.task` that are read back."""

    name: str
    grader: str | None
    by: list[str]
    pass_at: list[int] = []
    tool_choice: str = "auto"


class RunRecord(Struct, kw_only=True):
    """run.json"""

    format: int = FORMAT
    model: str | None  # None: the responses came with the data
    basis: dict[str, Any]  # everything, apart from the rows, that decides the replies
    task: dict[str, Any]
    sampling: dict[str, Any]
    samples: int
    data: DataRecord
    grader: GraderRecord | None
    versions: dict[str, str]
    notes: list[str] = []
    starts: list[StartRecord] = []
    reply_rules: int = 0  # the REPLY_RULES under which the replies were made or checked
    date: str | None = None  # what the chat template takes as today, if it prints the date
    tools: list[ToolSchema] = []  # those of `--tools` and the environment, which every row gets
    with_episodes: bool = False  # False: the rows' tools went to the template, and turns nowhere

    def __post_init__(self) -> None:
        """Check what the types cannot, because the file may be anyone's."""
        convert(self.task, _TaskKeys)
        rows, samples = self.data.rows, self.samples
        if not (rows > 0 and 0 < samples <= MAX_ROW_SAMPLES and rows * samples <= MAX_SAMPLES):
            raise ValueError(f"no run has {rows:,} rows of {samples:,} samples")


class StoredRow(Row, frozen=True, kw_only=True, omit_defaults=True):
    """A line of rows.jsonl. The request's images are these files of the images folder."""

    image_files: tuple[str, ...] = ()
    edited_files: tuple[str | None, ...] = ()  # the images of `responses`, if they have any


class Turn(Struct, kw_only=True, omit_defaults=True):
    """One of an episode's replies. The ids are empty if a server gave none."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int | None
    completion_tokens: int | None
    seed: int
    reduced_max_tokens: int | None = None
    shared_ids: int = 0  # only in the journal: see turns.py


class StepEntry(Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="step"):
    """A journal line with one message of an unfinished episode. It replaces all later steps."""

    row: int
    sample: int
    step: int  # from 0. With an environment, the first holds what `reset` returned.
    message: Message
    turn: Turn | None = None  # if the model wrote it
    text: str | None = None  # the reply with its reasoning, if that is not the message's content


class ReplyEntry(Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="generated"):
    """A journal line with a sample's reply. It replaces every earlier line about that sample."""

    row: int  # position in rows.jsonl
    id: str | int
    sample: int
    finish_reason: ReplyStatus
    text: str = ""
    token_ids: list[int] = []
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None
    reduced_max_tokens: int | None = None
    began_in_reasoning: bool = False  # the prompt opened a reasoning tag that `text` never closes
    option_logprobs: tuple[tuple[str, float], ...] = ()  # as in Response
    reasoning: str = ""
    tool_calls: list[ToolCall] = []  # of all turns
    transcript: list[Message] = []  # these four are an episode's
    turns: list[Turn] = []
    out_of_turns: bool = False
    reward: float | None = None
    seed: int | None = None
    replica: int | None = None
    started: float | None = None  # seconds since 1970
    ended: float | None = None


class ScoreEntry(Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="graded"):
    """A journal line with a sample's score. It replaces that sample's earlier scores."""

    row: int
    sample: int
    key: str  # a hash of the grader and of the row's label, choices and columns
    score: Score
    error: str | None = None  # the grader itself failed


class Result(Struct, kw_only=True, omit_defaults=True):
    """A line of results.jsonl. It has no times and no replica, so equal runs give equal files."""

    id: str | int
    sample: int
    text: str
    token_ids: list[int]
    finish_reason: ReplyStatus
    prompt_tokens: int | None
    completion_tokens: int | None
    label: str | tuple[str, ...] | None
    answer: str | None
    score: float | None
    error: str | None
    reason: str = ""
    unparsed: bool = False
    details: dict[str, Any] = {}
    metrics: dict[str, float | tuple[float, ...]] = {}
    reduced_max_tokens: int | None = None
    option_logprobs: list[float] = []  # in the order of the choices, if scored by likelihood
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    transcript: list[Message] = []
    turns: list[Turn] = []
    out_of_turns: bool = False
    reward: float | None = None


class Estimate(Struct, frozen=True, kw_only=True):
    """A mean over rows. One row gives no standard error."""

    score: float
    stderr: float | None
    interval: tuple[float, float] | None  # 95%
    rows: int


class Agreement(Struct, frozen=True, kw_only=True):
    """How often a judge preferred the better of two edits: the mean over types of task."""

    accuracy: float | None
    pairs: int
    unscored: int  # pairs left out, because one of their edits has no score


class Summary(Struct, kw_only=True):
    """summary.json. Counts are of samples."""

    model: str | None
    task: str
    grader: str | None
    grader_inferred: bool = False
    score: float | None = None
    stderr: float | None = None
    interval: tuple[float, float] | None = None
    score_if_missing_are_zero: float | None = None
    rows: int = 0
    samples: int = 0
    scored: int = 0
    correct: int | None = None  # None unless every score is 0 or 1
    cut: int = 0
    unparsed: int = 0
    failed: int = 0
    unscored: int = 0
    grader_errors: int = 0  # among the unscored
    reduced_budget: int = 0
    out_of_turns: int = 0
    turns: int = 0  # the replies in episodes
    tool_calls: int = 0
    metrics: dict[str, Estimate] = {}
    pass_at: dict[int, Estimate] = {}
    majority: Estimate | None = None
    by: dict[str, dict[str, Estimate]] = {}
    pairwise: dict[str, Agreement] = {}  # by dimension
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # Of the latest command alone:
    generated: int = 0
    reused: int = 0
    tokens_per_second: float | None = None
    tokens_per_step: float | None = None  # of one reply: above 1 with accepted drafts
    problems: list[str] = []  # the first few samples that failed or got no score, and why
    notes: list[str] = []
