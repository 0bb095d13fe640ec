/* Writes a tile's results straight from the consumers' registers. */
#ifndef HX_KERNEL_CUDA_MATMUL_RING_RESULTS_CUH
#define HX_KERNEL_CUDA_MATMUL_RING_RESULTS_CUH

#include "kernel/cuda/matmul/ring.cuh"

namespace hx {

/* For each octet of pairs: two pairs of the first side, then the same of the second. */
template <int WIDTH>
using RingSums = float[WIDTH / 8][4];

/* This lane's row of each side. */
HX_DEVICE int own_side_row() {
    return threadIdx.x / 4;
}

/* Without a branch, so that the arithmetic for several pairs is interleaved. */
HX_DEVICE void store_if(bool wanted, void *target, uint32_t word) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global.b32 [%0], %1; }" ::"l"(
            target),
        "r"(word), "r"((int)wanted));
}

HX_DEVICE void store_if(bool wanted, void *target, uint16_t half) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global.b16 [%0], %1; }" ::"l"(
            target),
        "h"(half), "r"((int)wanted));
}

HX_DEVICE void store_if(bool wanted, void *target, float2 two) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted st.global.v2.f32 [%0], "
                 "{%1, %2}; }" ::"l"(target),
                 "f"(two.x), "f"(two.y), "r"((int)wanted));
}

template <int WIDTH>
class ResultWriter {
    /* Pairs of a lane, whose loads are in flight together. */
    static constexpr int BATCH = TileRecord::BATCH / 4;

    const Tiled &job;
    const Destination &to;
    TileRecord &record;
    int row;
    float2 scales, biases;
    char *start; /* of this lane's results for pair 0 */

    /* Without an activation, the output's scale can go into the others. */
    HX_DEVICE float early_scale() const {
        return job.fused_gate ? 1 : to.scale;
    }

    HX_DEVICE float bias_of(int side) const {
        const bool exists = row + (job.fused_gate ? 0 : side) < record.rows;
        return record.biases[side] && exists ? record.biases[side][row] * early_scale() : 0;
    }

    HX_DEVICE float2 finish(float first_sum, float second_sum, float factor) const {
        return {first_sum * (factor * scales.x) + biases.x,
                second_sum * (factor * scales.y) + biases.y};
    }

    /* Calls prepare(i, place) for a batch of pairs, and then write(i, exists, place, results). */
    template <typename Prepare, typename Write>
    HX_DEVICE void for_each_pair(const RingSums<WIDTH> &sums, Prepare prepare, Write write) const {
        const int own = threadIdx.x % 4 * 2, count = record.count;
        const int *pairs = record.pairs(job) + own;
        const float *factors = record.factors(job) + own;
#pragma unroll
        for (int first = 0; first < WIDTH; first += 4 * BATCH) {
            if (first >= count) {
                break;
            }
            char *places[BATCH];
            float own_factors[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH && first + 4 * i < WIDTH; i++) {
                const int index = first + i / 2 * 8 + i % 2;
                places[i] = start + (unsigned)pairs[index] * to.pair_stride;
                own_factors[i] = factors[index];
                if (index < count - own) {
                    prepare(i, places[i]);
                }
            }
#pragma unroll
            for (int i = 0; i < BATCH && first + 4 * i < WIDTH; i++) {
                const float(&octet)[4] = sums[first / 8 + i / 2];
                const int index = first + i / 2 * 8 + i % 2;
                write(i, index < count - own, places[i],
                      finish(octet[i % 2], octet[2 + i % 2], own_factors[i]));
            }
        }
    }

    template <bool ACCUMULATE>
    HX_DEVICE void write_float_pairs(const RingSums<WIDTH> &sums) const {
        float2 earlier[BATCH] = {};
        for_each_pair(
            sums,
            [&](int i, char *place) {
                if (ACCUMULATE) {
                    earlier[i] = *reinterpret_cast<float2 *>(place);
                }
            },
            [&](int i, bool exists, char *place, float2 both) {
                store_if(exists, place,
                         ACCUMULATE ? float2{both.x + earlier[i].x, both.y + earlier[i].y} : both);
            });
    }

    template <bool BFLOAT>
    HX_DEVICE void write_half_pairs(const RingSums<WIDTH> &sums) const {
        for_each_pair(
            sums, [](int, char *) {},
            [&](int, bool exists, char *place, float2 both) {
                store_if(exists, place, pack_pair<BFLOAT>(both.x, both.y));
            });
    }

    template <hx_activation ACTIVATION>
    HX_DEVICE void write_gated(const RingSums<WIDTH> &sums) const {
        for_each_pair(
            sums, [](int, char *) {},
            [&](int, bool exists, char *place, float2 both) {
                const float result = activate(ACTIVATION, both.x, both.y) * to.scale;
                store_if(exists && to.type == HX_F32, place, __float_as_uint(result));
                store_if(exists && to.type == HX_BF16, place, (uint16_t)pack_pair<true>(result, 0));
            });
    }

    HX_DEVICE void write_value(char *place, int index, float value) const {
        store_value(place, to.type, index,
                    value + (to.accumulate ? load_value(place, to.type, index) : 0));
    }

    /* Unrolled, this would be most of the kernel's code. So the sums go through local memory. */
    HX_DEVICE void write_any(const RingSums<WIDTH> &sums) const {
        volatile float spilled[WIDTH / 2];
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            spilled[i] = sums[i / 4][i % 4];
        }
#pragma unroll 1
        for (int i = 0, index = threadIdx.x % 4 * 2; index < record.count;
             index += i++ % 2 ? 7 : 1) {
            char *place = start + record.pairs(job)[index] * to.pair_stride;
            const float2 both = finish(spilled[i / 2 * 4 + i % 2], spilled[i / 2 * 4 + i % 2 + 2],
                                       record.factors(job)[index]);
            write_value(place, 0,
                        job.fused_gate ? activate(job.args.activation, both.x, both.y) * to.scale
                                       : both.x);
            if (!job.fused_gate && row + 1 < record.rows) {
                write_value(place, 1, both.y);
            }
        }
    }

  public:
    HX_DEVICE ResultWriter(const RingJob &ring_job, TileRecord &record)
        : job(ring_job.tiled), to(ring_job.destination), record(record),
          row(own_side_row() << !job.fused_gate), scales{record.scales.x * early_scale(),
                                                         record.scales.y * early_scale()},
          biases{bias_of(0), bias_of(1)},
          start(record.results + row * (to.type == HX_F32 ? 4 : 2)) {
        compute_now(start);
    }

    HX_DEVICE void write(const RingSums<WIDTH> &sums) const {
        if (row >= record.rows) {
            return;
        }
        const hx_activation activation = job.fused_gate && to.type != HX_F16 && !to.accumulate
                                             ? job.args.activation
                                             : HX_ACTIVATION_NONE;
        if (to.in_pairs && to.type == HX_F32) {
            to.accumulate ? write_float_pairs<true>(sums) : write_float_pairs<false>(sums);
        } else if (to.in_pairs && !to.accumulate) {
            to.type == HX_BF16 ? write_half_pairs<true>(sums) : write_half_pairs<false>(sums);
        } else if (activation == HX_ACTIVATION_SILU) {
            write_gated<HX_ACTIVATION_SILU>(sums);
        } else if (activation == HX_ACTIVATION_GELU) {
            write_gated<HX_ACTIVATION_GELU>(sums);
        } else if (activation == HX_ACTIVATION_CLAMPED_SILU) {
            write_gated<HX_ACTIVATION_CLAMPED_SILU>(sums);
        } else {
            write_any(sums);
        }
    }
};

} // namespace hx

#endif
