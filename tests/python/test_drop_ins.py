"""hexpert.vllm and hexpert.flashinfer against the contracts of the originals."""

import inspect
import math
import runpy

import operator_references as reference
import pytest
import torch
from conftest import ROOT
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
    needs_gpu,
    randn,
    random_ids,
    random_weights,
    seeded,  # noqa: F401
)

from hexpert import flashinfer, vllm

pytestmark = pytest.mark.slow
sample = flashinfer.top_p_sampling_from_probs


def test_the_parameters_are_those_of_the_originals():
    for function, names in {
        vllm.ggml_dequantize: "W quant_type m n dtype",
        vllm.ggml_mul_mat_a8: "W X quant_type row",
        vllm.ggml_mul_mat_vec_a8: "W X quant_type row",
        vllm.ggml_moe_a8: "X W sorted_token_ids expert_ids num_tokens_post_padded quant_type row "
        "top_k tokens",
        vllm.ggml_moe_a8_vec: "X W topk_ids top_k quant_type row tokens",
        vllm.moe_align_block_size: "topk_ids block_size num_experts expert_map pad_sorted_ids "
        "ignore_invalid_experts",
        sample: "probs top_p indices deterministic generator check_nan seed offset return_valid",
        flashinfer.apply_rope_pos_ids_inplace: "q k pos_ids rotary_dim interleave rope_scale "
        "rope_theta",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


# ---- vLLM ----


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_every_activation_type(name):
    (W, kind, _), values = random_weights(name, 6, 96, 512)
    W = W.view(torch.uint8)
    assert torch.equal(vllm.ggml_dequantize(W[2], kind, 96, 512, None), values[2].float().half())
    for dtype in DTYPES:
        # vLLM's embedding passes the two lengths the other way round.
        decoded = vllm.ggml_dequantize(W[2], kind, 512, 96, dtype)
        assert torch.equal(decoded.view(96, 512), values[2].float().to(dtype))
        error = matmul_error(name, dtype)
        for tokens in (1, 9, 70):
            X, ids = activations(tokens, 512, dtype=dtype), random_ids(tokens, 3, 6)
            listed = vllm.moe_align_block_size(ids, vllm.ggml_moe_get_block_size(kind), 6)
            dense, slots = X.double() @ values[2].T, reference.by_slot(X, values, ids).flatten(0, 1)
            for result, expected in [
                (vllm.ggml_mul_mat_a8(W[2], X, kind, 96), dense),
                (vllm.ggml_mul_mat_vec_a8(W[2], X, kind, 96), dense),
                (vllm.ggml_moe_a8(X, W, *listed, kind, 96, 3, tokens), slots),
                (vllm.ggml_moe_a8_vec(X, W, ids, 3, kind, 96, tokens), slots),
            ]:
                assert result.dtype == dtype
                assert_near(result, expected, error)


def listed_by_expert(ids, block_size, experts):
    slots, blocks, flat = [], [], ids.flatten().cpu()
    for expert in range(experts):
        own = (flat == expert).nonzero().flatten().tolist()
        slots += own + [len(flat)] * (-len(own) % block_size)
        blocks += [expert] * math.ceil(len(own) / block_size)
    return slots, blocks


@pytest.mark.parametrize(
    "tokens, top_k, experts, block_size",
    [
        (0, 2, 4, 4),
        (1, 8, 128, 4),
        (5, 3, 7, 1),
        (33, 2, 3, 48),
        (700, 6, 1500, 16),
        (9000, 8, 9, 4),
    ],
)
def test_alignment(tokens, top_k, experts, block_size):
    ids = integers(torch.randint(-1, experts + 1, (tokens, top_k)))
    slots, blocks = listed_by_expert(ids, block_size, experts)
    for pad, given in [(False, ids), (True, ids.long())]:
        listed, expert_ids, length = vllm.moe_align_block_size(
            given, block_size, experts, pad_sorted_ids=pad
        )
        room = ids.numel() + experts * (block_size - 1)
        room += -room % block_size if pad else 0
        room = min(room, ids.numel() * block_size) if ids.numel() < experts else room
        assert {listed.dtype, expert_ids.dtype, length.dtype} == {torch.int32}
        assert length.tolist() == [len(slots)]
        assert listed.tolist() == slots + [ids.numel()] * (room - len(slots))
        assert expert_ids.tolist() == blocks + [-1] * (math.ceil(room / block_size) - len(blocks))


@pytest.mark.parametrize("ignore", [False, True])
def test_alignment_with_a_map_to_local_experts(ignore):
    (W, kind, _), values = random_weights("Q8_0", 2, 64, 32)
    X, ids, expert_map = activations(30, 32), random_ids(30, 2, 5), integers([-1, 1, -1, -1, 0])
    listed = vllm.moe_align_block_size(ids, 4, 5, expert_map, ignore_invalid_experts=ignore)
    slots, blocks = listed_by_expert(expert_map[ids] if ignore else ids, 4, 5)
    blocks = blocks if ignore else expert_map[blocks].tolist()
    assert listed[0][: listed[2]].tolist() == slots
    assert listed[1].tolist() == blocks + [-1] * (len(listed[1]) - len(blocks))
    expected = reference.by_slot(X, values, expert_map[ids]).flatten(0, 1)
    assert_near(
        vllm.ggml_moe_a8(X, W, *listed, kind, 64, 2, 30), expected, matmul_error(kind.name, X.dtype)
    )


@pytest.mark.parametrize("block_size", [4, 8, 64])
def test_lists_as_vllm_leaves_them_with_experts_past_255(block_size):
    """An expert's slots are in any order, and what follows the length in use is junk."""
    (W, kind, _), values = random_weights("Q4_0", 300, 72, 32)
    X, ids = activations(9001, 32), random_ids(9000, 8, 20) + 280
    slots, blocks = listed_by_expert(ids, block_size, 300)
    shuffled = torch.tensor(slots).view(-1, block_size)[:, torch.randperm(block_size)].flatten()
    listed = [shuffled.tolist() + [0] * (2 * block_size - 1), [*blocks, 7, 7], [len(slots)]]
    result = vllm.ggml_moe_a8(X, W, *map(integers, listed), kind, 64, 8, 9000)
    expected = reference.by_slot(X[:9000], values[:, :64], ids).flatten(0, 1)
    assert_near(result, expected, matmul_error(kind.name, X.dtype))


@pytest.mark.parametrize("tokens", [0, 3, 80])
def test_a_layer_in_the_steps_that_vllm_takes(tokens):
    (w13, kind, _), gate_up = random_weights("Q4_K", 8, 512, 256)
    (w2, down_kind, _), down = random_weights("Q6_K", 8, 256, 256)
    w13 = torch.nn.Parameter(w13, requires_grad=False)
    x, ids, shares = (
        activations(tokens, 256).half(),
        random_ids(tokens, 2, 8),
        randn(tokens, 2).abs(),
    )
    listed = vllm.moe_align_block_size(ids, vllm.ggml_moe_get_block_size(kind), 8)
    for multiply in (
        lambda X, W, kind, top_k: vllm.ggml_moe_a8(X, W, *listed, kind, W.shape[1], top_k, len(X)),
        lambda X, W, kind, top_k: vllm.ggml_moe_a8_vec(X, W, ids, top_k, kind, W.shape[1], len(X)),
    ):
        hidden = reference.gated("silu", *multiply(x, w13, kind, 2).chunk(2, dim=1))
        slots, result = multiply(hidden, w2, down_kind, 1).view(tokens, 2, 256), torch.empty_like(x)
        vllm.moe_sum(slots.mul_(shares[..., None]), result)
        assert_layer(result, "Q6_K", x, [*gate_up.chunk(2, dim=1), down], ids, shares)


def test_an_expert_past_two_to_the_31_bytes():
    """On the CPU, only the pages of the two experts in use are ever touched."""
    (pair, kind, _), values = random_weights("Q8_0", 2, 512, 1024)
    W = pair.new_empty(4000, *pair.shape[1:])
    assert W[:-2].numel() > 2**31
    W[-2:] = pair
    for tokens in (1, 600):
        X, ids = activations(tokens, 1024), random_ids(tokens, 2, 2)
        listed = vllm.moe_align_block_size(ids + 3998, 4, 4000)
        expected = reference.by_slot(X, values, ids).flatten(0, 1)
        result = vllm.ggml_moe_a8(X, W, *listed, kind, 512, 2, tokens)
        assert_near(result, expected, matmul_error(kind.name, X.dtype))


@needs_gpu
def test_results_of_over_two_to_the_31_values():
    (W, kind, _), values = random_weights("Q4_0", 4, 4096, 64)
    X, ids = activations(270_000, 64).half(), random_ids(270_000, 2, 4)
    result = vllm.ggml_moe_a8(X, W, *vllm.moe_align_block_size(ids, 4, 4), kind, 4096, 2, len(X))
    assert result.numel() > 2**31
    expected = reference.by_slot(X[-50:], values, ids[-50:]).flatten(0, 1)
    assert_near(result[-100:], expected, matmul_error(kind.name, X.dtype))
    decoded = vllm.ggml_dequantize(W.repeat(2100, 1, 1), kind, 2100 * 4 * 4096, 64)
    assert decoded.numel() > 2**31 and torch.equal(decoded[-4096:], values[-1].float().half())


# ---- FlashInfer ----


def flat(rows):
    return torch.full((rows, 1000), 1e-3, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_samples_follow_the_nucleus(dtype):
    probs = randn(20).softmax(dim=0).to(dtype)
    samples = sample(probs.repeat(5000, 1), 0.7)
    assert samples.dtype == torch.int32
    assert_drawn_from(samples, reference.nucleus(probs, 0.7))


def test_each_unseeded_call_draws_afresh_from_the_generator():
    first, second = sample(flat(40), 1.0), sample(flat(40), 1.0)
    torch.manual_seed(0)
    own = torch.Generator(DEVICE).manual_seed(5)
    from_own = [sample(flat(40), 1.0, generator=own).tolist() for _ in range(2)]
    assert torch.equal(sample(flat(40), 1.0), first) and not torch.equal(first, second)
    assert (
        from_own[1] != from_own[0] == sample(flat(40), 1.0, generator=own.manual_seed(5)).tolist()
    )


def test_seeds_as_numbers_and_as_tensors():
    def draw(seed, offset):
        return tuple(sample(flat(40), 1.0, seed=seed, offset=offset).tolist())

    assert len({draw(seed, offset) for seed in (7, 8) for offset in (0, 1)}) == 4
    assert len(set(draw(7, 3))) > 30
    for length, dtype in [(1, torch.int64), (40, torch.uint64)]:
        assert draw(integers([7] * length, dtype), integers([3] * length, dtype)) == draw(7, 3)
    with pytest.raises(TypeError, match="offset is int"):
        draw(integers([7], torch.int64), 3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_pick_rows(dtype):
    probs, indices = randn(2, 20).softmax(dim=1), integers([1, 0] * 3000, dtype)
    by_row = torch.tensor([0.3, 0.9], device=DEVICE)
    for top_p in (by_row, by_row[indices]):
        samples = sample(probs, top_p, indices)
        assert samples.dtype == dtype
        assert_drawn_from(samples[0::2], reference.nucleus(probs[1], 0.9))
        assert_drawn_from(samples[1::2], reference.nucleus(probs[0], 0.3))


def test_rows_that_are_no_distribution():
    probs = torch.tensor([[0, 1], [0, 0], [math.nan, 1]], device=DEVICE)
    samples, valid = sample(probs, 0.5, return_valid=True)
    assert (samples.tolist(), valid.tolist()) == ([1, 0, 0], [True, False, False])
    with pytest.raises(ValueError, match="probs contains NaN"):
        sample(probs, 0.5, check_nan=True)


@pytest.mark.parametrize("rows", [0, 12, pytest.param(10_000, marks=needs_gpu)])
def test_the_flashinfer_bench_example(rows):
    run = runpy.run_path(ROOT / "examples/flashinfer_bench_top_p.py")["run"]
    probs = torch.randn(rows, 151936, device=DEVICE).mul_(3).softmax(dim=1)
    top_p = torch.tensor([0, 0.3, 0.9, 1], device=DEVICE).repeat(rows // 4)
    samples = run(probs, top_p)
    assert (samples.dtype, samples.shape) == (torch.int64, (rows,))
    for part, p, drawn in zip(*(t.split(500) for t in (probs, top_p, samples)), strict=True):
        ahead = (part * (part > part.gather(1, drawn[:, None]))).sum(dim=1, dtype=torch.float64)
        assert (ahead <= p * (1 + 1e-5)).all()
    assert rows == 0 or not torch.equal(samples, run(probs, top_p))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rope(dtype, index_type):
    positions = integers(torch.randint(131072, (9,)), index_type)
    for options, speeds in [
        ((), reference.rope_speeds(128)),
        ((64, True, 4.0, 1e6), reference.rope_speeds(64, 1e6) / 4),
    ]:
        qk = randn(9, 6, 128, dtype=dtype)
        expected = reference.rope(qk, positions, speeds, interleaved=bool(options))
        flashinfer.apply_rope_pos_ids_inplace(qk[:, :4], qk[:, 4:], positions, *options)
        assert_near(qk, expected, ROUNDING[dtype])
