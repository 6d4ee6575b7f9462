"""Everything about a run that can be checked before a model loads."""

import copy
import hashlib
import os
from array import array
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import msgspec

from abreast.data import Rows, Task, resolve_task
from abreast.data.task import Data, make_sampling
from abreast.errors import RequestError, UsageError
from abreast.file_hash import digest, sorted_json
from abreast.graders import Grader, GraderSpec, load_grader
from abreast.graders.grader import capabilities_of
from abreast.graders.label_kinds import LabelKinds
from abreast.graders.registry import BUILTIN
from abreast.plurals import counted
from abreast.row import Row
from abreast.runs.folder.rows import to_stored_row, with_tools
from abreast.runs.folder.schema import (
    MAX_ROW_SAMPLES,
    MAX_SAMPLES,
    GraderRecord,
    RunRecord,
    StoredRow,
)
from abreast.runs.folder.spool import RowSpool
from abreast.runs.samples.judges import grader_record
from abreast.tools import Toolkit, reset_arguments, spec_name

_PROMPT_SETTINGS = (
    "prompt_template", "system", "chat_template", "chat_template_kwargs", "processor_kwargs",
)  # fmt: skip


class Plan:
    """A task with its rows and grader. Making one reads all the data, to find errors early.

    `grader` is None to use the task's or infer one, and False for no grading.
    """

    def __init__(
        self,
        data: Data,
        settings: Mapping[str, Any],
        *,
        grader: GraderSpec | Literal[False] | None = None,
        limit: int | None = None,
        with_responses: bool = False,
    ) -> None:
        self.task, self.toolkit = _task_and_toolkit(data, settings, with_responses)
        own = self.task.grader or ("environment" if self.toolkit.gives_rewards else None)
        self._spec = own if grader is None else grader
        if self._spec == "environment" and not self.toolkit.gives_rewards:
            raise UsageError("the environment grader needs an --environment that has get_reward")
        self.grader = load_grader(self._spec) if self._spec else None
        if self.task.pairwise or (self.grader and self.grader.name == "edit"):
            self.task = _with_edited_column(self.task, with_responses)
            with_responses = True
        objects = None if isinstance(data, str | os.PathLike) else data
        self.samples = 0 if with_responses else self.task.samples
        self._labels = LabelKinds(has_tools=bool(self.toolkit.schemas))
        self._has_episode_rows = False
        self._read(Rows(self.task, objects, limit=limit, with_responses=with_responses))
        _check_size(len(self.keys), self.samples)
        if self._spec is not False:
            if settings.get("pass_at") is not None:  # a task's own k above --samples is skipped
                check_pass_at(self.task.pass_at, self.samples)
            self.grader = checked_grader(self.grader, self._labels, self.task.source or "the data")

    async def aclose(self) -> None:
        """Close the tools, and the grader unless the caller passed it in as an object."""
        self.toolkit.close()
        if self.grader is not None and self.grader is not self._spec:
            await self.grader.aclose()

    def basis(self) -> dict[str, Any]:
        """The task's part of `RunRecord.basis`, which must match for a run to resume."""
        basis = {name: getattr(self.task, name) for name in _PROMPT_SETTINGS}
        basis["examples"] = digest(self.rows.examples) if self.rows.examples else None
        if self.task.scoring == "likelihood":  # a default is left out, as older runs lack the key
            basis |= {"scoring": "likelihood", "likelihood_of": self.task.likelihood_of}
        basis |= self.toolkit.basis
        if schemas := self.toolkit.schemas:
            basis["tool_schemas"] = digest(schemas)
        if self.task.max_turns:
            basis["max_turns"] = self.task.max_turns
        if self.task.tool_choice != "auto":
            basis["tool_choice"] = self.task.tool_choice
        return dict(msgspec.json.decode(msgspec.json.encode(basis | self.sampling())))

    def sampling(self) -> dict[str, Any]:
        return msgspec.structs.asdict(make_sampling(self.task.sampling))

    async def grader_record(self) -> GraderRecord | None:
        return await grader_record(self.grader, inferred=not self._spec) if self.grader else None

    def row_key(self, row: StoredRow) -> int:
        """A hash of the parts of a row that decide its replies.

        The label is not one of them, except that an environment is given every column.
        """
        parts: list[Any] = [str(row.id), row.request, row.image_files, row.responses]
        parts += row.edited_files
        parts += [row.later_turns] if row.later_turns else []
        parts += [row.columns] if self.toolkit.environment else []
        return int(digest(parts), 16)

    def as_read_by(self, record: RunRecord) -> "Plan":
        """This plan with its rows as that run read them, which may be from before episodes."""
        is_same = record.with_episodes or not (self._has_episode_rows and self.toolkit.is_empty)
        return self if is_same else self._without_episodes

    @cached_property
    def _without_episodes(self) -> "Plan":
        plan = copy.copy(self)
        with suppress(UsageError):  # then no run was made of these rows
            plan._read(self.rows.without_episodes())
            return plan
        return self

    def _read(self, rows: Rows) -> None:
        self.rows, self.spool = rows, RowSpool()
        self.keys = array("Q")  # of each row: see `row_key`
        self.fingerprint = self._scan()

    def _check_episode(self, row: Row) -> None:
        calls = (response.tool_calls for response in row.responses if response)
        self._has_episode_rows |= bool(row.request.tools or row.later_turns or any(calls))
        try:
            with_tools(row.request, self.toolkit.schemas, self.task.tool_choice)
            if environment := self.toolkit.environment:
                environment.check("reset", reset_arguments(row, row.request))
        except (RequestError, UsageError) as error:
            raise UsageError(f"row {row.id!r:.40}: {error}") from None
        if row.request.messages is None and not self.toolkit.is_empty:
            raise UsageError(f"row {row.id!r:.40} is raw text, and an episode needs a chat")

    def _scan(self) -> str:
        """Check each row and collect its key. Returns the fingerprint of all rows."""
        everything = hashlib.sha256()
        for row in self.rows:
            line = to_stored_row(row)
            try:
                everything.update(sorted_json(line))
            except (UnicodeEncodeError, TypeError, OverflowError) as error:
                raise UsageError(f"row {row.id!r} cannot be written as JSON: {error}") from None
            self.keys.append(self.row_key(line))
            self.spool.add(line)
            if self._spec is not False:
                self._labels.add(row)
            check_gradable(self.grader, row)
            self._check_episode(row)
            if self.task.scoring == "likelihood" and not row.responses:
                _check_likelihood(self.task, row)
            self.samples = self.samples or len(row.responses)
            if row.responses and len(row.responses) != self.samples:
                raise UsageError(
                    f"row {row.id!r} has {counted(len(row.responses), 'response')} and the first "
                    f"row has {self.samples}; give every row as many, with null for a missing one"
                )
        return "sha256:" + everything.hexdigest()[:16]


def _task_and_toolkit(
    data: Data, settings: Mapping[str, Any], with_responses: bool
) -> tuple[Task, Toolkit]:
    """The task and its loaded tools. Of functions in `settings`, the task keeps only the names."""
    tools, environment = settings.get("tools"), settings.get("environment")
    if not (tools is None or isinstance(tools, list | tuple)):
        tools = [tools]
    names = {"tools": tools and list(map(spec_name, tools))}
    task = resolve_task(
        data, {**settings, **names, "environment": environment and spec_name(environment)}
    )
    if with_responses or task.pairwise:  # nothing is generated, so no tool is imported
        task = msgspec.structs.replace(task, tools=[], environment=None, tool_choice="auto")
        return task, Toolkit([], None, task.tool_timeout)
    if task.scoring == "likelihood" and (task.tools or task.environment):
        raise UsageError("scoring by likelihood generates nothing, so it can use no tools")
    if settings.get("likelihood_of") == "letters" and task.scoring != "likelihood":
        raise UsageError("--likelihood-of has no effect without --scoring likelihood")
    return task, Toolkit(tools or task.tools, environment or task.environment, task.tool_timeout)


def checked_grader(grader: Grader | None, labels: LabelKinds, source: str) -> Grader:
    """The named grader, or else the one that the labels call for."""
    inferred = labels.grader()
    if inferred is None and (grader is None or _needs_label(grader)):
        raise UsageError(
            f"{source} has no answers to grade against. Name their column with "
            "--column answer=NAME, name a --grader that needs none (such as code or ifeval), "
            "or use `abreast generate`"
        )
    return grader or load_grader(inferred or "")


def check_gradable(grader: Grader | None, row: Row) -> None:
    """Raise UsageError for a row that the grader says it can never grade."""
    if grader and (check := capabilities_of(grader).check_row):
        try:
            check(row)
        except UsageError as error:
            raise UsageError(f"row {row.id!r:.40}: {error}") from None


def _check_likelihood(task: Task, row: Row) -> None:
    if task.samples > 1:
        raise UsageError("scoring by likelihood gives every sample the same pick: use --samples 1")
    if row.request.images:
        raise UsageError(
            f"row {row.id!r:.40} has images, which cannot be scored by likelihood: "
            "use --scoring generate"
        )


def _needs_label(grader: Grader) -> bool:
    """Whether data without labels is refused for this grader. For a user's own, it never is."""
    return grader.name in BUILTIN and capabilities_of(grader).needs_label


def _check_size(rows: int, samples: int) -> None:
    if rows * samples > MAX_SAMPLES:
        raise UsageError(
            f"{rows:,} rows of {samples:,} samples are more than the {MAX_SAMPLES:,} that a run "
            "can hold: lower --samples, or split the data"
        )
    if samples > MAX_ROW_SAMPLES:
        raise UsageError(
            f"{samples:,} samples of one row are more than the limit of {MAX_ROW_SAMPLES:,}: "
            "lower --samples, and get more from further runs with another --seed"
        )


def check_pass_at(ks: list[int], samples: int) -> None:
    for k in ks:
        if not (isinstance(k, int) and k >= 1):
            raise UsageError(f"--pass-at takes a whole number from 1, not {k!r}")
        if k > samples:
            raise UsageError(
                f"pass@{k} needs {k:,} or more samples of each row, and this run has {samples:,}: "
                f"generate them with --samples {k}"
            )


def _with_edited_column(task: Task, with_responses: bool) -> Task:
    """The task, set to read its response column as edited images."""
    if not (with_responses or task.pairwise):
        raise UsageError(
            "the edit grader scores edited images, which a language model does not make: "
            "give the data to `abreast grade`"
        )
    named = {"edited": task.columns["response"]} if task.columns.get("response") else {}
    return msgspec.structs.replace(task, columns=named | task.columns | {"response": ""})
