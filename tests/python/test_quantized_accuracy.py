"""On files that llama.cpp quantized, our error is at most 1.25 times its own, and at the 90th
percentile 1.5 times.

Errors are measured against the dequantized model: the gguf package decodes the file to F32, and
llama.cpp runs that.
"""

import json
import re
import subprocess

import gguf
import numpy as np
import pytest
import tiny_models
from gguf_edit import rewrite
from llama_logits import llama_logits
from texts import PROSE
from tiny_models import hexpert_logits, row_errors

FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
# The smaller IQ formats need an importance matrix, and take many seconds to set up.
FORMATS += ["IQ4_NL", "IQ4_XS", "IQ3_S"]
IDS = np.random.default_rng(0).integers(2, tiny_models.VOCABULARY, 192).tolist()
# From 32 tokens up, a llama.cpp with BLAS leaves its quantized kernels for plain F32.
LLAMA_CPP_PREFILL = 31


@pytest.fixture(scope="module")
def unquantized(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory)


def quantize(llama_cpp, source, target, mix, *options):
    command = [llama_cpp / "bin/llama-quantize", *options, source, target, mix, "2"]
    subprocess.run(command, check=True, capture_output=True)
    return target


def root_mean_square(errors):
    return np.sqrt(np.mean(errors**2))


def assert_as_accurate(hexpert, llama_cpp, path, ids, summary=root_mean_square):
    dequantized = rewrite(path, path.with_name("dequantized.gguf"))
    exact = llama_logits(llama_cpp, dequantized, ids, len(ids))
    dequantized.unlink()
    for our_batch, their_batch in [(1, 1), (len(ids), LLAMA_CPP_PREFILL)]:
        ours = hexpert_logits(hexpert, path, ids, path.with_name("out.npy"), "--batch", our_batch)
        theirs = llama_logits(llama_cpp, path, ids, their_batch)
        our_errors, their_errors = row_errors(ours, exact), row_errors(theirs, exact)
        our_error, their_error = summary(our_errors), summary(their_errors)
        print(f"batch {our_batch}: our error is {our_error / their_error:.2f} times theirs")
        assert our_error <= 1.25 * their_error < 0.2
        assert np.percentile(our_errors, 90) <= 1.5 * np.percentile(their_errors, 90)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(hexpert, llama_cpp, unquantized, tmp_path, name):
    path = quantize(llama_cpp, unquantized("qwen2"), tmp_path / "model.gguf", name, "--pure")
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors]
    assert types.count(name) >= 14
    assert_as_accurate(hexpert, llama_cpp, path, IDS)


@pytest.mark.parametrize(
    ("name", "mix"), [("qwen3moe", "Q4_K_M"), ("mixtral", "Q2_K"), ("granitemoe", "Q5_0")]
)
def test_experts(hexpert, llama_cpp, unquantized, tmp_path, name, mix):
    """The median, since either program's rounding changes a few tokens' experts by chance."""
    path = quantize(llama_cpp, unquantized(name), tmp_path / "model.gguf", mix)
    assert_as_accurate(hexpert, llama_cpp, path, IDS, np.median)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v3",
        "mistral3",
        "glm4moe",
        "minimax-m2",
        "qwen3next",
        "qwen35moe",
        "gpt-oss",
        "gemma4",
        "gemma4-moe",
    ],
)
def test_families(hexpert, llama_cpp, tmp_path, name):
    tiny_models.build(name, tmp_path, **tiny_models.AS_LLAMA_CPP.get(name, {}))
    hexpert("convert", tmp_path, tmp_path / "f32.gguf", "--quant", "f32")
    path = quantize(llama_cpp, tmp_path / "f32.gguf", tmp_path / "model.gguf", "Q4_K_M")
    assert_as_accurate(hexpert, llama_cpp, path, IDS[:96], np.median)


def test_a_real_model(hexpert, llama_cpp, smollm, tmp_path):
    hexpert("convert", smollm, tmp_path / "f16.gguf", "--quant", "f16")
    path = quantize(llama_cpp, tmp_path / "f16.gguf", tmp_path / "model.gguf", "Q4_K_M")
    ids = json.loads(hexpert("tokenize", path, "-p", " ".join(PROSE)).stdout)
    assert_as_accurate(hexpert, llama_cpp, path, ids[:48])
    for file in tmp_path.iterdir():
        file.unlink()


def perplexity_from(command):
    """On busy cores, llama-perplexity often exits before its log's last lines are written."""
    for _ in range(20):
        done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        if found := re.search(r"PPL = ([\d.]+) \+/-", done.stdout + done.stderr):
            return float(found[1])
    pytest.fail(f"llama-perplexity printed no result:\n{done.stderr[-2000:]}")


def test_perplexity_agrees(hexpert, llama_cpp, unquantized, tmp_path):
    text = tmp_path / "text"
    text.write_text(" ".join(f"item {i * i} is the last one." for i in range(60)))
    arguments = [unquantized("qwen2"), "-f", text]
    command = [llama_cpp / "bin/llama-perplexity", "-t", "1", "-c", "256", "-m", *arguments]
    expected = perplexity_from(command)
    ours = hexpert("perplexity", *arguments, "--ctx", 256)
    assert float(ours.stdout) == pytest.approx(expected, rel=1e-3)
