"""The flags of the `judge` and `edit` graders."""

import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

from abreast.capabilities import capabilities
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.groups import flag_name, given, panel
from abreast.data.formats.text import TextFile
from abreast.errors import UsageError
from abreast.graders.judges.base import BaseJudge
from abreast.graders.registry import JUDGES
from abreast.model import Model

_ONLY_FOR = {"rubric": "judge", "quality_sees": "edit", "edit_prompts": "edit"}

_flag = panel("Judge")


@dataclass
class JudgeFlags:
    """A judge's settings. None means that a flag was not given."""

    rubric: Annotated[
        str | None, _flag("What `judge` rates, as text or a file.", show_default="correctness")
    ] = None
    score_range: Annotated[
        str | None, _flag("The judge's scale.", show_default="10; edit 25", metavar="[LOW-]HIGH")
    ] = None
    passes: Annotated[int | None, _flag("Verdicts to average.", show_default="1")] = None
    judge_temperature: Annotated[
        float | None, _flag("Its temperature.", show_default="0.7; 0 for one pass of `judge`")
    ] = None
    judge_seed: Annotated[int | None, _flag("The first pass's seed.", show_default="42")] = None
    judge_max_tokens: Annotated[int | None, _flag("Its longest reply.", show_default="512")] = None
    judge_retries: Annotated[
        int | None, _flag("More tries after a reply that cannot be read.", show_default="2")
    ] = None
    free_decoding: Annotated[
        bool, _flag("Do not constrain the judge to the JSON schema.", "--free-decoding")
    ] = False
    quality_sees: Annotated[
        str | None,
        _flag(
            "Images in `edit`'s quality call: edited or both.", show_default="edited; serve both"
        ),
    ] = None
    edit_prompts: Annotated[
        str | None,
        _flag("general, editscore or editscore-qwen3.", show_default="by the model's name"),
    ] = None

    def judge(self, name: str, model: Model, **defaults: Any) -> BaseJudge:
        flags = given(self)
        for flag in flags:
            if _ONLY_FOR.get(flag, name) != name:
                raise UsageError(f"{flag_name(flag)} is for the {_ONLY_FOR[flag]} grader")
        if flags.pop("free_decoding", False):
            flags["constrain"] = False
        warnings: list[str] = []
        if self.rubric is not None:
            flags["rubric"], warnings = _text_or_file(self.rubric)
        if self.score_range is not None:
            flags["score_range"] = _score_range(self.score_range)
        settings = {re.sub("^(judge|edit)_", "", flag): value for flag, value in flags.items()}
        judge = JUDGES[name](model, **defaults | settings)
        judge.notes = tuple(warnings)
        return judge


@dataclass
class JudgeModelFlags:
    """The judge's own model, for commands in which MODEL is the one being evaluated."""

    judge_model: Annotated[
        str | None, _flag("The judge: a hub name or a folder; with --judge-url, the served name.")
    ] = None
    judge_url: Annotated[
        list[str] | None, _flag("A running server to use as the judge. Repeatable.", metavar="URL")
    ] = None
    judge_key: Annotated[
        str | None, _flag("The API key of that server.", envvar="ABREAST_JUDGE_KEY")
    ] = None
    judge_engine: Annotated[str | None, _flag("As --engine.", show_default="builtin")] = None
    judge_replicas: Annotated[
        int | None, _flag("As --replicas.", show_default="one per GPU; 1 beside MODEL on Ray")
    ] = None
    judge_lora: Annotated[str | None, _flag("As --lora.")] = None
    judge_engine_arg: Annotated[
        list[str] | None, _flag("As --engine-arg.", metavar="NAME=VALUE")
    ] = None
    judge_fleet: Annotated[
        list[str] | None,
        _flag("Any other fleet flag, such as tensor-parallel=2. Repeatable.", metavar="NAME=VALUE"),
    ] = None

    @property
    def names_a_judge(self) -> bool:
        return bool(self.judge_model or self.judge_url)

    def fleet_flags(self, beside: FleetFlags) -> FleetFlags:
        """The judge's fleet. A launched one shares the cluster and log folder of `beside`."""
        flags = FleetFlags(
            replicas=self.judge_replicas,
            engine=self.judge_engine or "builtin",
            lora=self.judge_lora,
            engine_arg=self.judge_engine_arg,
            url=self.judge_url,
            url_key=self.judge_key,
        )
        if not self.judge_url:
            flags.ray, flags.ray_node = beside.ray, beside.ray_node
            flags.start_timeout = beside.start_timeout
            flags.log_dir = beside.log_dir and str(Path(beside.log_dir, "judge"))
        return reduce(FleetFlags.with_setting, self.judge_fleet or (), flags)


def share_devices(model: FleetFlags, judge: FleetFlags) -> None:
    """Make room for two launched models: 45% of the memory each, or separate GPUs on Ray."""
    if model.url or judge.url:
        return
    if model.ray:
        if model.replicas is None:
            raise UsageError(
                "on Ray the judge needs GPUs of its own: give --replicas to leave some"
            )
        judge.replicas = judge.replicas or 1
        return
    for flags in (model, judge):
        option, own = capabilities(flags.engine).memory_option, flags.engine_arg or []
        if option and not any(option in argument.replace("_", "-") for argument in own):
            flags.engine_arg = [*own, f"{option}=0.45"]


def _score_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:(-?\d+) ?(?:-|\.\.|,|:) ?)?(\d+)", text.strip())):
        raise UsageError(f"--score-range takes whole numbers, such as 10 or 1-5, not {text!r}")
    return int(match[1] or 0), int(match[2])


def _text_or_file(text: str) -> tuple[str, list[str]]:
    """The rubric, and any warnings about its file's encoding."""
    path = Path(text).expanduser() if len(text) < 200 and "\n" not in text else None
    if path is None or not (path.is_file() or re.fullmatch(r"\S+\.\w+", text)):
        return text, []
    source = TextFile(path, kind="the rubric")
    with source.open() as file:
        return file.read().strip(), source.warnings
