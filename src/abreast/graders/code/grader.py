"""The Grader that runs replies, one on each core."""

import asyncio
import math
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TYPE_CHECKING

from abreast.cores import usable_cores
from abreast.errors import AbreastError, UsageError
from abreast.graders.grader import GraderCapabilities, Score
from abreast.reasoning import unstripped_answer
from abreast.row import Response, Row

if TYPE_CHECKING:
    from abreast.sandbox import Interpreter

_RULES_VERSION = 2  # raise it when a verdict can change, so that runs are graded again


class CodeGrader:
    r"""Scores 1 if a reply's Python passes all of its row's tests, in a sandbox.

    `grader="code"` is this class with its defaults. docs/code.md lists the layouts of tests.

    Args:
        seconds: The time limit. By default 10 for a row's asserts, and 6 for each pair.
        memory_mb: How much memory a program may allocate.
        unsafe: Run programs even where the kernel cannot confine them.

    Raises:
        UsageError: A limit is not above 0, or the kernel lacks Landlock or seccomp.

    Example:
        >>> rows = [{"response": "def twice(x): return 2 * x", "tests": "assert twice(2) == 4"}]
        >>> abreast.grade(rows, grader=abreast.CodeGrader(seconds=2))
    """

    name = "code"

    def __init__(
        self, *, seconds: float | None = None, memory_mb: int = 2048, unsafe: bool = False
    ) -> None:
        # Imported here, so that `import abreast` stays quick.
        from abreast.graders.code.layouts import check_has_tests, read_tests
        from abreast.sandbox import Sandbox

        if not (seconds is None or 0 < seconds < math.inf) or memory_mb <= 0:
            raise UsageError("the code grader's seconds and memory_mb must be above 0")
        self._seconds, self._read_tests = seconds, read_tests
        self._sandbox = Sandbox(int(memory_mb) << 20, unsafe)
        # One more than the cores, since each thread spends part of its time between programs.
        threads = usable_cores() + 1
        self._threads = ThreadPoolExecutor(threads, "abreast-code")
        self.slots = 2 * threads
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        self.fingerprint = f"code/{_RULES_VERSION}/{python}/{seconds or 'default'} s/{memory_mb} MB"
        self.capabilities = GraderCapabilities(
            start=self._start, needs_label=False, check_row=check_has_tests
        )

    async def grade(self, row: Row, response: Response) -> Score:
        cancelled = threading.Event()
        try:
            future = self._threads.submit(self._grade, row, response, cancelled)
        except RuntimeError:
            raise AbreastError("the grader is closed") from None
        try:
            return await asyncio.wrap_future(future)
        finally:
            cancelled.set()

    def close(self) -> None:
        """End all programs, and wait until they and their files are gone."""
        self._sandbox.close()
        self._threads.shutdown()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def _grade(self, row: Row, response: Response, cancelled: threading.Event) -> Score:
        def start() -> "Interpreter":
            if cancelled.is_set():
                raise CancelledError
            return self._sandbox.interpreter()

        try:
            tests = self._read_tests(row)
        except UsageError as error:
            return Score(None, reason=str(error))
        reply = unstripped_answer(response.text, response.cut)  # a body needs its indentation
        return tests.grade(reply, start, self._seconds)

    async def _start(self) -> None:
        def run_nothing() -> None:
            with self._sandbox.interpreter() as python:
                python.run("", 10)

        await asyncio.to_thread(run_nothing)
