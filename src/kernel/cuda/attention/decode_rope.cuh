/* RMSNorm, RoPE and the cache write inside decode attention, which saves their launch. A warp takes
 * one query, and the new key and value too, so the new token never has to be read from the cache.
 */
#ifndef HX_KERNEL_CUDA_ATTENTION_DECODE_ROPE_CUH
#define HX_KERNEL_CUDA_ATTENTION_DECODE_ROPE_CUH

#include "kernel/cuda/attention/attention.cuh"
#include "kernel/cuda/rope/rope.cuh"

namespace hx {

/* A lane has four columns of each head. With heads of 64, the upper lanes repeat the lower. */
template <int SIZE>
HX_DEVICE int head_column() {
    return 4 * lane_id() % SIZE;
}

template <int SIZE>
HX_DEVICE Quad head_weights(const hx_norm &norm) {
    return norm.weight ? load_aligned_quad(norm.weight, HX_F32, head_column<SIZE>())
                       : Quad{1, 1, 1, 1};
}

/* What RMSNorm multiplies a head by, besides its weights. */
template <int SIZE>
HX_DEVICE float head_factor(const hx_norm &norm, const Quad &raw) {
    const float factor = rsqrtf(sum_lanes(dot(raw, raw), SIZE / 4) * (1.0F / SIZE) + norm.epsilon);
    return norm.weight ? factor : 1;
}

HX_DEVICE int pair_of_column(int column, int rotary_dim, bool neox) {
    return (neox ? column : column / 2) & (rotary_dim / 2 - 1);
}

/* What multiplies a column and its partner. The first of a pair has its sine negated. */
HX_DEVICE float2 turn_of_column(int column, int rotary_dim, bool neox, float2 turn) {
    const bool is_first = neox ? column < rotary_dim / 2 : column % 2 == 0;
    return column < rotary_dim ? float2{turn.x, is_first ? -turn.y : turn.y} : float2{1, 0};
}

struct HeadTurns {
    Quad cosines, sines;

    HX_DEVICE void set(int i, float2 turn) {
        cosines.at[i] = turn.x, sines.at[i] = turn.y;
    }

    HX_DEVICE Quad rotated(const HeadRope &rope, const Quad &head) const {
        Quad partners;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float far = __shfl_xor_sync(ALL_LANES, head.at[i], rope.rotary_dim / 8);
            partners.at[i] = rope.neox ? far : head.at[i ^ 1];
        }
        return head * cosines + partners * sines;
    }
};

template <int SIZE>
class NewToken {
    enum { Q, K, V, PARTS };
    static constexpr int LANES = SIZE / 4;

    const float *sources[PARTS];
    Quad heads[PARTS]; /* the norms' weights, until fetch() */
    HeadTurns turns;
    int position, kv_position;

    static HX_DEVICE const hx_norm &norm_of(const FusedRope &rope, int part) {
        return part == Q ? rope.q_norm : part == K ? rope.k_norm : rope.v_norm;
    }

  public:
    /* Starts the loads that can come before the PDL wait. */
    HX_DEVICE void locate(const RopeAttention &job, int sequence, int head, int kv_head) {
        const FusedRope &rope = job.rope;
        position = __ldcg(rope.positions + sequence);
        kv_position = __ldcg(rope.cache_slots + sequence);
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const hx_tensor &tensor = part == Q ? job.args.q : part == K ? rope.k : rope.v;
            const char *source = hx_tensor_head(&tensor, 0, sequence, part == Q ? head : kv_head);
            sources[part] = reinterpret_cast<const float *>(source) + head_column<SIZE>();
            heads[part] = head_weights<SIZE>(norm_of(rope, part));
        }
        compute_now(sources[Q], sources[K], sources[V]);
    }

    /* The whole block calls this. Constant memory serves a warp one address at a time, so every
     * warp takes a few of the angles. */
    HX_DEVICE void find_turns(const FusedRope &rope, float2 *table) {
        const int pair = threadIdx.x / 4;
        if (pair < rope.rotary_dim / 2 && threadIdx.x % 4 == 0) {
            table[pair] = turn_of(rope.speeds[pair], position, rope.magnitude);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int column = head_column<SIZE>() + i;
            const float2 turn = table[pair_of_column(column, rope.rotary_dim, rope.neox)];
            turns.set(i, turn_of_column(column, rope.rotary_dim, rope.neox, turn));
        }
        if (rope.temperature.scale != 0) {
            heads[Q] = heads[Q] * hx_query_gain(rope.temperature, position);
        }
    }

    HX_DEVICE void fetch(const FusedRope &rope) {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const Quad raw = load_aligned_quad(sources[part], HX_F32, 0);
            heads[part] = raw * heads[part];
            heads[part] = part == V ? heads[part] : turns.rotated(rope, heads[part]);
            heads[part] = heads[part] * head_factor<SIZE>(norm_of(rope, part), raw);
        }
    }

    template <bool BFLOAT>
    HX_DEVICE void store_query(char *row) const {
        if (lane_id() < LANES) {
            reinterpret_cast<uint2 *>(row)[lane_id()] = pack_quad<BFLOAT>(heads[Q]);
        }
    }

    template <bool BFLOAT>
    HX_DEVICE void write_cache(const Attention &job, int kv_head) const {
        const int page = kv_position >> job.page_bits;
        const int token = kv_position & ((int)job.args.page_size - 1);
        if (lane_id() < LANES && kv_position >= 0) {
            reinterpret_cast<uint2 *>(hx_tensor_head(
                &job.args.k, page, token, kv_head))[lane_id()] = pack_quad<BFLOAT>(heads[K]);
            reinterpret_cast<uint2 *>(hx_tensor_head(
                &job.args.v, page, token, kv_head))[lane_id()] = pack_quad<BFLOAT>(heads[V]);
        }
    }

    HX_DEVICE float product() const {
        return sum_lanes(dot(heads[Q], heads[K]), LANES);
    }

    HX_DEVICE const Quad &values() const {
        return heads[V];
    }
};

} // namespace hx

#endif
