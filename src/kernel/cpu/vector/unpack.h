/* All that the CPU kernels know of each quantized format. A value is
 *     scale * sub_scale * code + min_factor * min_scale * sub_min,
 * with unsigned codes: a format that centres its codes does so through the second term. In blocks
 * of 32, the sub-scale and the sub-minimum are 1. */
#ifndef HX_KERNEL_CPU_VECTOR_UNPACK_H
#define HX_KERNEL_CPU_VECTOR_UNPACK_H

#include "kernel/cpu/vector/vector.h"

/* Entry g is for the first half of group g, and entry 8 + g for its second half. */
typedef struct sub_blocks {
    shorts16 scales;
    shorts16 mins;
} sub_blocks;

/* Kernels take one as a constant, so its functions are inlined and its numbers fold. */
typedef struct unpacker {
    bytes32 (*codes)(const void *block, int group);
    sub_blocks (*subs)(const void *block); /* NULL for blocks of 32 */
    int block_bytes;
    int code_bits;  /* 8 means signed codes, and no second term */
    int sub_values; /* how many values share a sub-scale */
    int scale_at;   /* the offsets of two halves in the block */
    int min_scale_at;
    float min_factor;
} unpacker;

INLINE hx_half half_at(const char *block, int offset) {
    hx_half half;
    memcpy(&half, block + offset, sizeof half);
    return half;
}

/* Bits `first` to `first + width` of 32 bytes, moved to start at bit `to`. */
INLINE bytes32 field(const uint8_t *plane, int first, int width, int to) {
    typedef uint16_t pairs __attribute__((vector_size(32)));
    pairs bits;
    memcpy(&bits, plane, sizeof bits);
    bits = first >= to ? bits >> (first - to) : bits << (to - first);
    return (bytes32)bits & (uint8_t)(((1 << width) - 1) << to);
}

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

#define FOUR_BIT_CODES(name)                                                                       \
    INLINE bytes32 codes_##name(const void *block, int group) {                                    \
        return split_nibbles(((const hx_block_##name *)block)[group].nibbles);                     \
    }

#define FIVE_BIT_CODES(name)                                                                       \
    INLINE bytes32 codes_##name(const void *block, int group) {                                    \
        const hx_block_##name *own = (const hx_block_##name *)block + group;                       \
        return split_nibbles(own->nibbles) | spread_bits(own->fifth_bits);                         \
    }

FOUR_BIT_CODES(q4_0)
FOUR_BIT_CODES(q4_1)
FIVE_BIT_CODES(q5_0)
FIVE_BIT_CODES(q5_1)

INLINE bytes32 codes_q8_0(const void *block, int group) {
    return field((const uint8_t *)((const hx_block_q8_0 *)block)[group].codes, 0, 8, 0);
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

INLINE bytes32 bit_pairs_of(const uint8_t *plane, int group, int to) {
    return field(plane + group / 4 * 32, group % 4 * 2, 2, to);
}

INLINE bytes32 nibbles_of(const uint8_t *plane, int group) {
    return field(plane + group / 2 * 32, group % 2 * 4, 4, 0);
}

INLINE bytes32 codes_q2_k(const void *block, int group) {
    return bit_pairs_of(((const hx_block_q2_k *)block)->bit_pairs, group, 0);
}

INLINE bytes32 codes_q3_k(const void *block, int group) {
    const hx_block_q3_k *own = block;
    return bit_pairs_of(own->bit_pairs, group, 0) | field(own->third_bits, group, 1, 2);
}

INLINE bytes32 codes_q4_k(const void *block, int group) {
    return nibbles_of(((const hx_block_q4_k *)block)->nibbles, group);
}

INLINE bytes32 codes_q5_k(const void *block, int group) {
    const hx_block_q5_k *own = block;
    return nibbles_of(own->nibbles, group) | field(own->fifth_bits, group, 1, 4);
}

INLINE bytes32 codes_q6_k(const void *block, int group) {
    const hx_block_q6_k *own = block;
    return field(own->nibbles + group / 4 * 64 + group % 2 * 32, group / 2 % 2 * 4, 4, 0) |
           bit_pairs_of(own->high_pairs, group, 4);
}

INLINE shorts16 load_sub_scales(const void *source) {
    bytes16 packed;
    memcpy(&packed, source, sizeof packed);
    return widen_by_parity(packed);
}

INLINE sub_blocks subs_q2_k(const void *block) {
    const shorts16 packed = load_sub_scales(((const hx_block_q2_k *)block)->sub_scales);
    return (sub_blocks){packed & 15, (packed >> 4) & 15};
}

INLINE sub_blocks subs_q3_k(const void *block) {
    typedef uint32_t quads __attribute__((vector_size(16)));
    uint32_t packed[3];
    memcpy(packed, ((const hx_block_q3_k *)block)->sub_scales, sizeof packed);
    const quads low = (quads){packed[0], packed[1], packed[0], packed[1]} >> (quads){0, 0, 4, 4};
    const quads high = packed[2] >> (quads){0, 2, 4, 6};
    const quads joined = (low & 0x0f0f0f0f) | (high & 0x03030303) << 4;
    const shorts16 scales = widen_by_parity((bytes16)joined) - 32;
    return (sub_blocks){scales, scales};
}

/* Four at a time, in the order that six_bit_scale in format/decode.c spells out. */
INLINE shorts16 six_bit_scales(uint32_t own, uint32_t nibbles) {
    const uint64_t last = (nibbles & 0x0f0f0f0fU) | ((own >> 2) & 0x30303030U);
    return widen_twice((own & 0x3f3f3f3fU) | last << 32);
}

INLINE sub_blocks six_bit_subs(const uint8_t *source) {
    uint32_t packed[3];
    memcpy(packed, source, sizeof packed);
    return (sub_blocks){six_bit_scales(packed[0], packed[2]),
                        six_bit_scales(packed[1], packed[2] >> 4)};
}

INLINE sub_blocks subs_q4_k(const void *block) {
    return six_bit_subs(((const hx_block_q4_k *)block)->sub_scales);
}

INLINE sub_blocks subs_q5_k(const void *block) {
    return six_bit_subs(((const hx_block_q5_k *)block)->sub_scales);
}

INLINE sub_blocks subs_q6_k(const void *block) {
    const shorts16 scales = load_sub_scales(((const hx_block_q6_k *)block)->sub_scales);
    return (sub_blocks){scales, scales};
}

/* ---- The formats ---------------------------------------------------------------------------- */

#define UNPACKER(name, subs, code_bits, sub_values, min_scale, min_factor)                         \
    static const unpacker UNPACK_##name = {                                                        \
        codes_##name,                                                                              \
        subs,                                                                                      \
        sizeof(hx_block_##name),                                                                   \
        code_bits,                                                                                 \
        sub_values,                                                                                \
        offsetof(hx_block_##name, scale),                                                          \
        offsetof(hx_block_##name, min_scale),                                                      \
        min_factor,                                                                                \
    }

UNPACKER(q4_0, NULL, 4, 32, scale, -8);
UNPACKER(q4_1, NULL, 4, 32, offset, 1);
UNPACKER(q5_0, NULL, 5, 32, scale, -16);
UNPACKER(q5_1, NULL, 5, 32, offset, 1);
UNPACKER(q8_0, NULL, 8, 32, scale, 0);
UNPACKER(q2_k, subs_q2_k, 2, 16, min_scale, -1);
UNPACKER(q3_k, subs_q3_k, 3, 16, scale, -4);
UNPACKER(q4_k, subs_q4_k, 4, 32, min_scale, -1);
UNPACKER(q5_k, subs_q5_k, 5, 32, min_scale, -1);
UNPACKER(q6_k, subs_q6_k, 6, 16, scale, -32);

/* The bytes of weights that meet one hx_input_block. */
INLINE int64_t stretch_bytes(const unpacker *format) {
    return format->subs ? format->block_bytes : format->block_bytes * HX_BLOCK_GROUPS;
}

/* How many groups of a row the input block with this index covers. */
INLINE int groups_in(const unpacker *format, const hx_tile *tile, int64_t index) {
    const int64_t left = tile->columns / HX_GROUP - index * HX_BLOCK_GROUPS;
    return format->subs ? HX_BLOCK_GROUPS : (int)hx_min(left, HX_BLOCK_GROUPS);
}

#endif
