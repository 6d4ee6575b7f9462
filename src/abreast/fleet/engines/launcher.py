"""What an engine's file needs to build the command that launches it."""

import json
import os
import shlex
import shutil
import sys
from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace

from abreast.checkpoint_files import CheckpointFiles
from abreast.errors import UsageError
from abreast.fleet.launch.devices import Devices
from abreast.fleet.launch.instance import Address, LaunchSpec
from abreast.fleet.settings import FleetSettings
from abreast.reply_formats import call_format


class Launcher(ABC):
    @abstractmethod
    def launch(self, settings: FleetSettings, devices: Devices, address: Address) -> LaunchSpec:
        """The command for one replica. Raises UsageError for settings that it cannot take."""

    def slots(self, settings: FleetSettings) -> int:
        """The slots that it is launched with, or 0 if it reports them itself."""
        return 0


def find_program(name: str) -> str | None:
    """A program's path: beside this Python, even if its venv is not active, or else on PATH."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def executable(settings: FleetSettings, usual: str) -> list[str]:
    """The words of `--engine-command`, or else the usual program."""
    given = os.path.expanduser(settings.engine_command or usual)
    try:
        program, *words = [given] if os.path.exists(given) else shlex.split(given)
    except ValueError:
        program, words = given, []
    if not (found := find_program(program)):
        raise UsageError(
            f"cannot find the program {program!r}: install {settings.engine}, "
            "or give its executable with --engine-command"
        )
    return [os.path.abspath(found), *words]


def outside_launch(
    launch: LaunchSpec, options: dict[str, Any], settings: FleetSettings
) -> LaunchSpec:
    """Add our options to a command, and then the user's, which replace ours of the same name."""
    command, address = launch.command, launch.address
    given = settings.engine_options()
    if taken := given.keys() & {"host", "port", "api-key", "served-model-name", "alias"}:
        raise UsageError(
            f"--engine-arg cannot set {min(taken)}: the fleet sets it for each replica"
        )
    for name, value in ({"host": address.host, "port": address.port} | options | given).items():
        if value is not None and value is not False:
            command = [*command, f"--{name}", *_words(value)]
    # An engine in another environment calls that environment's tools, such as ninja.
    path = os.pathsep.join([os.path.dirname(command[0]), *os.get_exec_path()])
    environment = {"PATH": path, **launch.environment}
    return replace(launch, command=command, environment=environment, watched=settings)


def _words(value: Any) -> list[str]:
    """An option's value as words of a command line."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [] if value is True else [json.dumps(value) if isinstance(value, dict) else str(value)]


def tool_parser(files: CheckpointFiles | None, engine: str) -> str | None:
    """The engine's name for the format in which the model's chat template writes tool calls."""
    calls = files and call_format(files.chat_template())
    return calls.parsers.get(engine) if calls else None


def hub_commit(files: CheckpointFiles | None, settings: FleetSettings) -> str | None:
    """The `--revision` that makes an engine load the commit which its fingerprint names.

    None if the engine would also look for that commit in another repository, or on ModelScope.
    """
    others = settings.engine_options().keys() & {"tokenizer", "tokenizer-path", "hf-config-path"}
    modelscope = os.getenv(f"{settings.engine.upper()}_USE_MODELSCOPE", "").lower() in ("1", "true")
    return files.base.commit if files and not others and not modelscope else None


def adapter_options(files: CheckpointFiles | None, tokenizer_option: str) -> dict[str, Any]:
    """The options that make an engine use an adapter's own tokenizer or chat template."""
    if not files or not files.adapters:
        return {}
    if len(files.adapters) > 1:
        raise UsageError("only the builtin engine can put one adapter on top of another")
    [adapter] = files.adapters
    folder = adapter.folder if adapter.has_tokenizer else None
    return {tokenizer_option: folder, "chat-template": adapter.first_of("chat_template.jinja")}
