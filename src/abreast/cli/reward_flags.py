"""The reward flags of `abreast serve`, and the service that they select."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from abreast.cli.config import read_config, use_config
from abreast.cli.editscore_config import EditScoreConfig
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.groups import flag_name, given, panel, refuse_unused
from abreast.cli.judge_flags import JudgeFlags
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.graders import CodeGrader, Grader, RewardModel, load_grader
from abreast.graders.registry import JUDGES, WITH_MODEL
from abreast.server.settings import ServerSettings, is_loopback

if TYPE_CHECKING:
    from abreast.server.service import Service

log = logging.getLogger(__name__)

EDIT_BODY_MB = 8192  # a pickle holds raw pixels: 6 MB for a pair of 1024 x 1024 images
_NO_KEY = "EditScore's client sends no key"

_flag = panel("Rewards")


@dataclass
class RewardFlags:
    reward: Annotated[
        str | None,
        _flag("Serve this grader's scores. Judges and `reward-model` use MODEL.", metavar="GRADER"),
    ] = None
    unscored_reward: Annotated[float, _flag("The number sent for an item that got no score.")] = 0.0
    unsafe_code: Annotated[
        bool, _flag("With `code`: run it even where it cannot be sandboxed.", "--unsafe-code")
    ] = False
    config: Annotated[
        Path | None,
        _flag(
            "A YAML file of flags, or EditScore's server configuration.",
            metavar="FILE",
            callback=use_config,
            is_eager=True,
        ),
    ] = None

    @property
    def serves_edits(self) -> bool:
        return (self.reward or "").lower() == "edit"

    def check_access(self, host: str, api_key: str | None, no_auth: bool) -> None:
        """Say which flags let EditScore's client in, since it cannot send a key."""
        if not self.serves_edits:
            return
        if api_key:
            log.warning("%s, and will get 401: for it, give --no-auth and no --api-key", _NO_KEY)
        elif is_loopback(host):
            log.info("for trainers on other machines, give --host 0.0.0.0 --no-auth: %s", _NO_KEY)
        elif not no_auth:
            raise UsageError(
                f"listening on {host} lets other machines in, and {_NO_KEY}: give --no-auth if "
                "the network is trusted, --api-key for other clients, or --host 127.0.0.1"
            )

    def service(
        self, model: str | None, settings: ServerSettings, flags: FleetFlags, judging: JudgeFlags
    ) -> "Service":
        """The service that the flags describe, with rewards or without. Nothing is started."""
        from abreast.server.rewards.service import RewardService
        from abreast.server.service import Service

        if (self.reward or "").lower() not in JUDGES:
            refuse_unused("needs --reward judge or --reward edit", judging)
        if self.reward is None:
            return Service(flags.fleet(model), settings)
        if not math.isfinite(self.unscored_reward):
            raise UsageError(f"--unscored-reward must be finite, not {self.unscored_reward}")
        fleet, grader = self._fleet_and_grader(self.reward, model, flags, judging)
        return RewardService(fleet, settings, grader, self.unscored_reward)

    def _fleet_and_grader(
        self, name: str, model: str | None, flags: FleetFlags, judging: JudgeFlags
    ) -> tuple[Fleet | None, Grader]:
        defaults = {"quality_sees": "both"} if self.serves_edits else {}  # as in EditScore
        config = self.config and read_config(self.config)
        if isinstance(config, EditScoreConfig) and self.serves_edits:
            defaults["prompts"] = judging.edit_prompts or config.prompts()
            configured = None if flags.url else config.fill_fleet_flags(flags)
            model = model or configured
        fleet = flags.fleet(model) if model or flags.url else None
        kind = name.lower()
        if kind in WITH_MODEL:
            if fleet is None:
                raise UsageError(
                    f"--reward {name} needs a model: name a MODEL, or a server with --url"
                )
            is_judge = kind in JUDGES
            return fleet, judging.judge(kind, fleet, **defaults) if is_judge else RewardModel(fleet)
        if kind == "environment":
            raise UsageError(
                "--reward environment cannot be served: only an episode has that score"
            )
        if fleet is None and (unused := given(flags).keys() - {"url_key"}):
            log.warning("%s: no effect without a MODEL", ", ".join(map(flag_name, sorted(unused))))
        return fleet, CodeGrader(unsafe=self.unsafe_code) if kind == "code" else load_grader(name)
