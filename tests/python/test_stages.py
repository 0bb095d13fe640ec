"""Every architecture, divided over stages and ranks, gives the bits of one stage. The workload has
ragged batches, the prefix cache and drafts; tests/unit/test_stages.c has more layouts."""

import subprocess

import pytest
import tiny_models
from tiny_models import DEVICE, MODELS

# As in tests/unit/layouts.h. A star repeats its letter at every boundary that the model allows.
LAYOUTS = ["n", "n*"] if DEVICE == "cuda" else ["c", "c*", "Cc"]
# Layers that share a cache stay together, so these need some before them.
DEEPER = {
    "gemma4": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_any_division_gives_the_bits_of_one_stage(hexpert, tmp_path, name):
    tiny_models.build(name, tmp_path, **DEEPER.get(name, {}))
    hexpert("convert", tmp_path, tmp_path / "q8_0.gguf", "--quant", "q8_0")
    command = [hexpert.path.with_name("stages_driver"), tmp_path / "q8_0.gguf", *LAYOUTS]
    one, *divided = subprocess.check_output(command, text=True).split()
    assert divided == [one] * (len(LAYOUTS) - 1)
