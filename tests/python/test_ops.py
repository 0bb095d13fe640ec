"""hexpert.ops against references in PyTorch, on the device that HEXPERT_DEVICE names."""

import math

import gguf
import numpy as np
import operator_references as reference
import pytest
import torch
from operator_references import (
    DEVICE,
    DTYPES,
    FORMATS,
    ROUNDING,
    activations,
    assert_drawn_from,
    assert_layer,
    assert_near,
    integers,
    matmul_error,
    randn,
    random_experts,
    random_ids,
    random_weights,
    seeded,  # noqa: F401
)

from hexpert import Type, ops

pytestmark = pytest.mark.slow
ACTIVATIONS = ["silu", "gelu_tanh", "clamped_silu", "sigmoid", "capped_silu"]

# ---- Matmul and experts ----


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_every_activation_type(name):
    """The batches are those of the kernels for one, a few and many tokens to an expert."""
    experts, values = random_experts([name] * 3, (4,), 256, 256)
    dense = experts.gate._replace(data=experts.gate.data[1])
    for dtype in DTYPES:
        decoded = ops.dequantize(experts.gate, dtype=dtype)
        assert torch.equal(decoded, values[0].float().to(dtype))
        error = matmul_error(name, dtype)
        for tokens in (1, 9, 70):
            x, ids = activations(tokens, 256, dtype=dtype), random_ids(tokens, 2, 4)
            shares = randn(tokens, 2).softmax(dim=1)
            assert_near(ops.matmul(x, dense), x.double() @ values[0][1].T, error)
            assert_near(ops.matmul(x, experts.up, ids), reference.by_slot(x, values[1], ids), error)
            result = ops.moe(x, experts, ids, shares)
            assert (result.dtype, result.device.type) == (dtype, DEVICE)
            assert_layer(result, name, x, values, ids, shares)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate_and_up_with_biases(activation):
    (gate, gates), (up, ups) = (random_weights("F32", 5, 48, 64) for _ in range(2))
    biases, x, ids = randn(2, 5, 48), 10 * randn(7, 64), random_ids(7, 3, 5)
    gate, up = gate._replace(bias=biases[0]), up._replace(bias=biases[1])
    expected = reference.gated(
        activation,
        reference.by_slot(x, gates, ids) + biases[0][ids],
        reference.by_slot(x, ups, ids) + biases[1][ids],
    )
    assert_near(ops.matmul(x, gate, ids, up=up, activation=activation), expected, 1e-5)


@pytest.mark.parametrize("name", ["NVFP4", "F8_E4M3"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_scales_multiply_the_weights_and_not_the_bias(name, tokens):
    def scaled(count):
        experts, values = random_experts([name] * 3, count, 128, 64)
        scales = ops.Scales(*(0.5 + randn(*count or (1,)).abs() for _ in values))
        factors = (scale.view(*count, 1, 1) for scale in scales)
        return experts, scales, [v * factor for v, factor in zip(values, factors, strict=True)]

    (experts, scales, values), (shared, shared_scales, shared_values) = scaled((4,)), scaled(())
    x, ids, bias = activations(tokens, 128), random_ids(tokens, 2, 4), randn(4, 64)
    gate, up = (reference.by_slot(x, part, ids) for part in values[:2])
    biased = experts.gate._replace(bias=bias)
    result = ops.matmul(x, biased, ids, up=experts.up, scale=scales.gate, up_scale=scales.up)
    expected = reference.gated("silu", gate + bias[ids], up)
    assert_near(result, expected, 2 * matmul_error(name, x.dtype))

    shares = randn(tokens, 2).softmax(dim=1)
    result = ops.moe(x, experts, ids, shares, scales=scales)
    assert_layer(result, name, x, values, ids, shares)
    result = ops.moe(x, experts, ids, 0 * shares, shared=shared, shared_scales=shared_scales)
    alone = [part[None] for part in shared_values]
    assert_layer(result, name, x, alone, 0 * ids[:, :1], torch.ones_like(shares[:, :1]))
    with pytest.raises(ValueError, match=r"scales.up has shape \[3\]"):
        ops.moe(x, experts, ids, shares, scales=ops.Scales(up=scales.up[:3]))


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_every_8_bit_float_has_pytorchs_value(tokens):
    """As a weight, and as a scale of NVFP4, whose neighbour is up to 2^10 times as large."""
    codes = integers([code for code in range(256) if code % 128 != 127], torch.uint8)
    floats, x = codes.view(torch.float8_e4m3fn).double(), torch.zeros(tokens, 64, device=DEVICE)
    x[:, 0] = 127
    weights = ops.Weights(codes[:, None].repeat(1, 64), Type.F8_E4M3)
    assert_near(ops.matmul(x, weights)[..., None], 127 * floats.expand(tokens, -1)[..., None], 1e-3)

    scales = integers([[code, min(code + 56, 126), 0, 0] for code in range(128)], torch.uint8)
    ones = torch.full((128, 32), 0x22, dtype=torch.uint8, device=DEVICE)
    result = ops.matmul(x, ops.Weights(torch.cat([scales, ones], dim=1), Type.NVFP4))
    expected = torch.cat([floats[:127], floats[:1]])  # a scale of NaN counts as 0
    assert_near(result[..., None], 127 * expected.expand(tokens, -1)[..., None], 1e-6)


def test_a_row_for_each_slot_unused_slots_and_many_experts():
    weights, values = random_weights("Q8_0", 896, 64, 32)
    ids = integers([[895, -1, 256], [300, 300, 896], [-1, -7, 2**31 - 1]])
    x, shares = activations(3, 3, 32), randn(3, 3).abs()
    expected = reference.by_slot(x, values, ids)
    assert_near(ops.matmul(x, weights, ids), expected, matmul_error("Q8_0", x.dtype))
    summed = ops.matmul(x.half(), weights, ids, shares, dtype=torch.float32)
    assert summed.dtype == torch.float32
    assert_near(summed, (expected * shares[..., None]).sum(dim=1), matmul_error("Q8_0", x.dtype))


def test_slices_are_used_where_they_lie():
    """Gate and up are halves of one array, as in vLLM, and x starts at an odd element."""
    fused, values = random_weights("Q4_K", 4, 128, 256)
    gate, up = (fused._replace(data=half) for half in fused.data.chunk(2, dim=1))
    for tokens in (1, 70):
        x, ids = randn(tokens, 301, dtype=torch.float16)[:, 3:259], random_ids(tokens, 2, 4)
        x.copy_(activations(tokens, 256))
        expected = reference.gated("silu", *reference.by_slot(x, values, ids).chunk(2, dim=2))
        assert_near(ops.matmul(x, gate, ids, up=up), expected, 2 * matmul_error("Q4_K", x.dtype))
    x, bare = randn(2, 3, 40)[..., :32], randn(8, 32)
    assert_near(ops.matmul(x, bare), x.double() @ bare.double().T, 1e-5)


def test_rows_are_looked_up():
    table, values = random_weights("Q6_K", 10, 512)
    rows = ops.dequantize(table, integers([[9, 0], [10, 3]]))
    assert torch.equal(rows[0], values[[9, 0]].float()) and not rows[1, 0].any()


def test_routing():
    logits, bias = randn(50, 32), 0.1 * randn(32)
    ids, shares = ops.route(logits, ops.Routing(4))
    best = logits.softmax(dim=1).topk(4)
    assert torch.equal(ids.long(), best.indices)
    assert_near(shares, best.values, 1e-5)

    deepseek = ops.Routing(4, "sigmoid", True, 2.5, bias, 8, 3, groups_by_best_two=True)
    ids, shares = ops.route(logits, deepseek)
    ranks = (logits.sigmoid() + bias).view(50, 8, 4)
    groups = ranks.topk(2).values.sum(dim=2).topk(5, largest=False).indices
    ranks[torch.arange(50)[:, None], groups] = -math.inf
    picked = ranks.flatten(1).topk(4).indices
    scores = logits.sigmoid().gather(1, picked)
    assert torch.equal(ids.long(), picked)
    assert_near(shares, 2.5 * scores / scores.sum(dim=1, keepdim=True), 1e-5)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_whole_layer(activation, tokens):
    experts, values = random_experts(["F32"] * 3, (6,), 64, 32)
    shared, (gate, up, down) = random_experts(["F32"] * 3, (), 64, 96)
    x, router, shared_router = randn(tokens, 64), randn(6, 64) / 8, randn(1, 64) / 8
    options = {"shared": shared, "shared_router": shared_router, "activation": activation}
    result = ops.moe(x, experts, router=router, routing=ops.Routing(2, renormalize=True), **options)
    x = x.double()
    best = (x @ router.double().T).topk(2)
    expected = reference.moe(x, values, best.indices, best.values.softmax(dim=1), activation)
    always = reference.gated(activation, x @ gate.T, x @ up.T) @ down.T
    assert_near(result, expected + (x @ shared_router.double().T).sigmoid() * always, 3e-5)


@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_a_map_to_local_experts(tokens):
    experts, values = random_experts(["Q4_K", "Q5_K", "Q6_K"], (3,), 256, 256)
    expert_map = integers([-1] * 297 + [2, 0, 1])
    x, shares = activations(tokens, 256), randn(tokens, 4).softmax(dim=1)
    ids = random_ids(tokens, 4, 6) + 294
    result = ops.moe(x, experts, ids, shares, expert_map=expert_map)
    assert_layer(result, "Q6_K", x, values, expert_map[ids], shares)


# ---- Attention ----

CACHES = ["F16", "BF16", "Q8_0", "Q4_0"]


def cached(name, values):
    """Values in a cache's format, and what that keeps of them."""
    if name in reference.FLOAT_FORMATS:
        data = values.to(reference.FLOAT_FORMATS[name])
        return data, data.double()
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(values.float().cpu().numpy(), kind)
    return torch.from_numpy(blocks).to(DEVICE), decoded(name, torch.from_numpy(blocks))


def decoded(name, data):
    if name in reference.FLOAT_FORMATS:
        return data.double()
    values = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[name])
    return torch.from_numpy(values).to(DEVICE, torch.float64)


def attention_error(name, dtype):
    """Scores and weights are both rounded, as docs/testing.md allows."""
    return 2 * (ROUNDING[reference.FLOAT_FORMATS.get(name, "8 bits")] + 2 * ROUNDING[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CACHES)
def test_attention_with_every_cache_and_query_type(name, dtype):
    (k, keys), (v, values) = (cached(name, randn(2, 150, 2, 64)) for _ in range(2))
    for queries in (1, 70):
        q = randn(2, 6, queries, 64, dtype=dtype).transpose(1, 2)
        result, lse = ops.attention(q, k, v, cache_type=Type[name], causal=True, return_lse=True)
        assert result.dtype == dtype
        for i in range(2):
            expected, expected_lse = reference.attention(q[i], keys[i], values[i], causal=True)
            assert_near(result[i], expected, attention_error(name, dtype))
            assert_near(lse[i], expected_lse, attention_error(name, dtype))


def test_attention_over_ragged_queries_and_a_paged_latent_cache():
    pages = randn(9, 16, 1, 576, dtype=torch.float16)
    table, counts, starts = [[4, 0, 7], [2, -1, 99], [-1, 8, 3]], [40, 5, 48], [0, 3, 3, 4]
    q = randn(4, 4, 576)
    options = {"causal": True, "window": 20, "scale": 0.05}
    layout = {"page_table": table, "key_counts": counts, "query_starts": starts}
    layout = {name: integers(values) for name, values in layout.items()}
    result = ops.attention(q, pages, pages[..., :512], max_queries=3, **layout, **options)
    for i in (0, 2):
        keys, rows = pages[table[i]].flatten(0, 1)[: counts[i]], slice(*starts[i : i + 2])
        expected, _ = reference.attention(q[rows], keys, keys[..., :512], **options)
        assert_near(result[rows], expected, attention_error("F16", torch.float32))


def test_attention_with_a_mask_a_cap_alibi_and_sinks():
    q, (k, v) = randn(2, 5, 4, 32), randn(2, 2, 33, 4, 32, dtype=torch.float16)
    mask = randn(1, 5, 1, 33, dtype=torch.float16)
    mask[0, 2] = -math.inf
    options = {"soft_cap": 2.0, "alibi_slopes": randn(4).abs() / 10, "sinks": randn(4)}
    result = ops.attention(q, k, v, mask=mask, **options)
    for i in range(2):
        expected, _ = reference.attention(q[i], k[i], v[i], mask=mask[0], **options)
        assert_near(result[i], expected, attention_error("F16", torch.float32))


def test_merged_parts_equal_the_whole():
    q, (k, v) = randn(1, 3, 4, 64), randn(2, 1, 90, 2, 64, dtype=torch.float16)
    cuts = [slice(0, 0), slice(0, 25), slice(25, 90)]
    parts = [ops.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    merged = ops.merge_attention(*(torch.stack(stack) for stack in zip(*parts, strict=True)))
    for actual, expected in zip(merged, reference.attention(q[0], k[0], v[0]), strict=True):
        assert_near(actual[0], expected, attention_error("F16", torch.float32))


# ---- RoPE ----


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rope_on_part_of_each_head_in_fused_qkv(dtype, interleaved):
    qkv = randn(2, 5, 8, 64, dtype=dtype)
    before, positions = qkv.clone(), integers(torch.randint(1 << 20, (2, 5)))
    ops.rope(qkv[:, :, :4], qkv[:, :, 4:6], positions, rotary_dim=48, interleaved=interleaved)
    expected = reference.rope(before, positions, reference.rope_speeds(48), interleaved)
    assert_near(qkv[:, :, :6], expected[:, :, :6], ROUNDING[dtype])
    assert torch.equal(qkv[:, :, 6:], before[:, :, 6:])
    assert torch.equal(qkv[..., 48:], before[..., 48:])


def test_rope_with_each_scaling_and_from_any_position():
    speeds = reference.rope_speeds(32, 5e4)
    turns = speeds * 512 / (2 * math.pi)
    llama = torch.lerp(speeds / 8, speeds, ((turns - 2) / (6 - 2)).clamp(0, 1))
    low, high = (16 * math.log(512 / (2 * math.pi * t), 5e4) for t in (32, 1))
    ramp = (torch.arange(16.0).double() - math.floor(low)) / (math.ceil(high) - math.floor(low))
    yarn = torch.lerp(speeds, speeds / 4, ramp.clamp(0, 1))
    for options, expected_speeds, magnitude in [
        ({"scaling": ops.Scaling("linear", 3, magnitude=2)}, speeds / 3, 2),
        ({"scaling": ops.Scaling("llama3", 8, 512, 6, 2)}, llama, 1),
        ({"scaling": ops.Scaling("yarn", 4, 512)}, yarn, 1 + 0.1 * math.log(4)),
        ({"frequency_divisors": range(1, 17)}, speeds / torch.arange(1, 17), 1),
    ]:
        for start in (1000, -3):
            q = randn(6, 2, 32)
            positions = integers(range(start, start + 6))
            expected = reference.rope(q, positions, expected_speeds, magnitude=magnitude)
            ops.rope(q, positions=start, base=5e4, **options)
            assert_near(q, expected, 1e-5)


@pytest.mark.parametrize("name", CACHES)
def test_rope_with_norms_and_a_cache_write(name):
    q, k, v, (q_norm, k_norm) = randn(3, 4, 64), randn(3, 2, 64), randn(3, 2, 32), randn(2, 64)
    k_pages, v_pages = (cached(name, 0 * randn(2, 4, 2, size))[0] for size in (64, 32))
    positions = integers([7, 8, 9])
    expected = [
        reference.rope(torch.rms_norm(x, [64], norm, 0.1), positions, reference.rope_speeds(64))
        for x, norm in ((q, q_norm), (k, k_norm))
    ]
    cache = ops.CacheWrite(integers([6, -1, 1]), k_pages, v, v_pages, Type[name])
    ops.rope(q, k, positions, q_norm=q_norm, k_norm=k_norm, epsilon=0.1, cache=cache)
    assert_near(q, expected[0], 1e-5)
    for pages, values in ((k_pages, expected[1]), (v_pages, v.double())):
        whole = values.new_zeros(8, *values.shape[1:])
        whole[[6, 1]] = cached(name, values[[0, 2]])[1]
        error = ROUNDING[reference.FLOAT_FORMATS.get(name, "8 bits")]
        assert_near(decoded(name, pages).flatten(0, 1), whole, error)


# ---- Sampling ----


def test_top_p_follows_each_rows_p():
    probs = randn(12).softmax(dim=0)
    levels = [0, 0.6, 1]
    top_p = torch.tensor(levels, device=DEVICE).repeat(4000)
    tokens = ops.sample_top_p(torch.cat([probs, probs]).repeat(12000, 1)[:, :12], top_p)
    for i, level in enumerate(levels):
        assert_drawn_from(tokens[i::3], reference.nucleus(probs, level))


def test_seeds_and_offsets():
    probs = torch.full((50, 1000), 1e-3, device=DEVICE)

    def draw(rows=probs, **random):
        return ops.sample_top_p(rows, 1.0, **random).tolist()

    draws = [draw(seed=seed, offset=offset) for seed in (1, 2**64 - 1) for offset in (0, 1)]
    assert len(set(map(tuple, [*draws, draw(), draw()]))) == 6 and draws[0] == draw(seed=1)
    seeds, offsets = integers(range(50), torch.int64), integers(range(100, 150), torch.int64)
    alone = draw(probs[:10], seed=seeds[40:], offset=offsets[40:])
    assert alone == draw(seed=seeds, offset=offsets)[40:] != draw(seed=seeds)[40:]


def test_logits_go_through_every_filter():
    logits = torch.tensor([2.0, 1.9, 1.5, 1.4, 1.0, 0.8, 0.1, -1.0], device=DEVICE)
    rows = logits.repeat(6000, 1)
    penalized = logits.double().cpu()
    penalized[0] = 2.0 / 1.1 - 0.2 - 2 * 0.1
    tempered = (penalized / 0.7).softmax(dim=0)
    settings = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    settings |= {"history": integers([0, -1, 0]).repeat(6000, 1), "temperature": 0.7}
    for option, kept in [
        ({"top_k": 3}, tempered >= tempered.topk(3).values[-1]),
        ({"top_p": 0.8}, reference.nucleus(tempered, 0.8) > 0),
        ({"min_p": 0.15}, tempered >= 0.15 * tempered.max()),
    ]:
        tokens = ops.sample_logits(rows, **settings, **option)
        assert_drawn_from(tokens, tempered * kept / tempered[kept].sum())
    rows[1, 3] = math.nan
    assert ops.sample_logits(rows[:3], temperature=0).tolist() == [0, -1, 0]


# ---- Every operator ----


def calls(convert, tokens):
    """The result of each operator, on arrays that `convert` makes of tensors."""
    torch.manual_seed(1)
    made = random_experts(["Q4_0"] * 3, (4,), 64, 32)[0]
    experts = ops.Experts(*(part._replace(data=convert(part.data)) for part in made))
    x, q = convert(randn(tokens, 128).half())[:, 64:], convert(randn(1, tokens, 2, 32))
    cache, probs = convert(randn(1, 9, 1, 32).half()), convert(randn(tokens, 30).softmax(dim=1))
    ids, shares = ops.route(convert(randn(tokens, 4)), ops.Routing(2))
    ops.rope(q, positions=5)
    attended, lse = ops.attention(q, cache, cache, return_lse=True)
    return [
        ops.matmul(x, experts.gate, ids, dtype=np.float32),
        ops.moe(x, experts, ids, shares),
        ops.moe(x, experts, router=convert(randn(4, 64)), routing=ops.Routing(2)),
        ops.dequantize(experts.up._replace(data=experts.up.data[0]), ids),
        *ops.merge_attention(attended[None], lse[None]),
        ops.sample_top_p(probs, 0.9, seed=3),
        ops.sample_logits(probs, top_k=5, seed=3),
    ]


def test_numpy_arrays_give_the_bits_that_tensors_do():
    arrays, tensors = calls(lambda t: t.cpu().numpy(), 5), calls(lambda t: t.cpu(), 5)
    for array, tensor in zip(arrays, tensors, strict=True):
        assert type(array) is np.ndarray and np.isfinite(array).all()
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


def test_empty_batches():
    for empty, full in zip(calls(lambda t: t, 0), calls(lambda t: t, 5), strict=True):
        assert empty.shape == tuple(0 if length == 5 else length for length in full.shape)
