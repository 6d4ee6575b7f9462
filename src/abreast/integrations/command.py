"""Running a harness's own command line with abreast's model in it."""

import sys
from collections.abc import Callable

from abreast.errors import AbreastError, UsageError


def run_harness(command: Callable[[], object]) -> None:
    """Expected errors end it as they end `abreast`: with one message, and status 1 or 2."""
    try:
        command()
    except AbreastError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
