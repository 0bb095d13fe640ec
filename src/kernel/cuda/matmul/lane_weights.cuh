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
     */
    HX_DEVICE uint32_t two_halves(int index) const {
        const uint32_t biased = __byte_perm(codes[index / 2], 0x64, index % 2 ? 0x4342 : 0x4140);
        const uint32_t zero = (0x6400U + Unpacked::ZERO) * 0x00010001U;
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
