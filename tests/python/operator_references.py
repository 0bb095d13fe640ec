"""What the operators' tests share: random weights, and the operators in plain PyTorch."""

import functools
import math
import os

import numpy as np
import pytest
import torch
from test_formats import FORMATS, dequantize, describe

from hexpert import Type, ops

DEVICE = os.environ.get("HEXPERT_DEVICE", "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FLOAT_FORMATS = dict(zip(FORMATS, DTYPES, strict=False))
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="set HEXPERT_DEVICE=cuda on a GPU machine")

# The root mean square error of rounding to each type, over that of the values, with a margin of 2.
# Eight bits under one scale for 256 normal values give 0.7%.
ROUNDING = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 5e-3, "8 bits": 1.4e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def integers(values, dtype=torch.int32):
    return torch.as_tensor(values).to(DEVICE, dtype)


def random_ids(tokens, top_k, experts):
    return integers(torch.rand(tokens, experts).topk(top_k).indices)


@functools.cache
def block_pool(name):
    """Random blocks whose values are of a size that weights have, and those values."""
    number, _, size = describe(name)
    blocks = np.random.default_rng(number).integers(0, 256, (6000, size), dtype=np.uint8)
    if name in ("NVFP4", "F8_E4M3"):  # too few would have only small exponents by chance
        blocks[:, : 4 if name == "NVFP4" else size] &= 0x9F
    with np.errstate(invalid="ignore", over="ignore"):
        values = dequantize(blocks, name).astype(np.float64)
        spread = values.std(axis=1)
        kept = (spread > 0.02) & (spread < 0.2) & (np.abs(values.mean(axis=1)) < 2 * spread)
    assert kept.sum() >= 16
    return torch.from_numpy(blocks[kept]), torch.from_numpy(values[kept])


def random_weights(name, *shape):
    """Weights on the device, and their values in float64 as the gguf package decodes them."""
    if name in FLOAT_FORMATS:
        data = (0.05 * torch.randn(shape)).to(DEVICE, FLOAT_FORMATS[name])
        return ops.Weights(data, Type[name]), data.double()
    blocks, values = block_pool(name)
    picks = torch.randint(len(blocks), (*shape[:-1], shape[-1] // values.shape[1]))
    data = blocks[picks].flatten(-2).to(DEVICE)
    return ops.Weights(data, Type[name]), values[picks].flatten(-2).to(DEVICE)


def random_experts(names, count, width, hidden):
    """`count` is (experts,), or () for a shared one."""
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    pairs = [random_weights(n, *count, *shape) for n, shape in zip(names, shapes, strict=True)]
    return ops.Experts(*(weights for weights, _ in pairs)), [values for _, values in pairs]


def activations(*shape, dtype=torch.float32):
    """Values that 8-bit blocks and every float type hold exactly, so that their rounding can't hide
    a small error."""
    codes = torch.randint(-60, 61, shape)
    codes[..., 5::16] = 127 * (2 * torch.randint_like(codes[..., 5::16], 2) - 1)
    return (codes / 32).to(DEVICE, dtype)


def matmul_error(name, dtype):
    """With such inputs. A GPU rounds quantized weights to float16, after their scales."""
    return 2 * ROUNDING[FLOAT_FORMATS.get(name, torch.float16)] + ROUNDING[dtype]


def assert_near(actual, expected, tolerance):
    """Row by row, so a row that should be 0 must be exactly that. NaN never passes."""
    actual, expected = torch.as_tensor(actual).double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    error, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= tolerance * size).all(), (
        f"off by {(error / size).nan_to_num(0, 9e9).max():.2g}"
    )


def by_slot(x, weights, ids):
    """[tokens, top_k, rows], from x of [tokens, columns] or [tokens, top_k, columns]."""
    x = x.double() if x.dim() == 3 else x.double()[:, None].expand(-1, ids.shape[1], -1)
    result = x.new_zeros(*ids.shape, weights.shape[1])
    for expert in set(ids.flatten().tolist()) & set(range(len(weights))):
        result[ids == expert] = x[ids == expert] @ weights[expert].T
    return result


def gated(activation, gate, up):
    if activation == "clamped_silu":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (1 + up.clamp(-7, 7))
    if activation == "capped_silu":
        return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)
    gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    functions = {"silu": torch.nn.functional.silu, "gelu_tanh": gelu, "sigmoid": torch.sigmoid}
    return functions[activation](gate) * up


def moe(x, experts, ids, slot_weights, activation="silu"):
    gate, up, down = experts
    hidden = gated(activation, by_slot(x, gate, ids), by_slot(x, up, ids))
    return (by_slot(hidden, down, ids) * slot_weights[..., None]).sum(dim=1)


def assert_layer(result, name, x, experts, ids, slot_weights):
    """Only the hidden values lose bits: as much as under one 8-bit scale for a row, if the down
    projection is quantized. Five standard deviations of that are allowed on top."""
    gate, up, down = experts
    expected = moe(x, experts, ids, slot_weights)
    steps = gated("silu", by_slot(x, gate, ids), by_slot(x, up, ids)).abs().amax(dim=2) / 127
    deviations = slot_weights * steps / 12**0.5 * down.flatten(1).norm(dim=1)[ids]
    noise = 5 * (deviations.norm(dim=1) / expected.norm(dim=1)).nan_to_num().cpu()
    assert_near(
        result, expected, 3 * matmul_error(name, x.dtype) + noise * (name not in FLOAT_FORMATS)
    )


def attention(q, k, v, causal=False, window=None, mask=None, scale=None, soft_cap=None, **more):
    """One sequence, as [tokens, heads, size]. Gives the output and the log-sum-exp."""
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.double(), k) * (scale or q.shape[2] ** -0.5)
    keys = torch.arange(len(k), device=q.device)
    back = (torch.arange(len(k) - len(q), len(k), device=q.device)[:, None] - keys)[:, None]
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if "alibi_slopes" in more:
        scores = scores - more["alibi_slopes"][:, None] * back.abs()
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill((back < 0) | (back >= (window or math.inf)), -math.inf)
    lse = scores.logsumexp(dim=2)
    if "sinks" in more:
        lse = torch.logaddexp(lse, more["sinks"].double())
    return torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def rope_speeds(rotary_dim, base=1e4):
    return base ** (-torch.arange(0, rotary_dim, 2, dtype=torch.float64) / rotary_dim)


def rope(x, positions, speeds, interleaved=False, magnitude=1):
    pairs = len(speeds)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.double().clone()
    angles = positions.double()[..., None, None] * speeds.to(x.device)
    turned = torch.complex(result[..., first], result[..., second]) * (1j * angles).exp()
    result[..., first], result[..., second] = magnitude * turned.real, magnitude * turned.imag
    return result


def nucleus(probs, top_p):
    """The distribution that top-p leaves of one row."""
    ranked, order = probs.double().cpu().sort(descending=True, stable=True)
    kept = torch.zeros(len(probs), dtype=torch.float64)
    kept[order] = ranked * (ranked.cumsum(dim=0) - ranked <= max(top_p, 0))
    return kept / kept.sum()


def assert_drawn_from(tokens, distribution):
    """Only kept tokens, each within 5 standard deviations of its share."""
    tokens = torch.as_tensor(tokens).cpu().long()
    counts, expected = tokens.bincount(minlength=len(distribution)), len(tokens) * distribution
    assert ((counts - expected).abs() <= 5 * (expected * (1 - distribution)).sqrt()).all()
