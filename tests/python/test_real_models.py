"""Pretrained models against transformers in F32, on every tier that the machine has."""

import itertools

import torch
import transformers
from tiny_models import DEVICE, hexpert_logits, logits_of, row_errors

TEXT = (
    "A mixture of experts sends each token to a few of many small networks, so it reads only a "
    "part of its weights. def mean(xs):\n    return sum(xs) / len(xs)\n"
    "Paris est la capitale de la France, and 17 + 25 = 42."
)


def compare(hexpert, folder, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = logits_of(model, ids)
    del model
    path = tmp_path / "model.gguf"
    hexpert("convert", folder, path, "--quant", "bf16")  # as the weights were released
    for tier, batch in itertools.product(hexpert.tiers(DEVICE), (len(ids), 1)):
        options = [*tier, "--batch", batch]
        actual = hexpert_logits(hexpert, path, ids, tmp_path / "logits.npy", *options)
        errors = row_errors(actual, expected)
        print(f"{options}: errors up to {errors.max():.5f}, {errors.mean():.5f} on average")
        assert errors.mean() < 0.005, options
        assert errors.max() < 0.1, options
    options = ["-n", 4, "--temp", 0, "--device", DEVICE]
    text = hexpert("complete", path, "-p", "The capital of France is", *options).stdout
    path.unlink()
    assert "Paris" in text


def test_smollm(hexpert, smollm, tmp_path):
    compare(hexpert, smollm, tmp_path)


def test_granite(hexpert, granite, tmp_path):
    compare(hexpert, granite, tmp_path)
