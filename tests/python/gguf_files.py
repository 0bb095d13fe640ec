"""Looks into GGUF files with the gguf package, and hands them to llama.cpp's programs."""

import subprocess
import sys

import gguf


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def run_llama(llama_cpp, program, *arguments):
    command = [llama_cpp / "bin" / f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout + result.stderr


def peak_megabytes(*command):
    """Measured from a fresh interpreter, since a child starts with its parent's peak."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    kibibytes = subprocess.check_output([sys.executable, "-c", script, *map(str, command)])
    return int(kibibytes) * 1024 / 1e6
