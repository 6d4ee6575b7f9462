"""`abreast check`."""

import math
from typing import Annotated

import typer

from abreast import blocking
from abreast.cli.terminal import print_line
from abreast.errors import UsageError
from abreast.fleet.settings import server_root
from abreast.runs.results.wording import printable


def check(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    model: Annotated[str | None, typer.Option(help="The model that it should serve.")] = None,
    url_key: Annotated[
        str | None,
        typer.Option("--url-key", "--api-key", help="Its API key.", envvar="ABREAST_URL_KEY"),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a token.")] = 30.0,
) -> None:
    """Try a server step by step, and name the first thing that is wrong.

    Example: abreast check http://127.0.0.1:8000
    """
    from abreast.check.steps import checkup

    if not 0 < timeout < math.inf:  # aiohttp takes 0 to mean no limit
        raise UsageError(f"--timeout must be a number of seconds above 0, not {timeout:g}")

    def passed(step: str) -> None:
        print_line(f"ok    {printable(step)}")

    blocking.run(checkup(server_root(url), model, url_key, timeout, passed))
