/* Weights on their way to the tensor cores. */
#ifndef HX_KERNEL_CUDA_MATMUL_LANE_WEIGHTS_CUH
#define HX_KERNEL_CUDA_MATMUL_LANE_WEIGHTS_CUH

#include "kernel/cuda/formats/unpack.cuh"

namespace hx {

/* A lane's 32 weights of one row, which it gives out two F16 values at a time. */
template <typename F, bool QUANTIZED = (F::BLOCK_VALUES > 1)>
struct LaneWeights {
    using Unpacked = decltype(F::group(nullptr, 0));
    uint32_t codes[8];
    __half2 scale[2];
    __half2 offset[2];

    HX_DEVICE void load(const char *blocks, int index) {
        const Unpacked group = F::group(blocks, index);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            codes[i] = group.codes[i];
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            scale[half] = __float2half2_rn(group.scale[half]);
            offset[half] = __float2half2_rn(Unpacked::HAS_MIN ? -group.min[half] : 0);
        }
    }

    /* Magic-number conversion: a byte under the exponent 0x64 reads as the F16 value 1024 + byte.
     * The constant comes first in the permutation, so that the selector can be an immediate. */
    HX_DEVICE uint32_t two_halves(int index) const {
        const uint32_t zero = (0x6400U + Unpacked::ZERO) * 0x00010001U;
        const uint32_t biased = permute(zero, codes[index / 2], index % 2 ? 0x1716 : 0x1514);
        const __half2 centred = __hsub2(bit_cast<__half2>(biased), bit_cast<__half2>(zero));
        return bit_cast<uint32_t>(__hfma2(centred, scale[index / 8], offset[index / 8]));
    }
};

template <typename F>
struct LaneWeights<F, false> {
    Words<16> halves;

    HX_DEVICE void load(const char *values, int index) {
        halves = load_words<16>(halves, values + index * sizeof halves);
    }

    HX_DEVICE uint32_t two_halves(int index) const {
        if constexpr (F::TYPE == HX_BF16) {
            const float2 values = unpack_pair<true>(halves.at[index]);
            return pack_pair<false>(values.x, values.y);
        }
        return halves.at[index];
    }
};

template <>
struct LaneWeights<HX_FORMAT_TYPE(F8_E4M3, f8_e4m3, GROUP)> {
    Float8Group group;

    HX_DEVICE void load(const char *blocks, int index) {
        group = unpack(reinterpret_cast<const hx_block_f8_e4m3 *>(blocks)[index], 0);
    }

    HX_DEVICE uint32_t two_halves(int index) const {
        return bit_cast<uint32_t>(__hmul2(group.pair(index), __float2half2_rn(HX_E4M3_OVER_F16)));
    }
};

using Q4_K = HX_FORMAT_TYPE(Q4_K, q4_k, 256);

/* The commonest format has a shorter way. This is two of its groups, which share their bytes. */
struct Q4KGroups {
    Words<8> nibbles;
    uint32_t units;   /* of the scales and of the minimums */
    uint32_t factors; /* a byte for each scale, and then for each minimum */

    HX_DEVICE Q4KGroups(const char *start, unsigned quarter) {
        const auto &block = *reinterpret_cast<const hx_block_q4_k *>(start);
        nibbles = load_words<8>(block, block.nibbles + quarter * 32);
        const KHeader header(block);
        factors = header.scales_and_mins(quarter);
        units = header.words.at[0];
    }
};

/* High nibbles stay where they are, under an exponent that is 4 less. */
template <>
struct LaneWeights<Q4_K> {
    Words<8> nibbles;
    uint32_t mask, zero;
    __half2 scale_and_min;

    HX_DEVICE void take(const Q4KGroups &groups, bool high) {
        nibbles = groups.nibbles;
        mask = high ? 0xf0f0f0f0U : 0x0f0f0f0fU;
        zero = high ? 0x54005400U : 0x64006400U;
        const uint32_t biased = permute(0x64006400U, groups.factors, high ? 0x1715 : 0x1614);
        scale_and_min = __hmul2(__hsub2(bit_cast<__half2>(biased), __float2half2_rn(1024)),
                                bit_cast<__half2>(groups.units));
    }

    HX_DEVICE void load(const char *blocks, unsigned index) {
        take(Q4KGroups(blocks + index / 8 * sizeof(hx_block_q4_k), index / 2 % 4), index % 2);
    }

    HX_DEVICE uint32_t two_halves(int index) const {
        const uint32_t biased =
            permute(zero, nibbles.at[index / 2] & mask, index % 2 ? 0x1716 : 0x1514);
        const __half2 code = __hsub2(bit_cast<__half2>(biased), bit_cast<__half2>(zero));
        return bit_cast<uint32_t>(
            __hfma2(code, __low2half2(scale_and_min), __hneg2(__high2half2(scale_and_min))));
    }
};

/* A lane's quarter of 256 weights of one row: two neighbouring groups. Past the `last` group of a
 * row the input is 0, so any finite weights will do, and that one repeats. */
template <typename F>
struct LaneQuarter {
    const char *blocks;
    int quarter, last;

    HX_DEVICE LaneWeights<F> group(int which) const {
        const int index = 2 * quarter + which;
        LaneWeights<F> weights;
        weights.load(blocks, F::BLOCK_VALUES == 8 * GROUP ? index : min(index, last));
        return weights;
    }
};

template <>
struct LaneQuarter<Q4_K> {
    Q4KGroups groups;

    HX_DEVICE LaneQuarter(const char *block, int quarter, int) : groups(block, quarter) {}

    HX_DEVICE LaneWeights<Q4_K> group(int which) const {
        LaneWeights<Q4_K> weights;
        weights.take(groups, which);
        return weights;
    }
};

/* Calls `visit` with the Format of any type that the tensor cores take. */
template <typename Visit>
HX_DEVICE void with_tensor_format(hx_type type, Visit visit) {
    if (type == HX_F16) {
        visit(Format<HX_F16, hx_half, 1>{});
    } else if (type == HX_BF16) {
        visit(Format<HX_BF16, hx_half, 1>{});
    } else {
        with_quantized_format(type, visit);
    }
}

} // namespace hx

#endif
