"""Fixtures that the Python tests share."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODEL_FILES = ["*.json", "model*.safetensors", "merges.txt"]

# The Python package, here and in child processes, uses the libraries of the build under test.
PROGRAM = Path(os.environ.get("HEXPERT_BIN", ROOT / "build/hexpert")).resolve()
os.environ["HEXPERT_LIBRARY_DIR"] = str(PROGRAM.parent / "src")
PYTHON_ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "python"), os.getenv("PYTHONPATH")])),
}

# Keeps the program from the cache, token and settings that Hugging Face's tools have here.
WITHOUT_HUGGING_FACE = {
    **{name: "" for name in os.environ if name.startswith(("HF_", "HUGGING"))},
    "HF_HOME": os.devnull,
    "TRANSFORMERS_OFFLINE": "",
}

# Heavy tests need PyTorch, llama.cpp or a large download, and only `make test-all` runs them. They
# are those of these modules, those that use these fixtures, and those marked `heavy`.
HEAVY_MODULES = {
    "test_clients",
    "test_convert",
    "test_drop_ins",
    "test_families",
    "test_gguf",
    "test_head_downloads",
    "test_heads",
    "test_inkling",
    "test_logits",
    "test_matrix_scales",
    "test_memory",
    "test_model_metadata",
    "test_ops",
    "test_ops_errors",
    "test_ops_in_torch",
    "test_page",
    "test_quantized_accuracy",
    "test_quantized_cache",
    "test_qwen4",
    "test_real_models",
    "test_stages",
    "test_synth",
}
HEAVY_FIXTURES = {"torch", "llama_cpp", "granite"}
SLOW_FIXTURES = {"smollm", "granite", "gpt2_tokenizer", "llama_cpp"}


def unavailable(reason):
    """Skips a test whose download or oracle is missing. In CI, that fails it instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Hexpert:
    """Runs the program: `hexpert("tokenize", model, "-f", path).stdout`."""

    def __init__(self, path, cache):
        self.path = path
        self.cache = cache

    def environment(self, extra=None):
        # A sanitizer's report must not pass for the exit status 1 of bad input.
        sanitizers = {"ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
        caches = {**WITHOUT_HUGGING_FACE, "HEXPERT_CACHE": str(self.cache)}
        return {**os.environ, **sanitizers, **caches, **(extra or {})}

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
    assert PROGRAM.is_file(), f"{PROGRAM} is missing: run `make`, or set HEXPERT_BIN"
    return Hexpert(PROGRAM, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def torch():
    """PyTorch, for the heavy tests of a module that also has light ones."""
    import torch

    return torch


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's bin/, lib/ and include/."""
    prefix = os.environ.get("LLAMA_CPP_PREFIX")
    if not prefix:
        unavailable("no llama.cpp: install micromamba for `make test-all`, or set LLAMA_CPP_PREFIX")
    assert (Path(prefix) / "bin").is_dir(), f"LLAMA_CPP_PREFIX={prefix} has no bin folder"
    return Path(prefix)


def snapshot(repository, patterns):
    """A model's folder in the Hugging Face cache, downloaded on first use."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except OSError as error:
        unavailable(f"cannot download {repository}: {error}")


@pytest.fixture(scope="session")
def smollm():
    return snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL_FILES)


@pytest.fixture(scope="session")
def granite():
    return snapshot("ibm-granite/granite-3.1-1b-a400m-instruct", MODEL_FILES)


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return snapshot("openai-community/gpt2", ["config.json", "tokenizer*.json"])


def pytest_addoption(parser):
    text = "light tests need no PyTorch, llama.cpp or large download; heavy ones are the rest"
    parser.addoption("--part", choices=["light", "heavy", "all"], default="all", help=text)


def pytest_ignore_collect(collection_path, config):
    """Most heavy modules can't even be imported without PyTorch."""
    if config.getoption("part") == "light" and collection_path.stem in HEAVY_MODULES:
        return True
    return None


def pytest_itemcollected(item):
    if SLOW_FIXTURES & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)
    if HEAVY_FIXTURES & set(item.fixturenames) or item.path.stem in HEAVY_MODULES:
        item.add_marker(pytest.mark.heavy)


def pytest_collection_modifyitems(config, items):
    kept, others = [], []
    for item in items:
        part = "heavy" if item.get_closest_marker("heavy") else "light"
        (kept if config.getoption("part") in (part, "all") else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept
