/* Decides whether an attention kernel can do RoPE itself, and describes that to it. */
#include <cstring>

#include "kernel/cuda/attention/attention.cuh"

namespace hx {
namespace {

bool is_same(const hx_tensor &a, const hx_tensor &b) {
    return a.data == b.data && a.type == b.type && a.batch_stride == b.batch_stride &&
           a.token_stride == b.token_stride && a.head_stride == b.head_stride;
}

} // namespace

bool can_fuse_rope(const hx_rope_args &rope, const hx_attention_args &args) {
    bool all = args.query_starts && args.page_table && rope.batch == 1 && rope.positions &&
               rope.cache_slots && !rope.q_output.data && !rope.hadamard &&
               rope.tokens == args.total_queries && rope.page_size == args.page_size;
    all &=
        is_same(rope.q, args.q) && is_same(rope.k_cache, args.k) && is_same(rope.v_cache, args.v);
    all &= rope.q_heads == args.heads && rope.k_heads == args.kv_heads &&
           rope.head_size == args.key_size && rope.value_size == args.value_size;
    all &= rope.rotary_dim >= 8 && (rope.rotary_dim & (rope.rotary_dim - 1)) == 0;
    for (const hx_tensor &tensor : {rope.q, rope.k, rope.v}) {
        all &= tensor.type == HX_F32 && has_aligned_quads(tensor);
    }
    for (const hx_norm &norm : {rope.q_norm, rope.k_norm, rope.v_norm}) {
        all &= reinterpret_cast<uintptr_t>(norm.weight) % sizeof(Quad) == 0;
    }
    return all;
}

HeadRope head_rope_of(const hx_rope_args &rope) {
    return {rope.q_norm,
            rope.k_norm,
            rope.v_norm,
            rope.positions,
            rope.cache_slots,
            (int)rope.rotary_dim,
            rope.pairing == HX_ROPE_NEOX,
            hx_temperature_of(&rope)};
}

bool fuse_rope(RopeAttention &job, const AttentionKernel &kernel, const hx_rope_args &rope) {
    const bool suits_kernel =
        kernel.rotates_only_queries
            ? rope.rotary_dim == MOST_FUSED_ROTARY_DIM && rope.head_size == rope.rotary_dim
            : job.args.max_queries == 1 && rope.tokens == job.args.sequences &&
                  rope.rotary_dim <= MOST_FUSED_ROTARY_DIM;
    if (!kernel.entry_with_rope || !suits_kernel || !can_fuse_rope(rope, job.args)) {
        return false;
    }
    job.rope = {head_rope_of(rope), rope.k, rope.v, rope.magnitude};
    hx_rope_speeds speeds;
    hx_rope_speeds_of(&rope, &speeds);
    memcpy(job.rope.speeds, speeds.turns, sizeof *speeds.turns * rope.rotary_dim / 2);
    return true;
}

} // namespace hx
