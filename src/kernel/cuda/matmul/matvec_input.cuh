/* The matvec kernel's input in shared memory, and a row's dot product with it. */
#ifndef HX_KERNEL_CUDA_MATMUL_MATVEC_INPUT_CUH
#define HX_KERNEL_CUDA_MATMUL_MATVEC_INPUT_CUH

#include "kernel/cuda/formats/unpack.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* 32 input values, quantized in two halves. */
struct InputGroup {
    uint4 codes[2];
    struct alignas(16) Scales {
        struct {
            float scale;
            float sum; /* of the quantized values */
        } half[2];
    } scales;
};

/* Where a group lies in its row. Sixteen spare bytes after every eight keep lanes on different
 * banks, whether they read neighbouring groups or neighbouring blocks of 256. */
__host__ __device__ inline int input_group_offset(int group) {
    return group * (int)sizeof(InputGroup) + (group >> 3) * 16;
}

HX_DEVICE uint32_t round_to_bytes(const Quad &quad) {
    const auto byte = [&](int i) { return __float_as_uint(quad.at[i] + 0x1.8p23F); };
    return __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40),
                       0x5410);
}

/* Quantizes a quarter of a group. Two lanes share a half; the whole warp calls this. */
HX_DEVICE void quantize_eight(InputGroup &group, bool wanted, const Quad &low, const Quad &high) {
    const int quarter = threadIdx.x % 4;
    constexpr uint32_t ONES = 0x01010101U;
    const float largest = max_lanes(fmaxf(largest_magnitude(low), largest_magnitude(high)), 2);
    const float inverse = largest > 0x1p-120F ? __fdividef(127, largest) : 0;
    const uint2 codes = {round_to_bytes(low * inverse), round_to_bytes(high * inverse)};
    const int sum = sum_lanes(dot_bytes(ONES, codes.x, dot_bytes(ONES, codes.y, 0)), 2);
    const float scale = largest * (1.0F / 127);

    if (wanted) {
        reinterpret_cast<uint2 *>(group.codes)[quarter] = codes;
        reinterpret_cast<float *>(&group.scales)[quarter] =
            quarter & 1 ? scale * (float)sum : scale;
    }
}

template <typename Weights>
HX_DEVICE float dot_group(const Weights &weights, const InputGroup &input, float sum) {
    const auto scales =
        bit_cast<InputGroup::Scales>(float4(reinterpret_cast<const float4 &>(input.scales)));
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint4 x = input.codes[half];
        const uint32_t *w = weights.codes + 4 * half;
        const int products = dot_bytes(
            w[3], x.w, dot_bytes(w[2], x.z, dot_bytes(w[1], x.y, dot_bytes(w[0], x.x, 0))));
        float unscaled = (float)products * scales.half[half].scale;
        if constexpr (Weights::ZERO != 0) {
            unscaled -= Weights::ZERO * scales.half[half].sum;
        }
        sum += weights.scale[half] * unscaled;
        if constexpr (Weights::HAS_MIN) {
            sum -= weights.min[half] * scales.half[half].sum;
        }
    }
    return sum;
}

/* In F16, which holds both factors exactly, and sums only eight of their products. */
HX_DEVICE float dot_group(const Float8Group &weights, const InputGroup &input, float sum) {
    const auto scales =
        bit_cast<InputGroup::Scales>(float4(reinterpret_cast<const float4 &>(input.scales)));
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto codes = bit_cast<Words<4>>(uint4(input.codes[half]));
        __half2 products = __float2half2_rn(0);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            /* Magic-number conversion: a byte under the exponent 0x64 reads as 1024 + byte. */
            const uint32_t biased =
                permute(codes.at[i / 2] ^ 0x80 * EACH_BYTE, 0x64, i % 2 ? 0x4342 : 0x4140);
            const __half2 x = __hsub2(bit_cast<__half2>(biased), __float2half2_rn(1024 + 128));
            products = __hfma2(weights.pair(8 * half + i), x, products);
        }
        sum += (__low2float(products) + __high2float(products)) *
               (HX_E4M3_OVER_F16 * scales.half[half].scale);
    }
    return sum;
}

/* The share of a dot product that falls to one of `lanes` lanes. A lane takes whole blocks, so that
 * every shift and offset in unpacking is a constant, and what groups share is unpacked once. */
template <typename F>
HX_DEVICE float dot_blocks(const char *weights, const char *input, int columns, int lane, int lanes,
                           const uint32_t *books) {
    constexpr int GROUPS = F::BLOCK_VALUES / GROUP;
    float sum = 0;
#pragma unroll(GROUPS == 1 ? 4 : 1)
    for (int index = lane; index * F::BLOCK_VALUES < columns; index += lanes) {
        const auto *block = reinterpret_cast<const typename F::Block *>(weights) + index;
        const auto *groups =
            reinterpret_cast<const InputGroup *>(input + input_group_offset(index * GROUPS));
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            sum = dot_group(F::group(block, group, books), groups[group], sum);
        }
    }
    return sum;
}

/* Gives 0 for a float type. */
HX_DEVICE float dot_quantized(const char *weights, hx_type type, const char *input, int columns,
                              int lane, int lanes, const uint32_t *books) {
    float sum = 0;
    with_quantized_format(type, [&](auto format) {
        sum = dot_blocks<decltype(format)>(weights, input, columns, lane, lanes, books);
    });
    return sum;
}

HX_DEVICE float dot_floats(const char *weights, hx_type type, const char *input, int columns,
                           int lane, int lanes) {
    float sum = 0;
    with_float_type(type, [&](hx_type known_type) {
#pragma unroll 4
        for (int column = 4 * lane; column < columns; column += 4 * lanes) {
            sum += dot(load_aligned_quad(weights, known_type, column),
                       load_aligned_quad(input, HX_F32, column));
        }
    });
    return sum;
}

} // namespace hx

#endif
