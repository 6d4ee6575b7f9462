"""Runs an ImagePreprocessor in worker processes.

Much of its work holds the GIL, so threads cannot prepare images as fast as a GPU reads them.
Workers are forked from one process that has a copy of the preprocessor, and so share its memory.
"""

import os
import pickle
import signal
import socket
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers.dynamic_module_utils import init_hf_modules

from abreast.engine.inputs.image_preprocessor import ImagePreprocessor, Preprocessed
from abreast.engine.inputs.tensor_socket import receive, send
from abreast.errors import ReplicaError, RequestError
from abreast.fork_server import WAIT_SECONDS, ForkServer, Worker

Preprocess = Callable[[str, tuple[bytes, ...], dict[str, Any]], Preprocessed]


class ImageWorkers:
    """Has a worker for each thread that is calling at once. With `pin`, results are pinned."""

    def __init__(self, preprocessor: ImagePreprocessor, pin: bool) -> None:
        self._pin = pin
        # The fork server must not read the checkpoint, which may be overwritten before it starts
        # or restarts. This file has no name, so it goes with this process however that ends.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        pickle.dump(preprocessor, self._file)
        self._file.flush()
        self._server = ForkServer(
            f"{__name__}:_setup",
            f"/proc/{os.getpid()}/fd/{self._file.fileno()}",
            env={"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"},
        )
        self._server.start()

    def __call__(
        self, text: str, files: tuple[bytes, ...], options: dict[str, Any]
    ) -> Preprocessed:
        for take in (self._server.take, self._server.fork):  # an idle worker may have been killed
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                return self._ask(take(), (text, files, options))
        raise ReplicaError(
            "two workers in turn died or hung while they prepared this request's images; "
            "the replica's log may say why, or the images may be too large for the memory"
        )

    def close(self) -> None:
        self._server.close()
        self._file.close()

    def _ask(self, worker: Worker, job: tuple[Any, ...]) -> Preprocessed:
        _use_kernel_timeouts(worker.connection)
        send(worker.connection, (WAIT_SECONDS, job))
        result: Preprocessed | RequestError = receive(worker.connection, self._pin)
        self._server.release(worker)
        if isinstance(result, RequestError):
            raise result
        return result


def _setup(path: str) -> Callable[[socket.socket], None]:
    """Runs once, in the fork server."""
    torch.set_num_threads(1)
    init_hf_modules()  # so that a processor with its own code can be imported
    with open(path, "rb") as file:
        preprocessor = pickle.load(file)
    preprocessor.build_rope_model()
    return partial(_work, run=preprocessor)


def _work(connection: socket.socket, run: Preprocess) -> None:
    connection.settimeout(None)
    while True:
        seconds, job = receive(connection)
        # The alarm ends a worker that is stuck, even in C code, once nobody waits for it.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            send(connection, run(*job))
        except RequestError as error:
            send(connection, error)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _use_kernel_timeouts(connection: socket.socket) -> None:
    """Let one call move a whole image. With Python's timeouts it takes the GIL every 200 KB."""
    if connection.gettimeout() is not None:
        connection.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(WAIT_SECONDS), 0)
            )
