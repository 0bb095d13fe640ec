"""Fixtures that the Python tests share."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODEL_FILES = ["*.json", "model*.safetensors", "merges.txt"]


class Hexpert:
    """Runs the program: `hexpert("tokenize", model, "-f", path).stdout`."""

    def __init__(self, path, cache):
        self.path = path
        self.cache = cache

    def environment(self, extra=None):
        # A sanitizer's report must not pass for the exit status 1 of bad input.
        sanitizers = {"ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
        return {**os.environ, **sanitizers, "HEXPERT_CACHE": str(self.cache), **(extra or {})}

    def __call__(self, *arguments, status=0, env=None, text=True, timeout=600, **options):
        """Fails the test unless the program exits with `status`; None accepts any."""
        result = subprocess.run(
            [self.path, *map(str, arguments)],
            capture_output=True,
            check=False,
            env=self.environment(env),
            timeout=timeout,
            **({"encoding": "utf-8", "errors": "replace"} if text else {}),
            **options,
        )
        assert status in (None, result.returncode), f"exit {result.returncode}: {result.stderr}"
        return result

    def tiers(self, device):
        """The options that force each tier that this machine has, apart from the reference."""
        listed = re.search(r"tier .*\(of (.*)\)", self("info", "--device", device).stdout)[1]
        return [(f"--{device}-tier", name) for name in listed.split(", ") if name != "reference"]


@pytest.fixture(scope="session")
def hexpert(tmp_path_factory):
    path = Path(os.environ.get("HEXPERT_BIN", ROOT / "build/hexpert")).resolve()
    assert path.is_file(), f"{path} is missing: run `make`, or set HEXPERT_BIN"
    return Hexpert(path, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's bin/, lib/ and include/."""
    prefix = os.environ.get("LLAMA_CPP_PREFIX")
    if not prefix:
        pytest.skip("no llama.cpp: install micromamba for `make test`, or set LLAMA_CPP_PREFIX")
    assert (Path(prefix) / "bin").is_dir(), f"LLAMA_CPP_PREFIX={prefix} has no bin folder"
    return Path(prefix)


def snapshot(repository, patterns):
    """A model's folder in the Hugging Face cache, downloaded on first use."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


@pytest.fixture(scope="session")
def smollm():
    return snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL_FILES)


@pytest.fixture(scope="session")
def granite():
    return snapshot("ibm-granite/granite-3.1-1b-a400m-instruct", MODEL_FILES)


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return snapshot("openai-community/gpt2", ["config.json", "tokenizer*.json"])


def pytest_collection_modifyitems(items):
    """Marks the tests that need a real model or llama.cpp, for `-m "not slow"` to leave out."""
    for item in items:
        if {"smollm", "granite", "gpt2_tokenizer", "llama_cpp"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
