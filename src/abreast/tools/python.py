"""`--tools python`: an interpreter in the code sandbox, whose variables last for an episode."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from abreast.cores import usable_cores
from abreast.errors import UsageError
from abreast.sandbox import Interpreter, Outcome, Sandbox
from abreast.sandbox.confinement import missing_features

_MEMORY = 2 << 30
_MAX_INTERPRETERS = 256  # open at once; each is two processes, and five files of this one
_MAX_CHARACTERS = 10_000  # of a result


def python(code: str) -> None:
    """Run Python code, and get what it prints and the value of its last expression. Variables are \
kept from call to call. There is no network.

    Args:
        code: The code to run.
    """


class PythonTool:
    """Starts the interpreters of one run."""

    def __init__(self, seconds: float) -> None:
        if missing := missing_features():
            raise UsageError(
                f"--tools python needs a sandbox, and this system has no {' and no '.join(missing)}"
                ". It takes Linux 5.13 or later with Landlock enabled"
            )
        self.seconds = seconds
        self.sandbox = Sandbox(_MEMORY)
        self.open = asyncio.Semaphore(_MAX_INTERPRETERS)
        at_once = usable_cores() + 1
        self.running = asyncio.Semaphore(at_once)
        # Not the loop's own threads: endless loops would keep them from grading and journalling.
        self.threads = ThreadPoolExecutor(at_once, "abreast-python")

    def close(self) -> None:
        self.sandbox.close()
        self.threads.shutdown(wait=False)


class PythonSession:
    """One episode's interpreter. It starts at the first call, and again after it has died."""

    def __init__(self, tool: PythonTool) -> None:
        self._tool = tool
        self._interpreter: Interpreter | None = None
        self._running: asyncio.Future[Outcome] | None = None
        self._has_place = False

    async def run(self, code: str) -> str:
        """What the model is told. Raises AbreastError if the sandbox itself fails."""
        if not self._has_place:
            self._has_place = await self._tool.open.acquire()
        async with self._tool.running:
            self._running = asyncio.wrap_future(self._tool.threads.submit(self._run, code))
            return _described(await asyncio.shield(self._running))

    async def aclose(self) -> None:
        if self._running and not self._running.done():  # the episode was cancelled
            if interpreter := self._interpreter:
                interpreter.interrupt()
            await asyncio.gather(self._running, return_exceptions=True)
        if self._interpreter:
            await asyncio.to_thread(self._interpreter.close)
        if self._has_place:
            self._tool.open.release()

    def _run(self, code: str) -> Outcome:
        self._interpreter = self._interpreter or self._tool.sandbox.interpreter()
        outcome = self._interpreter.run(code, self._tool.seconds, "cell")
        if _has_died(outcome):
            self._interpreter.close()
            self._interpreter = None
        return outcome


def _has_died(outcome: Outcome) -> bool:
    return outcome.ending not in ("completed", "raised")


def _described(outcome: Outcome) -> str:
    printed = (outcome.stdout + outcome.stderr).decode(errors="replace")
    parts = [_shortened(printed.removesuffix("\n")), _shortened(outcome.value)]
    if outcome.error:
        line = f" in line {outcome.line}" if outcome.line else ""
        parts.append(f"Error{line}: {outcome.error}")
    if _has_died(outcome):
        parts.append("The interpreter was restarted, so its variables and files are gone.")
    return "\n".join(filter(None, parts)) or "(no output)"


def _shortened(text: str) -> str:
    if (extra := len(text) - _MAX_CHARACTERS) <= 0:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}"
