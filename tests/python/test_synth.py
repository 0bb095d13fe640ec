"""`hexpert synth` writes files that behave like the models they stand in for."""

import json
import re

import numpy as np
import pytest
import tiny_models
from gguf_files import run_llama, tensors_of
from llama_logits import llama_logits

# Each real model's layers, its parameters, and those of them outside the layers.
SHAPES = {
    "qwen3-30b-a3b": (48, 30_532_122_624, 2048 * (2 * 151_936 + 1)),
    "qwen3-8b": (36, 8_190_735_360, 4096 * (2 * 151_936 + 1)),
    "qwen3-0.6b": (28, 596_049_920, 1024 * (151_936 + 1)),
    "qwen2.5-7b": (28, 7_615_616_512, 3584 * (2 * 152_064 + 1)),
    "mixtral-8x7b": (32, 46_702_792_704, 4096 * (2 * 32_000 + 1)),
    "granite-3.1-1b-a400m": (24, 1_334_628_352, 1024 * (49_155 + 1)),
    "smollm2-135m": (30, 134_515_008, 576 * (49_152 + 1)),
}
MIXES = "f32 f16 bf16 q8_0 q4_k_m q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k"
MIXES += " q2_0 mxfp4 iq4_nl iq4_xs iq3_s iq3_xxs iq2_s iq2_xs iq2_xxs iq1_m iq1_s"
MIXES += " nvfp4 f8_e4m3"


@pytest.fixture
def synth(hexpert, tmp_path):
    """Files are large, so each replaces the last, and none outlives its test."""
    path = tmp_path / "shape.gguf"

    def run(shape, *options):
        hexpert("synth", shape, path, *options)
        return path

    yield run
    path.unlink(missing_ok=True)


@pytest.fixture
def text(tmp_path):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz    "), 4000)
    path = tmp_path / "text"
    path.write_text("".join(letters) + " Größe 12\n", "utf-8")
    return path


def test_the_help_lists_what_is_tested_here(hexpert):
    words = re.split(r"[\s,|]+", hexpert("synth", "--help").stdout)
    assert {*SHAPES, *MIXES.split()} <= set(words)
    refusal = hexpert("synth", "qwen9", "out.gguf", status=2).stderr
    for shape in ("qwen3-30b-a3b", "qwen3.8-flash-next", "gpt-oss-20b", "inkling-2-mini"):
        assert shape in words and shape in refusal
    assert " will do." in refusal, "the list has outgrown a message"


@pytest.mark.parametrize("shape", SHAPES)
def test_llama_cpp_runs_a_layer_of_the_real_size(llama_cpp, synth, shape):
    path = synth(shape, "--layers", 1, "--quant", "q2_k")
    options = ["-m", path, "-p", 0, "-n", 1, "-r", 1, "-t", 1, "-o", "jsonl"]
    report = json.loads(run_llama(llama_cpp, "bench", *options).splitlines()[0])
    layers, parameters, outside = SHAPES[shape]
    assert outside + layers * (report["model_n_params"] - outside) == parameters


def test_llama_cpp_agrees_at_the_real_size(hexpert, llama_cpp, synth, tmp_path):
    """Both round activations to 8 bits, each in its own way."""
    path, ids = synth("deepseek-v2-lite", "--layers", 2), [300, 4000, 49_000, 7, 812]
    ours = tiny_models.hexpert_logits(hexpert, path, ids, tmp_path / "logits.npy")
    assert np.allclose(ours.std(axis=1), 5, rtol=0.15)
    errors = tiny_models.row_errors(ours, llama_logits(llama_cpp, path, ids, 1))
    tiny_models.assert_mostly_under(errors, 0.03)


@pytest.mark.parametrize("mix", MIXES.split())
def test_every_mix_gives_lively_logits(hexpert, synth, tmp_path, mix):
    path = synth("granite-3.1-1b-a400m", "--layers", 1, "--quant", mix)
    assert mix.upper().replace("K_M", "K") in hexpert("info", path).stdout.split()
    ids = [300, 4000, 49_000]
    logits = tiny_models.hexpert_logits(hexpert, path, ids, tmp_path / "logits.npy")
    assert np.allclose(logits.std(axis=1), 5, rtol=0.15)
    assert (logits.argmax(axis=1) != ids).all()
    assert np.abs(np.corrcoef(logits) - np.eye(3)).max() < 0.5


def test_the_thread_count_changes_nothing(synth):
    files = [synth("smollm2-135m", "--layers", 2, "-t", count).read_bytes() for count in (1, 3)]
    assert files[0] == files[1]


def test_llama_cpp_finds_the_same_tokens(hexpert, llama_cpp, synth, text):
    path = synth("smollm2-135m", "--layers", 1)
    theirs = run_llama(llama_cpp, "tokenize", "-m", path, "-f", text, "--ids", "--log-disable")
    ours = json.loads(hexpert("tokenize", path, "-f", text).stdout)
    assert ours == json.loads(theirs.splitlines()[0])
    assert len(ours) < 2500


def test_routing_is_balanced_in_every_layer(llama_cpp, synth, text, tmp_path):
    path, counts_path = synth("granite-3.1-1b-a400m", "--layers", 8), tmp_path / "counts.gguf"
    options = ["-f", text, "-o", counts_path, "-c", 128, "-b", 128, "--chunks", 1, "-t", 1]
    run_llama(llama_cpp, "imatrix", "-m", path, *options, "--no-ppl")
    tensors = tensors_of(counts_path)
    for layer in range(8):
        loads = tensors[f"blk.{layer}.ffn_up_exps.weight.counts"].data.ravel()
        assert loads.sum() == 128 * 8
        assert loads.std() / loads.mean() < 0.3  # chance alone gives 0.15; a collapse, 1.7
