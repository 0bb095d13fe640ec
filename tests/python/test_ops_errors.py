"""Each wrong argument of an operator raises an error that names it, before any kernel runs."""

import numpy as np
import pytest
import torch
from operator_references import DEVICE, integers, needs_gpu, randn, seeded  # noqa: F401

from hexpert import Type, flashinfer, ops, vllm

pytestmark = pytest.mark.slow


def blocks(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


def half(*shape):
    return randn(*shape, dtype=torch.float16)


def good_calls():
    ids = integers([[0, 1]] * 3)
    listed = vllm.moe_align_block_size(ids, 4, 2)
    experts = ops.Experts(half(2, 16, 32), half(2, 16, 32), half(2, 32, 16))
    gguf = {"X": half(3, 32), "W": blocks(2, 8, 34), "quant_type": 8, "row": 8}
    gguf |= {"top_k": 2, "tokens": 3}
    names = ["sorted_token_ids", "expert_ids", "num_tokens_post_padded"]
    slots = {"x": randn(3, 32), "expert_ids": ids, "slot_weights": randn(3, 2)}
    heads = {"q": half(3, 2, 8), "k": half(3, 1, 8)}
    return {
        ops.matmul: slots | {"weights": ops.Weights(blocks(2, 8, 34), 8), "up": half(2, 8, 32)},
        ops.moe: slots | {"experts": experts, "expert_map": integers([1, 0])},
        ops.route: {"logits": randn(3, 4), "routing": ops.Routing(2)},
        ops.dequantize: {"weights": ops.Weights(blocks(8, 34), 8), "row_ids": ids},
        ops.attention: {"q": half(1, 2, 4, 8), "k": half(1, 4, 2, 8), "v": half(1, 4, 2, 8)}
        | {"key_counts": integers([3]), "mask": half(1, 2, 1, 4), "sinks": randn(4)},
        ops.merge_attention: {"outputs": half(2, 3, 4, 8), "lse": randn(2, 3, 4)},
        ops.rope: heads | {"positions": integers([0, 1, 2]), "q_norm": randn(8)},
        ops.sample_top_p: {"probs": randn(3, 5).abs(), "top_p": randn(3), "seed": 1},
        ops.sample_logits: {"logits": randn(3, 5), "top_k": integers([1, 2, 3]), "history": ids},
        vllm.ggml_moe_a8: gguf | dict(zip(names, listed, strict=True)),
        vllm.ggml_moe_a8_vec: gguf | {"topk_ids": ids},
        vllm.ggml_mul_mat_a8: {"W": blocks(8, 34), "X": half(3, 32), "quant_type": 8, "row": 8},
        vllm.ggml_dequantize: {"W": blocks(8, 34), "quant_type": 8, "m": 8, "n": 32},
        vllm.moe_align_block_size: {"topk_ids": ids, "block_size": 4, "num_experts": 2},
        flashinfer.apply_rope_pos_ids_inplace: heads | {"pos_ids": integers([0, 1, 2])},
        flashinfer.top_p_sampling_from_probs: {"probs": randn(3, 5).abs(), "top_p": 0.5},
    }


def spoiled(function, name, tensor):
    """Variants of a good tensor that no operator can take."""
    yield tensor.tolist()
    if function is not flashinfer.top_p_sampling_from_probs:  # which converts
        yield tensor.to(torch.int16)
        yield tensor.cpu().numpy()
        if DEVICE != "cpu":
            yield tensor.cpu()
    if name not in ("topk_ids", "row_ids") and function is not vllm.ggml_dequantize:
        yield tensor[None, None, None]
    if tensor.shape[-1] > 1:
        yield tensor.repeat_interleave(2, dim=-1)[..., ::2]


def test_every_array_with_a_wrong_kind_type_shape_or_layout():
    for function, arguments in good_calls().items():
        function(**arguments)  # so that a plan is there to be taken by mistake
        for name, value in arguments.items():
            tensor = value.data if isinstance(value, ops.Weights) else value
            alone = sum(isinstance(v, (torch.Tensor, ops.Weights)) for v in arguments.values()) == 1
            for wrong in spoiled(function, name, tensor) if torch.is_tensor(tensor) else ():
                is_elsewhere = isinstance(wrong, np.ndarray) or (
                    torch.is_tensor(wrong) and wrong.device != tensor.device
                )
                if not (alone and is_elsewhere):
                    wrong = value._replace(data=wrong) if value is not tensor else wrong
                    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
                        function(**arguments | {name: wrong})


def wrong_settings():
    pages = {"k": half(2, 4, 2, 8), "v": half(2, 4, 2, 8), "mask": None}
    odd = blocks(2 * 8 * 34 + 1)[1:].view(2, 8, 34)
    yield ops.matmul, {"x": randn(1, 32).expand(3, 32)}, "x overlaps itself"
    yield ops.matmul, {"x": randn(4, 32)}, r"x has shape \[4, 32\]; it must be \[3, columns\] or"
    yield ops.matmul, {"x": randn(3, 64)}, "weights has rows of 32 values in Q8_0; .* have 64"
    yield ops.matmul, {"weights": blocks(2, 8, 34)}, "weights.type must give the format"
    yield ops.matmul, {"weights": ops.Weights(blocks(2, 8, 34), 9)}, "weights.type is 9"
    yield ops.matmul, {"weights": ops.Weights(blocks(2, 8, 35), 8)}, "no whole Q8_0 blocks"
    yield ops.matmul, {"weights": ops.Weights(odd, 8)}, "weights must start at a multiple of"
    yield ops.matmul, {"weights": half(0, 8, 32)}, "weights .* holds no weights"
    yield ops.matmul, {"weights": ops.Weights(half(2, 8, 32), bias=randn(8))}, "weights.bias has"
    yield ops.matmul, {"activation": "relu"}, "activation is 'relu'; it must be 'silu', "
    yield ops.matmul, {"dtype": torch.float64}, "dtype is float64"
    yield ops.matmul, {"up": torch.empty(2, 8, 32, device="meta")}, "up is on meta, but x is on"
    yield ops.moe, {"router": randn(2, 32)}, "either expert_ids and slot_weights, or router"
    yield ops.moe, {"experts": ops.Experts(*half(3, 2, 16, 32))}, r"down has shape \[2, 16, 32\]"
    yield ops.moe, {"shared_router": randn(1, 32)}, "shared_router needs shared"
    yield ops.route, {"routing": 2}, "routing is int"
    yield ops.route, {"routing": ops.Routing(5)}, "routing.top_k is 5"
    yield ops.route, {"routing": ops.Routing(2.5)}, "routing.top_k is float"
    yield ops.route, {"routing": ops.Routing(2, groups=2**64 + 1)}, "routing.groups .* 64 bits"
    yield ops.route, {"routing": ops.Routing(2, groups=3)}, "groups must divide experts"
    yield ops.attention, {"q": half(1, 2, 3, 8)}, "k has 2 heads, which must divide the 3 of q"
    yield ops.attention, {"k": randn(1, 4, 2, 8)}, "k is float32"
    yield ops.attention, {"v": blocks(1, 4, 2, 20), "cache_type": Type.Q4_1}, "cache_type is Q4_1"
    yield ops.attention, {"max_keys": 5}, "max_keys is 5"
    yield ops.attention, {"scale": 0.0}, "scale is 0"
    yield ops.attention, {"window": 2}, "window needs causal"
    yield ops.rope, {"k": half(1, 1, 8).expand(3, 1, 8)}, "k overlaps itself"
    yield ops.rope, {"rotary_dim": 10}, "rotary_dim is 10"
    yield ops.rope, {"scaling": ops.Scaling("ntk", 2)}, "scaling.kind is 'ntk'"
    yield ops.rope, {"frequency_divisors": [1]}, "frequency_divisors must have"
    yield ops.sample_top_p, {"seed": 2**64 + 2**63}, "seed is"
    yield ops.sample_logits, {"history": None, "presence_penalty": 1}, "need a history"
    yield vllm.ggml_moe_a8, {"tokens": 4}, "tokens is 4, but X has 3 rows"
    yield vllm.ggml_moe_a8, {"row": 9}, "row is 9"
    yield vllm.ggml_moe_a8, {"expert_ids": integers([0] * 5)}, "expert_ids has 5 entries"
    yield vllm.ggml_moe_a8_vec, {"top_k": 3}, "topk_ids has shape"
    yield vllm.ggml_mul_mat_a8, {"quant_type": 99}, "quant_type is 99"
    yield vllm.ggml_dequantize, {"m": 9}, "W has 272 bytes"
    yield vllm.moe_align_block_size, {"block_size": 0}, "block_size is 0"
    yield vllm.moe_align_block_size, {"num_experts": 8193}, "num_experts is 8193"
    if DEVICE == "cpu":  # values on a GPU are trusted
        yield ops.attention, {"key_counts": integers([5])}, "key_counts must be from 0 to 4"
        yield ops.attention, pages | {"page_table": integers([[2]])}, "page_table names a page"
        ragged = {"q": half(2, 4, 8), "mask": None, "query_starts": integers([0, 3])}
        yield ops.attention, ragged, "query_starts must rise from 0 to 2"
        cache = ops.CacheWrite(integers([0, 1, 8]), half(2, 4, 1, 8))
        yield ops.rope, {"cache": cache}, "cache.slots holds 8"


def test_wrong_settings():
    good = good_calls()
    for function, changes, message in wrong_settings():
        with pytest.raises((TypeError, ValueError), match=message):
            function(**good[function] | changes)


def test_numpy_arrays_that_cannot_be_used():
    q = np.zeros((3, 2, 8), np.float32)
    ops.rope(q)
    for wrong, message in [
        (np.frombuffer(q.tobytes(), np.float32).reshape(q.shape), "q is read-only"),
        (np.frombuffer(bytearray(193), np.float32, offset=1).reshape(q.shape), "q must start at"),
        (q.astype(">f4"), "q is >f4"),
        (q[::-1], "q has a negative stride"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ops.rope(wrong)


@needs_gpu
def test_weights_that_are_misaligned_for_a_gpu():
    weights = ops.Weights(blocks(8 * 34 + 2)[2:].view(8, 34), Type.Q8_0)
    with pytest.raises(ValueError, match="weights must start at a multiple of 16 bytes"):
        ops.matmul(randn(1, 32), weights)
