import contextlib
import socket
import subprocess
import time
import urllib.request

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(command, port, **options):
    """A server's process, once it is healthy. Whatever it started ends with the block."""
    process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
    family = []
    try:
        deadline = time.monotonic() + 500
        while not _is_healthy(port):
            assert process.poll() is None and time.monotonic() < deadline, "it did not start"
            time.sleep(0.2)
        family = process.children(recursive=True)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
        for member in (process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _is_healthy(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
