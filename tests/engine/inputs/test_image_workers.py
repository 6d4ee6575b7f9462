"""The processes that prepare images for a GPU. Here they work for a CPU too."""

import multiprocessing
import signal
import socket
import sys
import time

import psutil
import pytest
from msgspec.structs import replace

from abreast.engine.inputs import image_prompts, image_workers, tensor_socket
from abreast.errors import ReplicaError, RequestError
from abreast.model import complete
from tests.engine import tiny
from tests.engine.driving import answers, chat, running


def requests(first):
    pictures = [tiny.picture(seed, 48 + seed, 40) for seed in range(first, first + 6)]
    return [chat("Hi", *pictures[at : at + 2], max_tokens=3, logprobs=1) for at in range(6)]


def kill(processes):
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=2)


async def test_workers_change_no_bit_are_replaced_and_end(folder_of, device, monkeypatch):
    settings = {"device": device, "dtype": "bfloat16", "threads": 2}
    monkeypatch.setattr(image_prompts, "_WITH_WORKERS", set())
    async with running(folder_of("qwen3_vl"), **settings) as engine:
        expected = [await answers(engine, requests(first)) for first in (0, 10, 20)]

    async def assert_answers(index):
        replies = await answers(engine, requests(10 * index))
        assert [one.logprobs for one in replies] == [one.logprobs for one in expected[index]]

    monkeypatch.setattr(image_prompts, "_WITH_WORKERS", {device})
    async with running(folder_of("qwen3_vl"), **settings) as engine:
        await assert_answers(0)
        with pytest.raises(RequestError, match="900x3"):
            await complete(engine, replace(requests(0)[5], images=(tiny.picture(0, 900, 3),)))
        workers = engine._loaded.prompts._images._process
        parent = psutil.Process(workers._server.process.pid)
        assert 1 <= len(parent.children()) <= 2
        kill(parent.children())
        await assert_answers(1)
        kill([*parent.children(), parent])
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", "false")
            with pytest.raises(ReplicaError, match="workers in turn died"):
                await complete(engine, requests(20)[0])
        await assert_answers(2)
        parent = psutil.Process(workers._server.process.pid)
        left = [parent, *parent.children()]
    _, lingering = psutil.wait_procs(left, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in lingering)


def work_at_sleeping(connection):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # pytest-timeout has a handler for it
    image_workers._work(connection, time.sleep)


def test_a_stuck_worker_ends_and_an_idle_one_does_not():
    ours, theirs = socket.socketpair()
    worker = multiprocessing.get_context("fork").Process(target=work_at_sleeping, args=[theirs])
    worker.start()
    with theirs, ours:
        tensor_socket.send(ours, (1.0, (0,)))
        assert tensor_socket.receive(ours) is None
        worker.join(1.5)
        assert worker.is_alive()
        tensor_socket.send(ours, (0.1, (30,)))
        worker.join(20)
    assert worker.exitcode == -signal.SIGALRM
