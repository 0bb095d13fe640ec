"""llama.cpp's logits at every position, through libllama.

The library runs in a process of its own, because its OpenMP runtime clashes with PyTorch's.
"""

import ctypes
import os
import subprocess
import sys
from ctypes import POINTER, c_int8, c_int32, c_void_p


def llama_logits(prefix, model, ids, batch):
    import numpy as np

    command = [sys.executable, __file__, prefix, model, batch, *ids]
    result = subprocess.run([*map(str, command)], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return np.frombuffer(result.stdout, np.float32).reshape(len(ids), -1)


class Settings(ctypes.Structure):
    """Room for llama_model_params or llama_context_params; the names are those of the latter."""

    _fields_ = [("n_ctx", c_int32), ("n_batch", c_int32), ("rest", ctypes.c_int64 * 64)]


class Batch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("unused", c_void_p * 4),  # embeddings, positions and sequences, which have defaults
        ("logits", POINTER(c_int8)),
    ]


def write_logits(prefix, path, batch, ids):
    library = ctypes.CDLL(f"{prefix}/lib/libllama.so")

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    call("backend_init", None)
    settings = call("model_default_params", Settings)
    model = c_void_p(call("model_load_from_file", c_void_p, os.fsencode(path), settings))
    assert model, "llama.cpp refused the file"
    settings = call("context_default_params", Settings)
    settings.n_ctx = settings.n_batch = len(ids)
    context = c_void_p(call("init_from_model", c_void_p, model, settings))
    call("set_n_threads", None, context, 1, 1)
    size = call("vocab_n_tokens", c_int32, c_void_p(call("model_get_vocab", c_void_p, model)))

    for start in range(0, len(ids), batch):
        part = ids[start : start + batch]
        tokens, wanted = (c_int32 * len(part))(*part), (c_int8 * len(part))(*[1] * len(part))
        assert call("decode", c_int32, context, Batch(len(part), tokens, logits=wanted)) == 0
        rows = call("get_logits", c_void_p, context)
        sys.stdout.buffer.write(ctypes.string_at(rows, 4 * size * len(part)))


if __name__ == "__main__":
    write_logits(sys.argv[1], sys.argv[2], int(sys.argv[3]), [int(word) for word in sys.argv[4:]])
