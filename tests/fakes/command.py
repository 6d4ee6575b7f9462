"""Running the `abreast` command in this process, while a test's servers go on answering."""

import asyncio
import contextlib
import io
import json
from dataclasses import dataclass

from abreast.cli import main


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


async def abreast(*arguments):
    def run():
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as ended:
                return Ended(ended.code, out.getvalue(), err.getvalue())

    return await asyncio.to_thread(run)
