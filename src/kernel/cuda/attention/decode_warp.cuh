/* A warp's part in decode attention, and the merging of several warps' results. */
#ifndef HX_KERNEL_CUDA_ATTENTION_DECODE_WARP_CUH
#define HX_KERNEL_CUDA_ATTENTION_DECODE_WARP_CUH

#include "kernel/cuda/attention/decode_tile.cuh"

namespace hx {

/* The heads after RoPE, in 16 bits. */
template <int SIZE>
using Queries = char[DECODE_HEADS][padded_head_bytes(SIZE)];

/* One head's weighted values over some keys, with their top score, in base 2, and total weight. */
template <int SIZE>
struct Part {
    alignas(16) float values[SIZE];
    float4 softmax; /* the last two are padding */
};

/* A warp's online softmax. Lane 4g + q has heads 2q and 2q + 1, at rows g and g + 8. */
template <typename Tile>
class WarpDecode {
    static constexpr int STEPS = Tile::SIZE / 16;

    uint32_t queries[2 * STEPS];
    float scores[4];
    float outputs[STEPS][4] = {};
    float tops[2] = {-INFINITY, -INFINITY};
    float sums[2] = {}; /* this lane's share */

    template <typename Combine>
    static HX_DEVICE float reduce_rows(float value, Combine combine) {
#pragma unroll
        for (int distance = 4; distance < WARP; distance *= 2) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
        return value;
    }

  public:
    /* Two chains of products take half as long as one. */
    HX_DEVICE void multiply_keys(const Tile &keys, float scale, float (&chains)[2][4]) {
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            uint32_t k[4];
            keys.template load<false>(k, i);
            multiply_add<Tile::BFLOAT>(chains[i % 2], k, queries[2 * i], queries[2 * i + 1]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = (chains[0][i] + chains[1][i]) * scale;
        }
    }

    /* For keys whose products several warps have summed. */
    HX_DEVICE void set_scores(const Quad &whole) {
        memcpy(scores, whole.at, sizeof scores);
    }

    HX_DEVICE void weigh(uint32_t seen) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = seen >> lane_id() / 4 & 1U << i / 2 * 8 ? scores[i] : -INFINITY;
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float top = reduce_rows(fmaxf(tops[h], fmaxf(scores[h], scores[h + 2])),
                                          [](float a, float b) { return fmaxf(a, b); });
            const float base = softmax_base(top);
            const float shrink = fast_exp2(tops[h] - base);
            tops[h] = top;
            scores[h] = fast_exp2(scores[h] - base);
            scores[h + 2] = fast_exp2(scores[h + 2] - base);
            sums[h] = sums[h] * shrink + scores[h] + scores[h + 2];
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                outputs[i / 2][i % 2 * 2 + h] *= shrink;
            }
        }
    }

    HX_DEVICE void multiply_values(const Tile &values) {
        const uint32_t early = transposed(pack_pair<Tile::BFLOAT>(scores[0], scores[1]));
        const uint32_t late = transposed(pack_pair<Tile::BFLOAT>(scores[2], scores[3]));
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            uint32_t v[4];
            values.template load<true>(v, i);
            multiply_add<Tile::BFLOAT>(outputs[i], v, early, late);
        }
    }

    HX_DEVICE void load_queries(const char *query, hx_type query_type) {
        with_float_type(query_type, [&](hx_type type) {
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                const int index = 4 * i + lane_id() % 4;
                const auto *halves = reinterpret_cast<const uint32_t *>(query);
                const float2 pair = type == HX_F32 ? reinterpret_cast<const float2 *>(query)[index]
                                    : type == HX_F16 ? unpack_pair<false>(halves[index])
                                                     : unpack_pair<true>(halves[index]);
                queries[i] = pack_pair<Tile::BFLOAT>(pair.x, pair.y);
            }
        });
    }

    HX_DEVICE void load_queries(const Queries<Tile::SIZE> &rows) {
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i += 4) {
            uint32_t four[4];
            load_matrices(four,
                          &rows[lane_id() % DECODE_HEADS][16 * (i + lane_id() / DECODE_HEADS)]);
            memcpy(queries + i, four, sizeof four);
        }
    }

    HX_DEVICE void tabulate(Part<Tile::SIZE> *parts) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            Part<Tile::SIZE> &part = parts[lane_id() % 4 * 2 + h];
            const float sum = reduce_rows(sums[h], [](float a, float b) { return a + b; });
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                part.values[8 * i + lane_id() / 4] = outputs[i / 2][i % 2 * 2 + h];
            }
            if (lane_id() < 4) {
                part.softmax = {tops[h], sum, 0, 0};
            }
        }
    }
};

/* Four columns of the sum of up to eight parts and a sink. */
struct Merged {
    static constexpr int MOST_PARTS = 8;
    Quad values = {};
    float top, sum;

    template <typename PartAt>
    HX_DEVICE Merged(int column, float sink, int parts, PartAt part_at) : top(sink) {
#pragma unroll
        for (int i = 0; i < MOST_PARTS && i < parts; i++) {
            top = fmaxf(top, part_at(i).softmax.x);
        }
        const float base = softmax_base(top);
        sum = fast_exp2(sink - base);
#pragma unroll
        for (int i = 0; i < MOST_PARTS && i < parts; i++) {
            const float factor = fast_exp2(part_at(i).softmax.x - base);
            sum += factor * part_at(i).softmax.y;
            values = values + load_aligned_quad(part_at(i).values, HX_F32, column) * factor;
        }
    }

    /* Adds one more key. */
    HX_DEVICE void absorb(float score, const Quad &own_values) {
        const float base = softmax_base(fmaxf(top, score));
        const float shrink = fast_exp2(top - base), weight = fast_exp2(score - base);
        values = values * shrink + own_values * weight;
        sum = sum * shrink + weight;
        top = fmaxf(top, score);
    }
};

} // namespace hx

#endif
