"""hexpert's kernels on NumPy arrays, and on PyTorch tensors of the CPU or a GPU.

The arrays of a call are all of one kind and on one device, as are its results. They are used where
they lie, so a layout that the kernels can't read is an error. On a GPU, work goes to the current
stream. Indices are int32. There are no gradients."""

from .._library import Type
from .._numpy import HOST
from .._view import Array
from ._attention import attention, merge_attention
from ._experts import Experts, Routing, Scales, moe, route
from ._matmul import Weights, dequantize, matmul
from ._rope import CacheWrite, Scaling, rope
from ._sampling import sample_logits, sample_top_p

__all__ = [
    "Array",
    "CacheWrite",
    "Experts",
    "Routing",
    "Scales",
    "Scaling",
    "Type",
    "Weights",
    "attention",
    "dequantize",
    "matmul",
    "merge_attention",
    "moe",
    "rope",
    "route",
    "sample_logits",
    "sample_top_p",
    "set_num_threads",
]


def set_num_threads(threads: int) -> None:
    """Sets the CPU's threads. 0, as at first, takes one for each usable physical core."""
    if not 0 <= threads < 2**31:
        raise ValueError(f"threads is {threads}; it must be a count, or 0 for the default")
    HOST.reset(threads)
