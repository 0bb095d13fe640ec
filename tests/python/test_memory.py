"""Memory stays under the file's size + the cache in use + 500 MB, with a large vocabulary."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow  # the sanitizers multiply memory

ALLOWANCE = 500e6
CACHE_PER_TOKEN = 2 * 4 * 128 * 2  # one layer's K and V, 4 heads of 128, F16

# A child's peak starts at its parent's size, so the parent must be a small, fresh process.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture(scope="module")
def model(hexpert, tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "one-layer.gguf"
    hexpert("synth", "qwen3-30b-a3b", path, "--layers", 1)
    yield path
    path.unlink()


def assert_within_bound(hexpert, command, model, *options, tokens):
    line = [hexpert.path, command, model, "--device", "cpu", *options]
    peak = subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *map(str, line)])
    size = model.stat().st_size
    assert size / 3 < int(peak) < size + tokens * CACHE_PER_TOKEN + ALLOWANCE


def test_an_unused_context_takes_no_memory(hexpert, model):
    """This context's cache would take 2 GB."""
    assert_within_bound(hexpert, "complete", model, "-p", "a", "-n", 4, "--ctx", 2**20, tokens=5)


def test_logits_are_not_held_all_at_once(hexpert, model):
    """Held on the device and on the host, these logits would take 730 MB."""
    ids = ",".join(str(i * 251) for i in range(600))
    options = ["--ids", ids, "-o", "/dev/null", "--batch", 600]
    assert_within_bound(hexpert, "logits", model, *options, tokens=600)


def test_perplexity(hexpert, model):
    assert_within_bound(hexpert, "perplexity", model, "-f", __file__, "--windows", 1, tokens=512)


def test_bench(hexpert, model):
    assert_within_bound(hexpert, "bench", model, "-p", 512, "-n", 2, "-r", 1, tokens=512)
