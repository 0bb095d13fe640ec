"""Finds a model's GGUF file. Downloading and converting are left to the hexpert program."""

import errno
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path


def _program() -> str:
    """The one that came with the libraries, whose environment need not be on the PATH."""
    if folder := os.environ.get("HEXPERT_LIBRARY_DIR"):
        candidates = [Path(folder).resolve().parent / "hexpert"]
    else:
        files = metadata.files("hexpert") or []
        candidates = [Path(file.locate()) for file in files if file.name == "hexpert"]
    found = next((str(path) for path in candidates if path.is_file()), shutil.which("hexpert"))
    if not found:
        raise FileNotFoundError("the hexpert program is not on the PATH; give a GGUF file instead")
    return found


def _download(name: str, *options: str) -> bytes:
    result = subprocess.run([_program(), "download", *options, "--", name], stdout=subprocess.PIPE)
    if result.returncode != 0:
        raise OSError(f"cannot get {name}; the hexpert program has printed why")
    return result.stdout.removesuffix(b"\n")


def local_file(model: str | os.PathLike[str]) -> bytes:
    name = os.fspath(model)
    if os.path.isfile(name):
        return os.fsencode(name)
    may_be_remote = ":" in name or name.startswith(("hf.co/", "huggingface.co/", "www."))
    if name.endswith(".gguf") and not may_be_remote and not os.path.exists(name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return _download(name)


def local_head(model: str | os.PathLike[str]) -> bytes:
    """The file of its own that holds a model's head for multi-token prediction; empty if none."""
    return _download(os.fspath(model), "--mtp").partition(b"\n")[2]
