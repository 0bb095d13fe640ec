"""What the operators need of PyTorch. _numpy.py has the same functions for NumPy."""

import functools
from collections.abc import Callable
from operator import methodcaller
from typing import Any, cast

import torch

from ._numpy import HOST
from ._plan import Result
from ._queue import CUDA, Queue
from ._view import Late, View

KIND = "a PyTorch tensor"
ARRAY = torch.Tensor

_LIBRARY = cast(Any, torch.library.Library)("hexpert", "DEF")
# What torch.compile checks its inputs with. It is not public, and calls only cost more without it.
TensorGuards: Any = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracer = torch._C._get_tracing_state


class GpuQueue(Queue):
    """Each call takes its memory from PyTorch's allocator, which keeps it apart from other streams,
    and alive for a graph that captures the call."""

    def __init__(self, index: int) -> None:
        super().__init__(CUDA, index)
        # The functions behind torch.cuda's current_stream and caching_allocator_alloc, which
        # themselves take longer than a whole call.
        self._current_device = torch._C._cuda_getDevice
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self.release = torch._C._cuda_cudaCachingAllocator_raw_delete

    def prepare(self, size: int) -> int:
        stream = self._current_stream(self.gpu_index)
        if stream != self.stream:
            self.set_stream(stream)
        if size == 0:
            return 0
        if self._current_device() == self.gpu_index:
            return self._allocate(size, stream)
        return int(torch.cuda.caching_allocator_alloc(size, self.gpu_index, stream))


_gpu_queue = functools.cache(GpuQueue)


def signatures(arrays: tuple[Any, ...]) -> list[object]:
    return [
        None if a is None else (a.shape, a.is_contiguous() or a.stride(), a.dtype, a.device)
        for a in arrays
    ]


def guard(tensors: tuple[Any, ...]) -> Any:
    """A function that tells whether tensors have the signatures of these."""
    if len(set(map(id, tensors))) < len(tensors):  # one guard refuses a tensor that comes twice
        each = [guard((tensor,)) for tensor in tensors]
        return lambda *given: all([fits(t) for fits, t in zip(each, given, strict=True)])
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


address_of = torch.Tensor.data_ptr


def describe(name: str, address: Late, array: Any) -> View:
    size = array.element_size()
    strides = tuple(size * stride for stride in array.stride())
    dtype = str(array.dtype).removeprefix("torch.")
    return View(name, address, tuple(array.shape), strides, dtype, size, size)


def queue_for(arrays: dict[str, Any], written: tuple[str, ...]) -> Queue:
    first, device = next((name, array.device) for name, array in arrays.items())
    for name, array in arrays.items():
        if array.device != device:
            raise ValueError(f"{name} is on {array.device}, but {first} is on {device}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{first} is on {device}; it must be on the CPU or a CUDA device")
    return HOST if device.type == "cpu" else _gpu_queue(device.index)


def allocator(result: Result, like: Any) -> Callable[[Any], Any]:
    """Takes a call's first array. Every argument that PyTorch need not parse saves time."""
    dtype = getattr(torch, result.dtype)
    return methodcaller(
        "new_empty", *result.shape, **{} if dtype is like.dtype else {"dtype": dtype}
    )


def full(like: Any, length: int, value: float, dtype: str) -> Any:
    return torch.full((length,), value, dtype=getattr(torch, dtype), device=like.device)


def random_seeds(like: Any, length: int) -> Any:
    """Drawn on the device, so that each replay of a graph gets new ones."""
    return torch.randint(2**63 - 1, (length,), dtype=torch.int64, device=like.device)


def mark_written(arrays: list[Any]) -> None:
    """Lets autograd notice if it has saved one of these for a backward pass."""
    torch.autograd.graph.increment_version(arrays)


def narrowed(indices: Any) -> Any:
    """For the drop-ins, whose originals also take int64. Anything else is left to be refused."""
    is_wide = isinstance(indices, torch.Tensor) and indices.dtype is torch.int64
    return indices.to(torch.int32, memory_format=torch.contiguous_format) if is_wide else indices


def is_traced(first: Any) -> object:
    """Whether a call must be seen by the dispatcher. Others skip it, and its microseconds."""
    return (
        _is_compiling()
        or type(first).__torch_dispatch__ is not _PLAIN_DISPATCH
        or _dispatch_modes()
        or _jit_tracer()
    )


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"hexpert::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.hexpert, name).default
