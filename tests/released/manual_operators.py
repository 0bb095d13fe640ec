"""The code on operators in the release's docs/python.md."""

import gguf
import numpy as np
from hexpert import ops

random = np.random.default_rng(0)
x, w = random.normal(size=(2, 64, 256)).astype(np.float32)
weights = ops.Weights(gguf.quantize(w, gguf.GGMLQuantizationType.Q4_0), ops.Type.Q4_0)
assert np.allclose(ops.matmul(x, weights), x @ ops.dequantize(weights).T, atol=1)

import torch

device = "cpu"  # or "cuda"


def random_q8_0(*shape):
    blocks = gguf.quantize(random.normal(size=shape) / 16, gguf.GGMLQuantizationType.Q8_0)
    return ops.Weights(torch.from_numpy(blocks).to(device), ops.Type.Q8_0)


gate, up, down = random_q8_0(8, 64, 256), random_q8_0(8, 64, 256), random_q8_0(8, 256, 64)
experts, router = ops.Experts(gate, up, down), torch.randn(8, 256, device=device) / 16
x = torch.randn(10, 256, dtype=torch.float16, device=device)
y = ops.moe(x, experts, router=router, routing=ops.Routing(top_k=2, renormalize=True))

qkv = torch.randn(1, 10, 12, 64, dtype=torch.float16, device=device)
q, k, v = qkv.split([8, 2, 2], dim=2)
ops.rope(q, k, positions=0, base=1e6)
attended = ops.attention(q, k, v, causal=True)

tokens = ops.sample_logits(y.float(), temperature=0.7, top_p=0.9)
assert (y.shape, attended.shape, tokens.shape) == (x.shape, q.shape, (10,))

ids, shares = ops.route(x.float() @ router.T, ops.Routing(top_k=2))
total = 0
for own in (slice(0, 5), slice(5, 8)):
    local = ops.Experts(*(ops.Weights(w.data[own], w.type) for w in experts))
    expert_map = torch.full((8,), -1, dtype=torch.int32, device=device)
    expert_map[own] = torch.arange(own.stop - own.start)
    total += ops.moe(x, local, ids, shares, expert_map=expert_map)
assert torch.allclose(total, ops.moe(x, experts, ids, shares), atol=0.02)

from hexpert import vllm

W, kind = gate.data, gate.type
listed = vllm.moe_align_block_size(ids, vllm.ggml_moe_get_block_size(kind), 8)
slots = vllm.ggml_moe_a8(x, W, *listed, kind, 64, 2, 10)
assert torch.equal(slots, vllm.ggml_moe_a8_vec(x, W, ids, 2, kind, 64, 10))

dense = x @ vllm.ggml_dequantize(W[0], kind, 64, 256, x.dtype).T
assert torch.allclose(vllm.ggml_mul_mat_a8(W[0], x, kind, 64), dense, atol=0.1)

from hexpert.flashinfer import apply_rope_pos_ids_inplace, top_p_sampling_from_probs

apply_rope_pos_ids_inplace(q[0], k[0], torch.arange(10, device=device), rope_theta=1e6)

probs = torch.tensor([[0.1, 0.6, 0.3]], device=device).repeat(100, 1)
assert set(top_p_sampling_from_probs(probs, 0.8).tolist()) == {1, 2}
