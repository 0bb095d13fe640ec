"""A plan holds the filled-in calls of an operator for one set of shapes, types and settings.
Running it again only writes the new addresses into them, which is what makes a call cheap."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._library import ERROR_ARGUMENT, ERROR_WORKSPACE, check, kernels
from ._queue import ALIGNMENT, CUDA, Queue
from ._view import Fields, Late, View

ITEM_SIZES = {"float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}
Patch = tuple[memoryview, int, int]


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Plan:
    """It runs on a call's operands: the arguments, followed by the results."""

    def __init__(
        self, queue: Queue, address_of: Callable[[Any], int], views: list[View], arguments: int
    ) -> None:
        self.queue = queue
        self.on_gpu = queue.device == CUDA
        self.results: list[Result] = []
        self.allocators: list[Callable[[Any], Any]] = []
        self.calls: list[tuple[Any, ctypes.c_void_p]] = []
        self._address_of = address_of
        self._views = views
        self._first_result = arguments
        self._host_checks: list[tuple[Callable[..., None], tuple[View | None, ...]]] = []
        # A patch is a struct as words, the index of one, and a Late's place.
        self._array_patches: list[Patch] = []
        self._integer_patches: list[Patch] = []
        self._scratch_patches: list[Patch] = []
        self._kept: list[object] = []
        self._scratch_size = 0
        self._workspace_size = 0

    # ---- Making ----

    def returns(self, *results: Result) -> list[View]:
        """Declares the results. Tracing stops here, so what comes before must put up with symbolic
        sizes."""
        self.results = list(results)
        views = []
        for index, (shape, dtype) in enumerate(results):
            size = ITEM_SIZES[dtype]
            strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            address = Late("array", self._first_result + index)
            views.append(View("the result", address, shape, strides, dtype, size))
        return views

    def scratch(self, size: int) -> Late:
        address = Late("scratch", self._scratch_size)
        self._scratch_size += -(-size // ALIGNMENT) * ALIGNMENT
        return address

    def keep(self, host_data: Any) -> int:
        self._kept.append(host_data)
        return ctypes.addressof(host_data)

    def struct(self, kind: type[ctypes.Structure], **fields: Any) -> int:
        """The address of a struct. Dicts and lists fill nested ones, and None leaves a zero."""
        memory = bytearray(ctypes.sizeof(kind))
        struct = kind.from_buffer(memory)
        words = memoryview(memory).cast("Q")
        self._fill(struct, {"size": len(memory), **fields}, words, 0)
        return self.keep(struct)

    def _fill(self, struct: Any, fields: Fields, words: memoryview, start: int) -> None:
        for name, value in fields.items():
            offset = start + getattr(type(struct), name).offset
            if isinstance(value, Late):
                getattr(self, f"_{value.kind}_patches").append((words, offset // 8, value.place))
            elif isinstance(value, dict):
                self._fill(getattr(struct, name), value, words, offset)
            elif isinstance(value, list):
                for index, entry in enumerate(value):
                    if isinstance(entry, Late):
                        self._array_patches.append((words, offset // 8 + index, entry.place))
                    elif entry is not None:
                        inner = getattr(struct, name)[index]
                        self._fill(inner, entry, words, offset + index * ctypes.sizeof(inner))
            elif value is not None:
                setattr(struct, name, value)

    def call(self, function: str, kind: type[ctypes.Structure], **fields: Any) -> None:
        """Adds a call. All but the last may run twice, while the workspace is sized."""
        address = ctypes.c_void_p(self.struct(kind, **fields))
        self.calls.append((getattr(kernels(), function), address))

    def check_on_host(self, function: Callable[..., None], *views: View | None) -> None:
        """Has the function see those arrays' values before each run. On a GPU, that would have to
        wait for them."""
        if not self.on_gpu:
            self._host_checks.append((function, views))

    # ---- Running ----

    def run(self, operands: tuple[Any, ...]) -> None:
        for function, views in self._host_checks:
            function(*[view and np.asarray(operands[view.address.place]) for view in views])
        address_of = self._address_of
        with self.queue.lock:
            for words, index, place in self._array_patches:
                words[index] = address_of(operands[place])
            for words, index, place in self._integer_patches:
                words[index] = operands[place] % 2**64
            status = self._attempt()
            if status == ERROR_WORKSPACE:
                self._measure()
                status = self._attempt()
        if status != 0:
            self._fail(status, operands)

    def _attempt(self) -> int:
        queue = self.queue
        handle = queue.handle or queue.open()
        memory = queue.prepare(self._scratch_size + self._workspace_size)
        try:
            workspace = (memory + self._scratch_size, self._workspace_size)
            if workspace != queue.workspace:
                queue.set_workspace(workspace)
            for words, index, offset in self._scratch_patches:
                words[index] = memory + offset
            for function, args in self.calls:
                if status := function(handle, args):
                    return int(status)
            return 0
        finally:
            if memory and self.on_gpu:
                queue.release(memory)

    def _fail(self, status: int, operands: tuple[Any, ...]) -> None:
        for view in self._views if status == ERROR_ARGUMENT else ():
            if self._address_of(operands[view.address.place]) % view.alignment != 0:
                raise view.refuse(f"must start at a multiple of {view.alignment} bytes")
        check(status)

    def _measure(self) -> None:
        size = ctypes.c_size_t(self._workspace_size)
        try:
            kernels().hx_queue_measure(self.queue.handle, ctypes.byref(size))
            for function, args in self.calls:
                function(self.queue.handle, args)  # a failure recurs in the attempt that follows
        finally:
            kernels().hx_queue_measure(self.queue.handle, None)
        self._workspace_size = size.value


class Traced(Exception):
    """Carries the results out of a planning function."""


class ShapesOnly(Plan):
    """Takes the place of a plan while PyTorch traces, when there is no data and maybe no device."""

    def __init__(self) -> None:
        pass

    def returns(self, *results: Result) -> list[View]:
        raise Traced(*results)
