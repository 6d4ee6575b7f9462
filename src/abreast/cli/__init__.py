"""The `abreast` command."""

import importlib
import logging
import re
import sys

import typer

from abreast.cli.arguments import respell
from abreast.cli.groups import expand_groups
from abreast.cli.model_args import accept_model_args
from abreast.errors import AbreastError, UsageError

# Each command's name, and its function as `module:name` in this package.
COMMANDS: dict[str, str] = {
    "eval": "evaluate:evaluate",
    "generate": "evaluate:generate",
    "grade": "evaluate:grade",
    "tasks": "evaluate:tasks",
    "serve": "serve:serve",
    "check": "check:check",
    "bench": "bench:bench",
    "diff": "diff:diff",
}


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def abreast() -> None:
        """Run a language or vision-language model over many prompts, on every device you have."""

    for name, target in COMMANDS.items():
        module, function = target.split(":")
        command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        app.command(name)(accept_model_args(name, expand_groups(command)))
    return app


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 1 when something failed, 2 on bad usage or input, 130 on Ctrl-C."""
    logger = logging.getLogger("abreast")
    logger.handlers = [_Terminal()]
    logger.setLevel(logging.INFO)
    arguments = respell(sys.argv[1:] if arguments is None else arguments)
    try:
        build_app()(arguments, prog_name="abreast")
    except AbreastError as error:
        _say(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


def _say(text: str) -> None:
    # Messages quote servers and files, whose control characters must not steer the terminal.
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text), file=sys.stderr, flush=True)
