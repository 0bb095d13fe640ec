/* All that a quantized format contributes to the CUDA kernels: unpacking 32 values. */
#ifndef HX_KERNEL_CUDA_UNPACK_CUH
#define HX_KERNEL_CUDA_UNPACK_CUH

#include "format/blocks.h"
#include "kernel/cuda/ptx.cuh"
#include "kernel/shapes.h"

namespace hx {

constexpr int GROUP = 32;

/* Value i is scale[i / 16] * (byte i of codes - ZERO) - min[i / 16]. */
template <int ZERO_CODE, bool WITH_MIN>
struct Group {
    static constexpr int ZERO = ZERO_CODE;
    static constexpr bool HAS_MIN = WITH_MIN;
    uint32_t codes[8];
    float scale[2];
    float min[2];

    HX_DEVICE void set_scale(float common_scale, float common_min = 0) {
        scale[0] = scale[1] = common_scale;
        min[0] = min[1] = common_min;
    }

    HX_DEVICE float value(int i) const {
        const int code = (int)(codes[i / 4] >> (i % 4 * 8) & 0xff) - ZERO;
        const float scaled = __fmul_rn(scale[i / 16], (float)code);
        return HAS_MIN ? scaled - min[i / 16] : scaled;
    }
};

template <int COUNT>
struct Words {
    uint32_t at[COUNT];
};

/* Reads words from a field of a block, as widely as the block's size keeps them aligned. */
template <int COUNT, typename Block>
HX_DEVICE Words<COUNT> load_words(const Block &, const void *field) {
    Words<COUNT> words;
    if constexpr (sizeof(Block) % 16 == 0 && COUNT % 4 == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const uint4 four = static_cast<const uint4 *>(field)[i / 4];
            words.at[i] = four.x, words.at[i + 1] = four.y;
            words.at[i + 2] = four.z, words.at[i + 3] = four.w;
        }
    } else if constexpr (sizeof(Block) % 4 == 0) {
        words = *static_cast<const Words<COUNT> *>(field);
    } else {
        const int skew = (int)(reinterpret_cast<uintptr_t>(field) & 2);
        const auto *aligned =
            reinterpret_cast<const uint32_t *>(static_cast<const char *>(field) - skew);
        const uint32_t last = static_cast<const uint16_t *>(field)[2 * COUNT - 1];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            words.at[i] =
                __funnelshift_r(aligned[i], i + 1 < COUNT ? aligned[i + 1] : last, 8 * skew);
        }
    }
    return words;
}

HX_DEVICE float to_float(hx_half bits) {
    return __half2float(__ushort_as_half(bits));
}

/* Takes WIDTH bits from `shift` up in each of 32 bytes, as the codes' bits from POSITION up. */
template <int WIDTH, int POSITION>
HX_DEVICE void take_plane(uint32_t (&codes)[8], const Words<8> &plane, int shift) {
    constexpr uint32_t MASK = (((1U << WIDTH) - 1) << POSITION) * 0x01010101U;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t bits = __funnelshift_r(plane.at[i], plane.at[i], shift - POSITION) & MASK;
        codes[i] = POSITION == 0 ? bits : codes[i] | bits;
    }
}

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

template <typename Result, typename Block>
HX_DEVICE Result unpack_nibbles(const Block &block, float min) {
    const Words<4> nibbles = load_words<4>(block, block.nibbles);
    Result group;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        group.codes[i] = nibbles.at[i % 4] >> (i / 4 * 4) & 0x0f0f0f0fU;
    }
    group.set_scale(to_float(block.scale), min);
    return group;
}

template <typename Result, typename Block>
HX_DEVICE Result unpack_five_bits(const Block &block, float min) {
    Result group = unpack_nibbles<Result>(block, min);
    const uint32_t fifth_bits = load_words<1>(block, block.fifth_bits).at[0];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        /* The product lays four copies of the bits 7 apart, which puts bit j in byte j. */
        group.codes[i] |= (fifth_bits >> (4 * i) & 0xf) * 0x02040810U & 0x10101010U;
    }
    return group;
}

HX_DEVICE auto unpack(const hx_block_q4_0 &block, int) {
    return unpack_nibbles<Group<8, false>>(block, 0);
}

HX_DEVICE auto unpack(const hx_block_q4_1 &block, int) {
    return unpack_nibbles<Group<0, true>>(block, -to_float(block.offset));
}

HX_DEVICE auto unpack(const hx_block_q5_0 &block, int) {
    return unpack_five_bits<Group<16, false>>(block, 0);
}

HX_DEVICE auto unpack(const hx_block_q5_1 &block, int) {
    return unpack_five_bits<Group<0, true>>(block, -to_float(block.offset));
}

HX_DEVICE auto unpack(const hx_block_q8_0 &block, int) {
    const Words<8> codes = load_words<8>(block, block.codes);
    Group<128, false> group;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        group.codes[i] = codes.at[i] ^ 0x80808080U;
    }
    group.set_scale(to_float(block.scale));
    return group;
}

/* ---- Blocks of 256: `index` picks one of eight groups --------------------------------------- */

HX_DEVICE uint32_t byte_pair(const void *bytes, int index) {
    return static_cast<const uint16_t *>(bytes)[index];
}

HX_DEVICE auto unpack(const hx_block_q2_k &block, int index) {
    Group<0, true> group;
    take_plane<2, 0>(group.codes, load_words<8>(block, block.bit_pairs + (index >> 2) * 32),
                     (index & 3) * 2);
    const uint32_t packed = byte_pair(block.sub_scales, index);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        group.scale[half] = to_float(block.scale) * (float)(packed >> (8 * half) & 0xf);
        group.min[half] = to_float(block.min_scale) * (float)(packed >> (8 * half + 4) & 0xf);
    }
    return group;
}

HX_DEVICE auto unpack(const hx_block_q3_k &block, int index) {
    Group<4, false> group;
    take_plane<2, 0>(group.codes, load_words<8>(block, block.bit_pairs + (index >> 2) * 32),
                     (index & 3) * 2);
    take_plane<1, 2>(group.codes, load_words<8>(block, block.third_bits), index);
    const uint32_t low = byte_pair(block.sub_scales, index & 3) >> (index & 4) & 0x0f0f;
    const uint32_t high = byte_pair(block.sub_scales, 4 + (index & 1)) >> (index & 6) & 0x0303;
    const int both = (int)(low | high << 4);
    group.scale[0] = to_float(block.scale) * (float)((both & 0xff) - 32);
    group.scale[1] = to_float(block.scale) * (float)((both >> 8) - 32);
    return group;
}

/* What Q4_K and Q5_K share: the nibbles, and a header of two scales and 6-bit sub-scales. */
template <typename Block>
HX_DEVICE auto unpack_k_nibbles(const Block &block, int index) {
    Group<0, true> group;
    take_plane<4, 0>(group.codes, load_words<8>(block, block.nibbles + (index >> 1) * 32),
                     (index & 1) * 4);
    const Words<4> header = load_words<4>(block, &block);
    const auto six_bits = [index](uint32_t own, uint32_t nibbles) {
        const uint32_t four = index < 4 ? own : (nibbles & 0x0f0f0f0fU) | (own >> 2 & 0x30303030U);
        return (float)(int)(four >> (index & 3) * 8 & 0x3f);
    };
    const float2 scales = unpack_pair<false>(header.at[0]);
    group.set_scale(scales.x * six_bits(header.at[1], header.at[3]),
                    scales.y * six_bits(header.at[2], header.at[3] >> 4));
    return group;
}

HX_DEVICE auto unpack(const hx_block_q4_k &block, int index) {
    return unpack_k_nibbles(block, index);
}

HX_DEVICE auto unpack(const hx_block_q5_k &block, int index) {
    auto group = unpack_k_nibbles(block, index);
    take_plane<1, 4>(group.codes, load_words<8>(block, block.fifth_bits), index);
    return group;
}

HX_DEVICE auto unpack(const hx_block_q6_k &block, int index) {
    Group<32, false> group;
    const int half = index >> 2;
    take_plane<4, 0>(group.codes,
                     load_words<8>(block, block.nibbles + half * 64 + (index & 1) * 32),
                     (index & 2) * 2);
    take_plane<2, 4>(group.codes, load_words<8>(block, block.high_pairs + half * 32),
                     (index & 3) * 2);
    group.scale[0] = to_float(block.scale) * (float)block.sub_scales[2 * index];
    group.scale[1] = to_float(block.scale) * (float)block.sub_scales[2 * index + 1];
    return group;
}

/* ---- Formats as types ----------------------------------------------------------------------- */

template <hx_type TYPE_NUMBER, typename BlockType, int VALUES>
struct Format {
    using Block = BlockType;
    static constexpr hx_type TYPE = TYPE_NUMBER;
    static constexpr int BLOCK_VALUES = VALUES;

    /* Group `index` of a run of blocks. */
    static HX_DEVICE auto group(const void *blocks, unsigned index) {
        constexpr unsigned GROUPS = VALUES / GROUP;
        return unpack(static_cast<const Block *>(blocks)[index / GROUPS], (int)(index % GROUPS));
    }
};

#define HX_FORMAT_TYPE(NAME, name, values) Format<HX_##NAME, hx_block_##name, values>

/* Calls `visit` with the Format of a quantized type, and does nothing for any other. */
template <typename Visit>
HX_DEVICE void with_quantized_format(hx_type type, Visit visit) {
#define HX_VISIT_CASE(NAME, name, values)                                                          \
    case HX_##NAME:                                                                                \
        visit(HX_FORMAT_TYPE(NAME, name, values){});                                               \
        break;
    switch (type) {
        HX_QUANTIZED_FORMATS(HX_VISIT_CASE)
    default:
        break;
    }
#undef HX_VISIT_CASE
}

} // namespace hx

#endif
