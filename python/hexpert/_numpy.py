"""What the operators need of NumPy. _torch.py has the same functions for PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._plan import Result
from ._queue import ALIGNMENT, CPU, Queue
from ._view import Late, View

KIND = "a NumPy array"
ARRAY = np.ndarray


class HostQueue(Queue):
    """Keeps its memory between calls, since fresh pages cost more than a small operation."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self._memory = np.empty(0, np.uint8)
        self._start = 0

    def prepare(self, size: int) -> int:
        if self._memory.size < size + ALIGNMENT:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            self._memory, self._start = memory, -(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT
        return self._start


HOST = HostQueue()


def signatures(arrays: tuple[Any, ...]) -> list[object]:
    return [None if a is None else (a.shape, a.strides, a.dtype, a.flags.num) for a in arrays]


def address_of(array: Any) -> int:
    return int(array.ctypes.data)


def describe(name: str, address: Late, array: Any) -> View:
    dtype = array.dtype.name if array.dtype.isnative else str(array.dtype)
    return View(name, address, array.shape, array.strides, dtype, array.itemsize, array.itemsize)


def queue_for(arrays: dict[str, Any], written: tuple[str, ...]) -> Queue:
    for name, array in arrays.items():
        if not array.flags.aligned:
            raise ValueError(f"{name} must start at a multiple of {array.itemsize} bytes")
        if name in written and not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
    return HOST


def allocator(result: Result, like: Any) -> Callable[[Any], Any]:
    dtype = np.dtype(result.dtype)
    return lambda _: np.empty(result.shape, dtype)


def full(like: Any, length: int, value: float, dtype: str) -> Any:
    return np.full(length, value, dtype)


def random_seeds(like: Any, length: int) -> Any:
    return np.random.randint(2**63 - 1, size=length, dtype=np.int64)


def mark_written(arrays: list[Any]) -> None:
    pass
