"""A model's file that another program changes while it is in use."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from conftest import PYTHON_ENVIRONMENT
from gguf_edit import rewrite
from serving import TEMPLATE, TEXT, serving, write_scripted_model


@pytest.fixture
def files(tmp_path):
    """Two models of one size, which say "old" and "new"."""
    scripts = {word: {"say": [word.encode()]} for word in ("old", "new")}
    return [
        write_scripted_model(tmp_path / f"{word}.gguf", scripts[word], TEMPLATE) for word in scripts
    ]


def ask(server, status=200):
    return server.post(TEXT, status, prompt="@say@", temperature=0)


def overwrite(old, new):
    with old.open("r+b") as file:
        file.write(new.read_bytes())


@pytest.mark.parametrize("change", [overwrite, lambda old, _: os.truncate(old, 10)])
def test_a_served_file_that_changes_gives_errors(hexpert, files, change):
    with serving(hexpert, files[0]) as server:
        assert ask(server)["choices"][0]["text"] == "old"
        change(*files)
        for _ in range(2):
            assert "modified" in ask(server, 500)["error"]["message"]


def test_a_served_file_may_be_linked_and_replaced(hexpert, files):
    old, new = files
    with serving(hexpert, old) as server:
        os.link(old, old.with_suffix(".link"))
        old.chmod(0o400)
        new.replace(old)
        assert ask(server)["choices"][0]["text"] == "old"


def test_shards_may_outnumber_the_descriptors(hexpert, files, tmp_path):
    """Some models are published with a shard for each tensor."""
    pictures = {f"v.{i}": np.ones(8, np.float32) for i in range(200)}
    rewrite(files[0], tmp_path / "split.gguf", tensors=pictures, split_max_tensors=1)
    first = next(tmp_path.glob("split-00001-*"))

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (180, 180))

    result = hexpert("complete", first, "-p", "@say@", "--temp", 0, preexec_fn=limit)
    assert "old" in result.stdout


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(
        command, env=PYTHON_ENVIRONMENT, capture_output=True, text=True, timeout=120, check=False
    )


# Reading the lost pages stands for a step that is under way, which no check could come before.
CUT_SHORT = """
import ctypes, os, sys, hexpert
path = sys.argv[1]
model = hexpert.Model(path, device="cpu", threads=1)
print("".join(model.generate("@say@", temperature=0)))
(mapping,) = [line for line in open("/proc/self/maps") if path in line]
os.truncate(path, 10)
ctypes.string_at(int(mapping.split()[0].split("-")[0], 16) + 100_000, 1)
for use in (model.generate, model.chat):
    try:
        print("".join(use("@say@")))
    except OSError as error:
        print(error)
"""

ANOTHER_FILE = """
import mmap, os, sys, hexpert
model = hexpert.Model(sys.argv[1], device="cpu", threads=1)
with open(sys.argv[2], "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
os.truncate(sys.argv[2], 0)
print(pages[-1])
"""

# When faulthandler is disabled, it puts back the handler that it found, which is the library's.
UNLOADED = """
import _ctypes, ctypes, faulthandler, os, signal, sys
library = ctypes.CDLL(os.environ["HEXPERT_LIBRARY_DIR"] + "/libhexpert_engine.so")
model = ctypes.c_void_p()
assert library.hx_model_open(sys.argv[1].encode(), ctypes.byref(model)) == 0
faulthandler.enable()
library.hx_model_close(model)
_ctypes.dlclose(library._handle)
faulthandler.disable()
signal.raise_signal(signal.SIGBUS)
"""


@pytest.mark.slow
def test_in_python_a_file_cut_short_raises(files):
    result = python(CUT_SHORT, files[0])
    assert result.returncode == 0, result.stderr
    first, *errors = result.stdout.splitlines()
    assert first == "old"
    assert ["modified" in error for error in errors] == [True, True]


@pytest.mark.slow
def test_a_fault_in_another_mapping_is_not_hidden(files):
    assert python(ANOTHER_FILE, *files).returncode == -signal.SIGBUS


@pytest.mark.slow
def test_the_handler_outlives_dlclose(files):
    result = python(UNLOADED, files[0])
    assert result.returncode == -signal.SIGBUS, result.stderr
