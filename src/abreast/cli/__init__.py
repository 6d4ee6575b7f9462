"""The `abreast` command."""

import importlib.metadata
import logging
import re
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from abreast.cli import bench, check, diff, evaluate, results, serve, tasks
from abreast.cli.arguments import rewrite_arguments
from abreast.cli.groups import expand_groups
from abreast.cli.help import Command
from abreast.cli.model_args import apply_model_args
from abreast.errors import AbreastError, UsageError

COMMANDS: dict[str, Callable[..., None]] = {
    "eval": evaluate.evaluate,
    "generate": evaluate.generate,
    "grade": evaluate.grade,
    "compare": results.compare,
    "export": results.export,
    "tasks": tasks.tasks,
    "serve": serve.serve,
    "check": check.check,
    "bench": bench.bench,
    "diff": diff.diff,
}


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    show_version = typer.Option("--version", help="Print the version.", callback=_print_version)

    @app.callback()
    def abreast(version: Annotated[bool, show_version] = False) -> None:
        """Run a language or vision-language model over many prompts, on every device you have."""

    for name, command in COMMANDS.items():
        app.command(name, cls=Command)(expand_groups(command, apply_model_args))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print("abreast", importlib.metadata.version("abreast"))
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 1 when something failed, 2 on bad usage or input, 130 on Ctrl-C."""
    logger = logging.getLogger("abreast")
    logger.handlers = [_TerminalHandler()]
    logger.setLevel(logging.INFO)
    arguments = rewrite_arguments(sys.argv[1:] if arguments is None else arguments)
    try:
        build_app()(arguments, prog_name="abreast")
    except AbreastError as error:
        _eprint(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _eprint(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


def _eprint(text: str) -> None:
    """Print to standard error, without the control characters that a quoted file may hold."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text), file=sys.stderr, flush=True)
