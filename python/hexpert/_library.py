"""The two shared libraries: loading them on first use, their functions, and their errors."""

import ctypes
import enum
import functools
import os
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any


class Type(enum.IntEnum):
    """The formats of weights, with the numbers that GGUF gives them."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    IQ1_M = 29
    BF16 = 30
    MXFP4 = 39
    NVFP4 = 40
    Q2_0 = 42
    F8_E4M3 = 43


ERROR_ARGUMENT, ERROR_WORKSPACE, ERROR_DATA = 1, 4, 7
_EXCEPTIONS = {ERROR_ARGUMENT: ValueError, 3: MemoryError, 6: OSError, ERROR_DATA: ValueError}

_OPERATIONS = ["matmul", "route", "moe", "group_slots", "ungroup_slots", "gather", "rope"]
_OPERATIONS += ["attention", "attention_merge", "sample_top_p", "sample_logits"]

# Each function's result, then its parameters.
KERNEL_FUNCTIONS: dict[str, list[Any]] = {
    "hx_last_error": [c_char_p],
    "hx_version": [c_char_p],
    "hx_type_bytes": [c_int64, c_int, c_int64],
    "hx_queue_create": [c_int, c_void_p, c_void_p],
    "hx_queue_destroy": [None, c_void_p],
    "hx_queue_describe": [c_int, c_void_p, c_void_p],
    "hx_queue_set_stream": [c_int, c_void_p, c_void_p],
    "hx_queue_set_workspace": [c_int, c_void_p, c_void_p, c_size_t],
    "hx_queue_measure": [None, c_void_p, c_void_p],
    **{f"hx_{name}": [c_int, c_void_p, c_void_p] for name in _OPERATIONS},
}
ENGINE_FUNCTIONS: dict[str, list[Any]] = {
    "hx_model_open": [c_int, c_char_p, c_void_p],
    "hx_model_close": [None, c_void_p],
    "hx_model_describe": [c_int, c_void_p, c_void_p],
    "hx_tokenize": [c_int, c_void_p, c_void_p, c_void_p, c_void_p],
    "hx_token_text": [c_void_p, c_void_p, c_int32, c_void_p],
    "hx_chat_create": [c_int, c_void_p, c_char_p, c_void_p],
    "hx_chat_destroy": [None, c_void_p],
    "hx_prompt_create": [c_int, c_void_p, c_char_p, c_size_t, c_void_p],
    "hx_prompt_destroy": [None, c_void_p],
    "hx_prompt_describe": [c_int, c_void_p, c_void_p],
    "hx_generator_create": [c_int, c_void_p, c_void_p],
    "hx_generator_destroy": [None, c_void_p],
    "hx_generator_describe": [c_int, c_void_p, c_void_p],
    "hx_generator_step": [c_bool, c_void_p],
    "hx_request_submit": [c_int, c_void_p, c_void_p, c_void_p],
    "hx_request_destroy": [None, c_void_p],
    "hx_request_next": [c_int, c_void_p, c_void_p],
}


def _load(name: str, functions: dict[str, list[Any]]) -> ctypes.CDLL:
    folder = os.environ.get("HEXPERT_LIBRARY_DIR") or Path(__file__).parent / "lib"
    path = Path(folder, f"libhexpert_{name}.so")
    if not path.is_file():
        raise ImportError(
            f"{path} is missing: install hexpert with pip, or set HEXPERT_LIBRARY_DIR to the src "
            "folder of a build"
        )
    library = ctypes.CDLL(str(path.resolve()))
    for symbol, (result, *parameters) in functions.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, parameters
    return library


@functools.cache
def kernels() -> ctypes.CDLL:
    return _load("kernels", KERNEL_FUNCTIONS)


@functools.cache
def engine() -> ctypes.CDLL:
    kernels()  # the engine's library then finds it loaded
    return _load("engine", ENGINE_FUNCTIONS)


def version() -> str:
    """The version of the libraries, as "major.minor.patch"."""
    return str(kernels().hx_version().decode())


def last_error() -> str:
    """The calling thread's, in the terms of this package."""
    message = str(kernels().hx_last_error().decode(errors="replace"))
    message = message.replace("rebuild with `make CUDA=1`", "reinstall with HEXPERT_CUDA=ON")
    return message.replace("`template_text`", "`chat_template`")


def check(status: int) -> None:
    """Raises the calling thread's latest failure, unless the status is HX_OK."""
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(last_error())


def create(function: Any, *arguments: object) -> c_void_p:
    """Calls a function whose last parameter receives a handle."""
    handle = c_void_p()
    check(function(*arguments, ctypes.byref(handle)))
    return handle


def _destroy(function: Any, handle: c_void_p, process: int, _needs: object) -> None:
    if os.getpid() == process:  # a forked child would wait for threads that it doesn't have
        function(handle)


class Handle:
    """Destroys a library object once nothing refers to it, and before the objects that it needs.
    It can be passed to the library's functions."""

    def __init__(self, handle: c_void_p, destroy: Any, *needs: object) -> None:
        self._as_parameter_ = handle
        self.address = handle.value
        # At exit, another thread may still be using it.
        weakref.finalize(self, _destroy, destroy, handle, os.getpid(), needs).atexit = False


def describe(function: Any, handle: object, kind: type[ctypes.Structure]) -> Any:
    info = kind(size=ctypes.sizeof(kind))
    check(function(handle, ctypes.byref(info)))
    return info
