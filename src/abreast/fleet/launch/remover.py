"""Removes a folder once nothing holds a lock on it, which is when its owner has ended.

It runs as a script, so that it need not import the package.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress


def start(folder: os.PathLike[str]) -> subprocess.Popen[bytes]:
    """Start it for a folder on which this process holds a shared lock."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, folder],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job
    with suppress(FileNotFoundError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
