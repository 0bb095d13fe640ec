"""The check with which bench/experts.py refuses to time a wrong result."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow  # a sanitized library can't go into Python

EXPERTS, WIDTH = 4, 256


@pytest.fixture
def experts(torch, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    modules = [importlib.import_module(name) for name in ("python_calls", "experts")]
    for name, size in {"EXPERTS": EXPERTS, "TOP_K": 2, "ROWS": WIDTH, "COLUMNS": WIDTH}.items():
        for module in modules:
            monkeypatch.setattr(module, name, size)
    torch.manual_seed(0)
    return modules[1]


@pytest.mark.parametrize("factor", [1.0, 0.8, float("nan")])
def test_one_wrong_token_fails_the_case(experts, capsys, factor):
    layer, batch = experts.random_layer(), experts.random_batches(16)[0]
    result = layer.run(batch)
    result[5] *= factor
    time = experts.measure("case", [lambda: result], experts.reference(layer, batch), timed=False)
    assert (time is None) == ("failed" in capsys.readouterr().out) == (factor != 1.0)
