"""The quantized KV caches against F16, and the KL divergence that measures them."""

import re

import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import float_tensors, rewrite
from tiny_models import DEVICE, MODELS, hexpert_logits, row_errors

IDS = np.random.default_rng(0).integers(2, tiny_models.VOCABULARY, 150).tolist()


@pytest.fixture(scope="module")
def converted(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory)


@pytest.fixture
def logits(hexpert, tmp_path):
    def run(path, *options, ids=IDS):
        return hexpert_logits(hexpert, path, ids, tmp_path / "logits.npy", *options)

    return run


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_attention_undoes_the_transform(converted, logits, name):
    """Leaving any part in the cache's basis would give an error of about 1."""
    expected = logits(converted(name))
    for batch in (len(IDS), 1):
        errors = row_errors(logits(converted(name), "--kv", "q8_0", "--batch", batch), expected)
        assert 0 < np.median(errors) < 0.05


def test_an_outlier_does_not_drown_its_block(converted, logits, tmp_path):
    """One channel of each head of V gets 16 times as large, and the output matrix makes up for it.
    Plain Q4_0 would then round nearly all of its block to 0, which is half of the head."""
    source = converted("llama-biases")
    tensors = float_tensors(source)
    for layer in range(2):
        tensors[f"blk.{layer}.attn_v.weight"][::64] *= 16
        tensors[f"blk.{layer}.attn_v.bias"][::64] *= 16
        tensors[f"blk.{layer}.attn_output.weight"][:, ::64] /= 16
    spiky, expected = rewrite(source, tmp_path / "spiky.gguf", tensors=tensors), logits(source)
    plain, tamed = (row_errors(logits(p, "--kv", "q4_0"), expected) for p in (source, spiky))
    assert np.median(tamed) < 1.5 * np.median(plain)


# ---- KL divergence ----


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"item {i * i} is the last one." for i in range(25)))
    return tmp_path / "text"


@pytest.mark.parametrize("other", ["file", "cache", "both"])
def test_the_divergence_is_pytorchs(hexpert, converted, logits, text, tmp_path, other):
    model = baseline = converted("qwen2")
    options, cache = ["--kv", "q4_0", "--ctx", 100, "--windows", 2, "--device", DEVICE], "f16"
    if other != "cache":
        louder = {"output_norm.weight": 1.5 * float_tensors(model)["output_norm.weight"]}
        baseline = rewrite(model, tmp_path / "louder.gguf", tensors=louder)
        options += ["--against", baseline]
    if other != "file":
        options += ["--against-kv", cache := "q8_0"]
    result = hexpert("perplexity", model, "-f", text, *options)

    ids = tiny_models.make_tokenizer().encode(text.read_text())
    windows = [[tiny_models.BOS_ID, *ids[start + 1 : start + 99]] for start in (0, 100)]
    ours, theirs = (
        torch.tensor(np.vstack([logits(path, "--kv", kv, ids=w)[50:] for w in windows]))
        for path, kv in ((model, "q4_0"), (baseline, cache))
    )
    ours, theirs = ours.double().log_softmax(1), theirs.double().log_softmax(1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    loss = torch.nn.functional.nll_loss(ours, torch.tensor(ids[51:100] + ids[151:200]))
    printed = [float(line) for line in result.stdout.split()]
    assert printed == pytest.approx([loss.exp().item(), divergence.item()], rel=2e-3)
    same = (ours.argmax(1) == theirs.argmax(1)).double().mean().item()
    assert float(re.search(r"the same in (.*)%", result.stderr)[1]) == pytest.approx(
        100 * same, abs=1.1
    )


def test_another_vocabulary_is_refused(hexpert, converted, text, tmp_path):
    model, tokens = (
        converted("qwen2"),
        tiny_models.make_tokenizer().convert_ids_to_tokens(range(320)),
    )
    first, second = tokens.index("1"), tokens.index("2")
    tokens[first], tokens[second] = "2", "1"
    other = rewrite(model, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    error = hexpert("perplexity", model, "-f", text, "--against", other, status=1).stderr
    assert "different vocabularies" in error
