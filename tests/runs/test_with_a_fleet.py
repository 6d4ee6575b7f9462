"""The command as a process, over replicas that are processes too."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from abreast import Fleet, Run, aevaluate
from abreast.model import sample_seed
from tests.data.reading import png
from tests.fakes.engine import FakeEngine
from tests.fakes.serving import FAKE_BUILTIN, alive, until

ROWS = 300
COMMAND = [
    *(sys.executable, "-c", "from abreast.cli import main; main()"),
    *("generate", "weights", "a.jsonl", "--out", "out", "--temperature", "1"),
    *("--engine-command", FAKE_BUILTIN["engine_command"]),
]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_a_stopped_run_leaves_no_process_and_resumes_on_other_replicas(stop, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("weights").mkdir()
    Path("a.jsonl").write_text("".join(json.dumps(f"row {n}") + "\n" for n in range(ROWS)))
    journal = Path("out/journal.jsonl")

    def interruptible():  # a shell that starts the tests in the background ignores SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, "--concurrency", "1"], preexec_fn=interruptible) as process:
        await until(lambda: journal.exists() and journal.read_bytes().count(b"\n") >= 3)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    await until(lambda: not alive(children))
    finished = journal.read_bytes().count(b"\n")

    subprocess.run([*COMMAND, "--replicas", "2"], check=True)
    run = Run("out")
    assert (run.summary.reused, run.summary.generated) == (finished, ROWS - finished)
    expected = [f"row {n}|{sample_seed(0, n, 0)}" for n in range(ROWS)]
    assert [result.text for result in run.results()] == expected
    assert [start.fleet["replicas"] for start in run.record.starts] == [None, 2]


async def test_attached_servers_are_evaluated_and_resumed():
    engines = [await FakeEngine().start(0) for _ in range(2)]
    rows = [{"prompt": "<image>red", "image": png(), "answer": "x"}, {"prompt": "b", "answer": "x"}]
    for count in (1, 2):
        async with Fleet(url=[engine.url for engine in engines[:count]]) as fleet:
            run = await aevaluate(fleet, rows, limit=count)
    for engine in engines:
        await engine.stop()
    assert (run.summary.scored, run.summary.reused) == (2, 1)
    assert "weights cannot be checked" in run.summary.notes[-1]
