/* What 32 weights unpack to, and the tools that the formats share. */
#ifndef HX_KERNEL_CUDA_FORMATS_GROUP_CUH
#define HX_KERNEL_CUDA_FORMATS_GROUP_CUH

#include "format/blocks.h"
#include "format/float8.h"
#include "kernel/cuda/ptx.cuh"
#include "kernel/shapes.h"

namespace hx {

constexpr int GROUP = 32;
constexpr uint32_t EACH_BYTE = 0x01010101U;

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

    /* Only formats whose ZERO is 128 have codes past 127. The basic tier's dot_bytes() reads those
     * as negative, so there they are moved down by that much. */
    static constexpr bool IS_RECENTRED = IS_BASIC && ZERO == 128;
    static constexpr int DOT_ZERO = IS_RECENTRED ? 0 : ZERO;

    HX_DEVICE uint4 dot_codes(int half) const {
        constexpr uint32_t FLIP = IS_RECENTRED ? 0x80 * EACH_BYTE : 0;
        const uint32_t *own = codes + 4 * half;
        return {own[0] ^ FLIP, own[1] ^ FLIP, own[2] ^ FLIP, own[3] ^ FLIP};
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

/* Reads words from a field of a block, as widely as the block's size keeps them aligned. Where that
 * size is odd, this also reads the rest of the word that the field ends in. */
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
    } else if constexpr (sizeof(Block) % 8 == 0 && COUNT % 2 == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) {
            const uint2 two = static_cast<const uint2 *>(field)[i / 2];
            words.at[i] = two.x, words.at[i + 1] = two.y;
        }
    } else if constexpr (sizeof(Block) % 4 == 0) {
        words = *static_cast<const Words<COUNT> *>(field);
    } else {
        constexpr bool ODD = sizeof(Block) % 2 == 1;
        const int skew = (int)(reinterpret_cast<uintptr_t>(field) & (ODD ? 3 : 2));
        const auto *aligned =
            reinterpret_cast<const uint32_t *>(static_cast<const char *>(field) - skew);
        const uint32_t last =
            ODD ? aligned[skew ? COUNT : 0] : static_cast<const uint16_t *>(field)[2 * COUNT - 1];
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

HX_DEVICE uint32_t byte_pair(const void *bytes, int index) {
    return static_cast<const uint16_t *>(bytes)[index];
}

/* Given a byte for each nibble of a word, parts those of the low nibbles from those of the high. */
HX_DEVICE void part_nibbles(uint32_t first, uint32_t second, uint32_t &low, uint32_t &high) {
    low = permute(first, second, 0x6420);
    high = permute(first, second, 0x7531);
}

/* Bytes 2 * pair and the next as 8-bit floats, over HX_E4M3_OVER_F16. A sign-extended byte is one
 * shift and a mask from that. NaN becomes 480. */
HX_DEVICE __half2 e4m3_pair(uint32_t bytes, int pair) {
    return bit_cast<__half2>(permute_with_signs(bytes, 0, pair ? 0xb3a2 : 0x9180) << 7 &
                             0xbf80bf80U);
}

/* Takes the place of a Group in F8_E4M3. */
struct Float8Group {
    Words<8> codes;

    HX_DEVICE __half2 pair(int index) const {
        return e4m3_pair(codes.at[index / 2], index % 2);
    }

    HX_DEVICE float value(int i) const {
        return HX_E4M3_OVER_F16 * (i % 2 ? __high2float(pair(i / 2)) : __low2float(pair(i / 2)));
    }
};

__host__ __device__ constexpr uint32_t pack_levels(const int8_t *levels, int zero) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) {
        word |= (uint32_t)(zero + levels[i]) << 8 * i;
    }
    return word;
}

} // namespace hx

#endif
