"""Experts past `--ram` stay on the disk. tests/unit/test_offload.c has them beneath a GPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import PYTHON_ENVIRONMENT
from serving import TEXT, serving
from test_memory import PEAK_OF_CHILD

pytestmark = pytest.mark.slow  # the sanitizers multiply memory

IDS = ",".join(str(i * 251) for i in range(40))
MIB = 1 << 20


@pytest.fixture(scope="module")
def model(hexpert, tmp_path_factory):
    """It has 306 MiB of experts, and the plan sets 512 MiB aside for the workspace."""
    path = tmp_path_factory.mktemp("disk") / "model.gguf"
    hexpert("synth", "granite-3.1-1b-a400m", path, "--layers", 6, "--quant", "q8_0")
    yield path
    path.unlink()


def test_any_cap_gives_the_same_bits_and_is_kept(hexpert, model, tmp_path):
    def run(*options):
        output = tmp_path / "logits.npy"
        line = [hexpert.path, "logits", model, "--ids", IDS, "-o", output, "--ctx", 64, *options]
        command = [sys.executable, "-c", PEAK_OF_CHILD, *map(str, line), "--device", "cpu"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        return output.read_bytes(), int(result.stdout), result.stderr

    expected, whole_peak, plan = run("--batch", 7)
    assert "Disk" not in plan
    for ram, threads in ((680, 1), (760, 2)):
        logits, peak, plan = run("--batch", 7, "--ram", f"{ram}M", "-t", threads)
        on_disk = float(re.search(r"Disk +([\d.]+) MiB", plan)[1]) * MIB
        assert logits == expected
        assert on_disk > 100 * MIB
        assert peak < whole_peak - 0.8 * on_disk


def test_layers_of_several_sizes_give_the_same_bits(hexpert, tmp_path):
    """They also miss more experts at once than one ranking lists."""
    path, output = tmp_path / "model.gguf", tmp_path / "logits.npy"
    hexpert("synth", "qwen3-30b-a3b", path, "--layers", 3)
    line = [
        "logits",
        path,
        "--ids",
        IDS,
        "-o",
        output,
        "--ctx",
        64,
        "--batch",
        19,
        "--device",
        "cpu",
    ]
    hexpert(*line)
    expected = output.read_bytes()
    plan = hexpert(*line, "--ram", f"{path.stat().st_size // MIB + 200}M").stderr
    path.unlink()
    assert "Disk" in plan
    assert output.read_bytes() == expected


def test_a_cap_that_is_too_small_is_refused(hexpert, model):
    result = hexpert("complete", model, "-p", "a", "--ram", "100M", "--device", "cpu", status=1)
    assert re.search(r"--ram allows 100 MiB, and the model needs \d+ MiB more", result.stderr)


def test_a_servers_default_cache_shrinks_to_the_cap(hexpert, model):
    with serving(hexpert, model, "--ram", "800M", "--device", "cpu") as server:
        reply = server.post(TEXT, prompt=[1, 2, 3], max_tokens=1)
    assert reply["usage"]["completion_tokens"] == 1


IN_A_FORKED_CHILD = """
import os, pathlib, re, sys
from hexpert import Model
def report():
    status = pathlib.Path("/proc/self/status").read_text()
    print(re.search("RssAnon:(.*)kB", status)[1], flush=True)
model = Model(sys.argv[1], device="cpu", context=64, parallel=1, ram=780 << 20)
"".join(model.generate("a b c d e f g h", max_tokens=4, temperature=0))
report()
if os.fork() == 0:
    report()
    os._exit(0)
os.wait()
"""


def test_a_forked_child_keeps_none_of_the_slots(model):
    """It would hold a second copy of each slot that the parent fills again."""
    command = [sys.executable, "-W", "ignore", "-c", IN_A_FORKED_CHILD, model]
    output = subprocess.check_output(command, env=PYTHON_ENVIRONMENT)
    parent, child = (int(kib) << 10 for kib in output.split())
    assert child < parent - 100 * MIB


def test_a_deleted_file_still_serves_and_one_cut_short_gives_an_error(model, tmp_path):
    from hexpert import Model

    path = shutil.copy(model, tmp_path / "copy.gguf")
    with pytest.warns(match="does not fit in RAM"):
        loaded = Model(path, device="cpu", context=64, parallel=1, ram=780 * MIB)
    with loaded, open(path, "r+b") as file:
        text = "".join(loaded.generate("a b c", max_tokens=4, temperature=0))
        os.unlink(path)
        assert "".join(loaded.generate("a b c", max_tokens=4, temperature=0)) == text
        file.truncate(model.stat().st_size // 2)
        with pytest.raises(OSError, match="modified or became unreadable"):
            "".join(loaded.generate("d e f", max_tokens=4))
