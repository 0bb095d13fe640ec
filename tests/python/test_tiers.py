"""Whole models on every tier that the machine has, against a forward pass in float64."""

import numpy as np
import numpy_models
import pytest
from tiny_models import DEVICE, VOCABULARY, hexpert_logits, row_errors

TOKENS = 80  # more than a page
# The F16 cache sets the CPU's error. A GPU also rounds activations to the weights' type.
TOLERANCES = {"f32": 1e-3, "bf16": 1e-3} if DEVICE == "cpu" else {"f32": 4e-3}


def clear_cut_ids(model):
    """Random ids on which no router is near a tie, and their logits."""
    random = np.random.default_rng(0)
    ids = random.integers(2, VOCABULARY, TOKENS)
    for _ in range(10 * TOKENS):
        logits, margins = model.forward(ids)
        close = margins < 0.01
        if not close.any():
            return ids, logits
        ids[close] = random.integers(2, VOCABULARY, close.sum())
    raise AssertionError("found no ids with clear-cut routing")


@pytest.mark.parametrize("quant", TOLERANCES)
@pytest.mark.parametrize("name", numpy_models.MODEL_TYPES)
def test_logits_match_float64(hexpert, tmp_path, name, quant):
    ids, expected = clear_cut_ids(numpy_models.build(name, tmp_path))
    path = tmp_path / "model.gguf"
    hexpert("convert", tmp_path, path, "--quant", quant)
    for tier in hexpert.tiers(DEVICE):
        for batch in (37, 1):
            options = [*tier, "--batch", batch]
            actual = hexpert_logits(hexpert, path, ids, tmp_path / "logits.npy", *options)
            assert row_errors(actual, expected).max() < TOLERANCES[quant], options
