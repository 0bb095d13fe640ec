/* All that a quantized format contributes to the CUDA kernels: unpacking 32 values. */
#ifndef HX_KERNEL_CUDA_FORMATS_UNPACK_CUH
#define HX_KERNEL_CUDA_FORMATS_UNPACK_CUH

#include "kernel/cuda/formats/unpack_codebooks.cuh"

namespace hx {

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

/* ---- Small blocks --------------------------------------------------------------------------- */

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

/* Sixteen bytes to look nibbles up in, given as levels about ZERO. */
template <int ZERO>
struct Levels {
    uint32_t words[4];

    __host__ __device__ constexpr explicit Levels(const int8_t (&levels)[16])
        : words{pack_levels(levels, ZERO), pack_levels(levels + 4, ZERO),
                pack_levels(levels + 8, ZERO), pack_levels(levels + 12, ZERO)} {}

    HX_DEVICE uint32_t lower(uint32_t nibbles) const {
        return permute(words[0], words[1], nibbles);
    }

    HX_DEVICE uint32_t upper(uint32_t nibbles) const {
        return permute(words[2], words[3], nibbles);
    }

    HX_DEVICE Group<ZERO, false> unpack(const Words<4> &nibbles, float scale) const {
        Group<ZERO, false> group;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t eight = nibbles.at[i];
            uint32_t first, second;
            if constexpr (ZERO < 64 && !IS_BASIC) {
                /* A nibble's top bit asks for its byte's sign, which in small codes is 0. */
                const auto four = [this](uint32_t picks, uint32_t flipped) {
                    return permute_with_signs(words[0], words[1], picks) |
                           permute_with_signs(words[2], words[3], flipped);
                };
                const uint32_t flipped = eight ^ 0x88888888U;
                first = four(eight, flipped);
                second = four(eight >> 16, flipped >> 16);
            } else {
                const uint32_t low = eight & 0x77777777U;
                const uint32_t choices = (eight >> 1 & 0x44444444U) | 0x32103210U;
                first = permute(lower(low), upper(low), choices);
                second = permute(lower(low >> 16), upper(low >> 16), choices >> 16);
            }
            part_nibbles(first, second, group.codes[i], group.codes[4 + i]);
        }
        group.set_scale(scale);
        return group;
    }
};

HX_DEVICE auto unpack_iq4(const Words<4> &nibbles, float scale) {
    constexpr Levels<128> LEVELS({HX_IQ4_LEVELS(HX_LEVEL)});
    return LEVELS.unpack(nibbles, scale);
}

HX_DEVICE auto unpack(const hx_block_iq4_nl &block, int) {
    return unpack_iq4(load_words<4>(block, block.nibbles), to_float(block.scale));
}

HX_DEVICE auto unpack(const hx_block_mxfp4 &block, int) {
    constexpr Levels<12> LEVELS({HX_MXFP4_LEVELS(HX_LEVEL)});
    const uint32_t power = max((uint32_t)block.scale << 23, 1U << 22); /* 2^-127 is subnormal */
    return LEVELS.unpack(load_words<4>(block, block.nibbles), 0.5F * __uint_as_float(power));
}

HX_DEVICE auto unpack(const hx_block_nvfp4 &block, int index) {
    constexpr Levels<12> LEVELS({HX_MXFP4_LEVELS(HX_LEVEL)});
    const auto parted = LEVELS.unpack(load_words<4>(block, block.nibbles[2 * index]), 0);
    auto group = parted;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        group.codes[i] = parted.codes[i / 4 * 2 + i % 2 + (i & 2) * 2];
    }
    /* Only in NaN does adding 1 carry into a top bit that was clear. */
    const uint32_t packed = load_words<1>(block, block.scale).at[0];
    const uint32_t magnitudes = packed & 0x7f * EACH_BYTE;
    const uint32_t nans = permute_with_signs((magnitudes + EACH_BYTE) & ~packed, 0, 0xba98);
    const float2 scales = __half22float2(e4m3_pair(magnitudes & ~nans, index));
    group.scale[0] = HX_E4M3_OVER_F16 / 2 * scales.x;
    group.scale[1] = HX_E4M3_OVER_F16 / 2 * scales.y;
    return group;
}

HX_DEVICE Float8Group unpack(const hx_block_f8_e4m3 &block, int) {
    return {load_words<8>(block, block.codes)};
}

/* Bytes are split into nibbles, and those into pairs of bits. */
HX_DEVICE auto unpack(const hx_block_q2_0 &block, int index) {
    const Words<2> pairs = load_words<2>(block, block.bit_pairs + 8 * index);
    Group<1, false> group;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t word = pairs.at[i / 2];
        const uint32_t nibbles = permute(word, word >> 4, i % 2 ? 0x7362 : 0x5140);
        const uint32_t even = nibbles & 0x03030303U, odd = nibbles >> 2 & 0x03030303U;
        group.codes[2 * i] = permute(even, odd, 0x5140);
        group.codes[2 * i + 1] = permute(even, odd, 0x7362);
    }
    group.set_scale(to_float(block.scale));
    return group;
}

/* ---- Blocks of 256: `index` picks one of eight groups --------------------------------------- */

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

/* The header of Q4_K and Q5_K: two units, and a 6-bit scale and minimum for each group. */
struct KHeader {
    Words<4> words;

    template <typename Block>
    HX_DEVICE explicit KHeader(const Block &block) : words(load_words<4>(block, &block)) {}

    HX_DEVICE float2 units() const {
        return unpack_pair<false>(words.at[0]);
    }

    /* A byte for each of the first four groups, or of the `later` four. */
    HX_DEVICE uint32_t scales(bool later) const {
        return six_bits(words.at[1], words.at[3], later);
    }
    HX_DEVICE uint32_t mins(bool later) const {
        return six_bits(words.at[2], words.at[3] >> 4, later);
    }

    /* The scales of groups 2 * quarter and the next, and then their minimums. */
    HX_DEVICE uint32_t scales_and_mins(unsigned quarter) const {
        const uint32_t selector = quarter & 1 ? 0x7632 : 0x5410;
        return six_bits(permute(words.at[1], words.at[2], selector),
                        permute(words.at[3], words.at[3] >> 4, selector), quarter & 2);
    }

  private:
    /* The later groups' high bits are the spare ones of the first groups' bytes. */
    static HX_DEVICE uint32_t six_bits(uint32_t bytes, uint32_t nibbles, bool later) {
        const uint32_t from_nibbles = later ? 0x0f0f0f0fU : 0;
        return ((nibbles & from_nibbles) | (bytes >> 2 * later & ~from_nibbles)) & 0x3f3f3f3fU;
    }
};

template <typename Block>
HX_DEVICE auto unpack_k_nibbles(const Block &block, int index) {
    Group<0, true> group;
    take_plane<4, 0>(group.codes, load_words<8>(block, block.nibbles + (index >> 1) * 32),
                     (index & 1) * 4);
    const KHeader header(block);
    const auto own = [index](uint32_t four) {
        return (float)(int)(four >> (index & 3) * 8 & 0xff);
    };
    group.set_scale(header.units().x * own(header.scales(index >= 4)),
                    header.units().y * own(header.mins(index >= 4)));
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

HX_DEVICE auto unpack(const hx_block_iq4_xs &block, int index) {
    const Words<2> header = load_words<2>(block, &block);
    const uint32_t sub_scale =
        (header.at[1] >> 4 * index & 15) | (header.at[0] >> (12 + 2 * index) & 48);
    return unpack_iq4(load_words<4>(block, block.nibbles + 16 * index),
                      to_float((hx_half)header.at[0]) * (float)((int)sub_scale - 32));
}

/* ---- Formats as types ----------------------------------------------------------------------- */

template <hx_type TYPE_NUMBER, typename BlockType, int VALUES>
struct Format {
    using Block = BlockType;
    static constexpr hx_type TYPE = TYPE_NUMBER;
    static constexpr int BLOCK_VALUES = VALUES;
    static constexpr bool HAS_CODEBOOK = codebook_of(TYPE).end > 0;

    /* Group `index` of a run of blocks. `books` may come from a CodebookCopy. */
    static HX_DEVICE auto group(const void *blocks, unsigned index,
                                [[maybe_unused]] const uint32_t *books = CODEBOOKS.entries) {
        constexpr unsigned GROUPS = VALUES / GROUP;
        const Block &block = static_cast<const Block *>(blocks)[index / GROUPS];
        if constexpr (HAS_CODEBOOK) {
            return unpack(block, (int)(index % GROUPS), books + codebook_of(TYPE).first);
        } else {
            return unpack(block, (int)(index % GROUPS));
        }
    }
};

#define HX_FORMAT_TYPE(NAME, name, values) Format<HX_##NAME, hx_block_##name, values>

/* Calls `visit` with the Format of a block type, and does nothing for any other. */
template <typename Visit>
HX_DEVICE void with_quantized_format(hx_type type, Visit visit) {
#define HX_VISIT_CASE(NAME, name, values)                                                          \
    case HX_##NAME:                                                                                \
        visit(HX_FORMAT_TYPE(NAME, name, values){});                                               \
        break;
    switch (type) {
        HX_BLOCK_FORMATS(HX_VISIT_CASE)
    default:
        break;
    }
#undef HX_VISIT_CASE
}

} // namespace hx

#endif
