"""The queues that the operators run on: one for each device, shared by all threads."""

import os
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p

from . import _structs as c
from ._library import create, kernels

AUTO, CPU, CUDA = 0, 1, 2
ALIGNMENT = 256


def open_queue(device: int, gpu_index: int, threads: int, tier: str | None = None) -> c_void_p:
    args = c.sized(c.hx_queue_args, device=device, gpu_index=gpu_index, threads=threads)
    args.tier = None if tier is None else tier.encode()
    return create(kernels().hx_queue_create, byref(args))


class Queue:
    """A device's hx_queue, opened on first use. All but `reset` needs its lock."""

    release: Callable[[int], None]
    """Takes back a GPU's memory once the call is enqueued."""

    def __init__(self, device: int, gpu_index: int = 0) -> None:
        self.device, self.gpu_index, self.threads = device, gpu_index, 0
        self._forget()
        # A child has none of the threads, neither those of the queue nor one that held the lock.
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.lock = threading.Lock()
        self._take(None)

    def _take(self, handle: c_void_p | None) -> None:
        self.handle = handle
        # What the library was last told, since telling it again would cost a microsecond.
        self.stream: int | None = None
        self.workspace: tuple[int, int] | None = None

    def open(self) -> c_void_p:
        self._take(handle := open_queue(self.device, self.gpu_index, self.threads))
        return handle

    def reset(self, threads: int) -> None:
        with self.lock:
            replacement = open_queue(self.device, self.gpu_index, threads)
            previous, self.threads = self.handle, threads
            self._take(replacement)
            kernels().hx_queue_destroy(previous)

    def set_stream(self, stream: int) -> None:
        self.stream = None  # in case of an interrupt
        kernels().hx_queue_set_stream(self.handle, stream)
        self.stream = stream

    def set_workspace(self, workspace: tuple[int, int]) -> None:
        self.workspace = None
        kernels().hx_queue_set_workspace(self.handle, *workspace)
        self.workspace = workspace

    def prepare(self, size: int) -> int:
        """Readies the queue for a call, and gives it aligned memory."""
        raise NotImplementedError
