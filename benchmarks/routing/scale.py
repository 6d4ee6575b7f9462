"""What dispatch costs the coordinator at 8, 64 and 256 simulated builtin replicas.

    .venv/bin/python benchmarks/routing/scale.py

It counts this process's CPU time, so the mocks' own cost is left out. Replies of one chunk and of
nine tell the cost of a request from that of a chunk.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mocks import CHUNK_TOKENS, SLOTS, TOKEN_MS

import abreast

SLOWDOWN = 2.5  # a chunk every 0.25 s, as from a real replica
ROUNDS = 3


def prompts(count, chunks):
    return [f"{chunks * CHUNK_TOKENS * TOKEN_MS} 0 {time.time_ns()}-{n}" for n in range(count)]


def cpu_seconds(work):
    """The median of a few rounds."""

    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return statistics.median(once() for _ in range(ROUNDS))


def run(fleet, texts):
    with tempfile.TemporaryDirectory() as folder:
        abreast.evaluate(fleet, [{"prompt": text} for text in texts], grader=False, out=folder)


def measure(fleet, replicas):
    wave = replicas * SLOTS
    count = max(4 * wave, 1024)
    idle = cpu_seconds(lambda: time.sleep(2)) / 2
    short = cpu_seconds(lambda: fleet.generate(prompts(count, 1))) / count
    long = cpu_seconds(lambda: fleet.generate(prompts(wave, 9))) / wave
    journalled = cpu_seconds(lambda: run(fleet, prompts(count, 1))) / count
    costs = (f"{1e6 * seconds:10.0f}" for seconds in (short, (long - short) / 8, journalled))
    print(f"{replicas:8} {idle:10.1%}", *costs, flush=True)


def main():
    print(f"replicas {'idle':>10} {'us/request':>10} {'us/chunk':>10} {'us/row':>10}")
    for replicas in map(int, sys.argv[1:] or (8, 64, 256)):
        command = [sys.executable, Path(__file__).with_name("mocks.py"), "builtin"]
        command += [str(SLOWDOWN)] * replicas
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as mocks:
            try:
                with abreast.Fleet(url=mocks.stdout.readline().split()) as fleet:
                    measure(fleet, replicas)
            finally:
                mocks.kill()


if __name__ == "__main__":
    main()
