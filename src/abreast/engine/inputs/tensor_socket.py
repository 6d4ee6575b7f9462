"""Sends pickled values over a socket, with no copy of their tensors at either end."""

import ctypes
import io
import pickle
import socket
from typing import Any

import torch
from torch import Tensor


def send(connection: socket.socket, value: Any) -> None:
    """Send a pickle's length, the pickle, and then the bytes of each tensor that it holds."""
    data = io.BytesIO()
    pickler = _Pickler(data)
    pickler.dump(value)
    connection.sendall(data.tell().to_bytes(8) + data.getvalue())
    for tensor in pickler.tensors:
        connection.sendall(_bytes_of(tensor))


def receive(connection: socket.socket, pin: bool = False) -> Any:
    """The value that `send` sent. With `pin`, its tensors are in pinned memory."""
    length = int.from_bytes(_fill(connection, bytearray(8)))
    return _Unpickler(_fill(connection, bytearray(length)), connection, pin).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.contiguous())
        return value.dtype, value.shape


class _Unpickler(pickle.Unpickler):
    """Reads each tensor from the connection straight into its own memory."""

    def __init__(self, data: bytes, connection: socket.socket, pin: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._connection, self._pin = connection, pin

    def persistent_load(self, described: Any) -> Tensor:
        dtype, shape = described
        tensor = torch.empty(shape, dtype=dtype, pin_memory=self._pin)
        _fill(self._connection, _bytes_of(tensor))
        return tensor


def _bytes_of(tensor: Tensor) -> Any:
    """A contiguous tensor's memory. Each of torch's own views would give the GIL away."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _fill(connection: socket.socket, buffer: Any) -> Any:
    left = memoryview(buffer)
    while left:
        if not (count := connection.recv_into(left, 0, socket.MSG_WAITALL)):
            raise EOFError
        left = left[count:]
    return buffer
