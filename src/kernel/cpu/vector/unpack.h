/* All that the CPU kernels know of each quantized format. A value is
 *     scale * sub_scale * code + min_scale * sub_min,
 * with unsigned codes: a format that centres its codes does so through the second term. In blocks
 * of 32 or 64, the sub-scale and the sub-minimum are 1, but for NVFP4's.
 *
 * Each lane of a vector unpacks its own row, four bytes at a time, so these functions serve every
 * vector width. They read their block afresh on each call; the compiler merges the repeats. */
#ifndef HX_KERNEL_CPU_VECTOR_UNPACK_H
#define HX_KERNEL_CPU_VECTOR_UNPACK_H

#include "format/codebooks.h"
#include "format/float8.h"
#include "kernel/cpu/vector/vector.h"

/* A block in each of LANES rows. */
typedef struct blocks {
    const char *const *rows;
    int64_t offset;
    /* Reads a whole vector from the first row alone, into the first quad. The codes of blocks of
     * 256 are unpacked byte by byte, so that gives those of one row, in order. */
    bool along_row;
    const struct expansion *expanded; /* for a format with a codebook */
} blocks;

/* 16 bytes for each lane. */
typedef struct sixteen {
    words quads[4];
} sixteen;

typedef struct block_scales {
    floats scale;
    floats min_scale; /* in NVFP4, the bits of a group's two sub-scales instead, 16 each */
} block_scales;

typedef struct sub_blocks {
    sixteen scales; /* a byte each */
    sixteen mins;
} sub_blocks;

/* A block whose indices have been looked up in its codebook. */
typedef struct expansion {
    words nibbles[HX_BLOCK_GROUPS][4]; /* as codebook entries, with a sign on top of each digit */
    sixteen sub_scales;
    block_scales scales;
} expansion;

/* Kernels take one as a constant, so its functions are inlined and its numbers fold. */
typedef struct unpacker {
    sixteen (*codes)(blocks from, int group, int half);
    block_scales (*scales)(blocks from);
    sub_blocks (*subs)(blocks from); /* NULL for blocks of 32 or 64 */
    int block_bytes;
    int code_bits;  /* 8 means signed codes, and no second term */
    int sub_values; /* how many values share a sub-scale */
    bool signed_subs;
    bool two_groups; /* blocks of 64 */
    bool folds;      /* its codes stand for 0 at FOLDED_CENTRE, which is subtracted in integers */
    void (*expand)(const char *const *rows, int64_t offset, expansion *restrict out);
    block_scales (*group_scales)(blocks from, int group); /* NVFP4's, in place of `scales` */
} unpacker;

#define AT(name, member) ((int)offsetof(hx_block_##name, member))

enum { EACH_BYTE = 0x01010101, FOLDED_CENTRE = 32 };

/* Kernels make a new value for each block: GCC would keep one that changes in memory, and not in
 * registers. */
INLINE blocks moved_on(blocks from, int64_t bytes) {
    return (blocks){from.rows, from.offset + bytes, false, NULL};
}

INLINE sixteen read_at(blocks from, int at) {
    sixteen read = {0};
    if (from.along_row) {
        memcpy(read.quads, from.rows[0] + from.offset + at, sizeof(words));
    } else {
        load_across(from.rows, from.offset + at, read.quads);
    }
    return read;
}

/* Bits `first` to `first + width` of each byte, moved to start at bit `to`. */
INLINE words bits_of(words source, int first, int width, int to) {
    const words moved = first >= to ? source >> (first - to) : source << (to - first);
    return moved & (((1U << width) - 1) << to) * EACH_BYTE;
}

INLINE sixteen field(blocks from, int at, int first, int width, int to) {
    sixteen read = read_at(from, at);
    UNROLLED for (int i = 0; i < 4; i++) {
        read.quads[i] = bits_of(read.quads[i], first, width, to);
    }
    return read;
}

INLINE sixteen joined(sixteen low, sixteen high) {
    UNROLLED for (int i = 0; i < 4; i++) {
        low.quads[i] |= high.quads[i];
    }
    return low;
}

/* The scale, and `factor` times the float16 that follows it. */
INLINE block_scales scale_and_min(words pair, float factor) {
    return (block_scales){widen_f16(pair, 0), widen_f16(pair, 1) * factor};
}

/* For codes that stand for 0 at `centre`. */
INLINE block_scales centred(floats scale, float centre) {
    return (block_scales){scale, scale * -centre};
}

INLINE words first_word(blocks from) {
    return read_at(from, 0).quads[0];
}

INLINE words last_word(blocks from, int block_bytes) {
    return read_at(from, block_bytes - 16).quads[3];
}

INLINE sixteen looked_up(const int8_t levels[16], sixteen nibbles) {
    UNROLLED for (int i = 0; i < 4; i++) {
        nibbles.quads[i] = look_up(levels, nibbles.quads[i]);
    }
    return nibbles;
}

/* The two bytes in one half of each word, as 16 bits each. */
INLINE words widened_pair(words packed, int half) {
    return (words)pick_bytes(packed, 2 * half, 2 * half + 1, false) & 0x00ff00ff;
}

/* The four nibbles in one half of each word, a byte each. */
INLINE words spread_nibbles(words packed, int half) {
    const words apart = widened_pair(packed, half);
    return (apart | apart << 4) & 15 * EACH_BYTE;
}

/* The four pairs of bits in one byte of each word, a byte each. */
INLINE words spread_pairs(words packed, int byte) {
    const words apart = (words)pick_bytes(packed, byte, byte, false) & 0x00f0000f;
    const words fours = (apart | apart >> 4) & 0x000f000f;
    return (fours | fours << 6) & 3 * EACH_BYTE;
}

/* ---- Small blocks, which start with their scales -------------------------------------------- */

/* The product copies four bits to four places, of which the mask keeps one bit each. */
INLINE sixteen fifth_bits(blocks from, int at, int half) {
    const words bits = read_at(from, at % 4).quads[at / 4];
    sixteen spread;
    UNROLLED for (int i = 0; i < 4; i++) {
        spread.quads[i] = (bits >> (16 * half + 4 * i) & 15) * 0x02040810 & 16 * EACH_BYTE;
    }
    return spread;
}

#define FOUR_BIT_CODES(name)                                                                       \
    INLINE sixteen codes_##name(blocks from, int group, int half) {                                \
        (void)group;                                                                               \
        return field(from, AT(name, nibbles), 4 * half, 4, 0);                                     \
    }

#define FIVE_BIT_CODES(name)                                                                       \
    INLINE sixteen codes_##name(blocks from, int group, int half) {                                \
        (void)group;                                                                               \
        return joined(field(from, AT(name, nibbles), 4 * half, 4, 0),                              \
                      fifth_bits(from, AT(name, fifth_bits), half));                               \
    }

FOUR_BIT_CODES(q4_0)
FOUR_BIT_CODES(q4_1)
FIVE_BIT_CODES(q5_0)
FIVE_BIT_CODES(q5_1)

INLINE sixteen codes_q8_0(blocks from, int group, int half) {
    (void)group;
    return read_at(from, AT(q8_0, codes) + 16 * half);
}

static const int8_t IQ4_LEVELS[] = {HX_IQ4_LEVELS(HX_LEVEL)};

INLINE sixteen codes_iq4_nl(blocks from, int group, int half) {
    (void)group;
    return looked_up(IQ4_LEVELS, field(from, AT(iq4_nl, nibbles), 4 * half, 4, 0));
}

#define FP4_CODE(level) HX_FP4_CENTRE + (level),
static const int8_t MXFP4_CODES[] = {HX_MXFP4_LEVELS(FP4_CODE)};

INLINE sixteen codes_mxfp4(blocks from, int group, int half) {
    (void)group;
    return looked_up(MXFP4_CODES, field(from, AT(mxfp4, nibbles), 4 * half, 4, 0));
}

/* The exponent 0, whose weights are all under 2^-124, gives 0. */
INLINE block_scales scales_mxfp4(blocks from) {
    return centred((floats)(first_word(from) << 24 >> 1) * 0.5F, HX_FP4_CENTRE);
}

INLINE sixteen codes_nvfp4(blocks from, int group, int half) {
    const sixteen packed = read_at(from, AT(nvfp4, nibbles) + 16 * group);
    sixteen nibbles;
    UNROLLED for (int i = 0; i < 4; i++) {
        nibbles.quads[i] = bits_of(packed.quads[2 * half + i % 2], i / 2 * 4, 4, 0);
    }
    return looked_up(MXFP4_CODES, nibbles);
}

/* One byte of each word, as an 8-bit float without its sign. A subnormal is first read as if it
 * were normal, which gives half of itself plus 2^-7. */
INLINE floats e4m3_magnitude(words packed, int byte) {
    const words moved = byte == 3 ? packed >> 4 : packed << (20 - 8 * byte);
    const floats normal = (floats)((moved & 0x7fU << 20) + ((127U - 7) << 23));
    return smaller(normal, multiply_add(normal, splat(2), splat(-0x1p-6F)));
}

/* A group's two scales become a power of two and two integers. The larger gets 14 bits, so that
 * sums fit 32. That keeps the smaller one exact while it is at least 2^-10 of the larger. */
INLINE block_scales scales_nvfp4(blocks from, int group) {
    const words packed = first_word(from) & ~(words)((chars)first_word(from) == HX_E4M3_NAN);
    const floats low = e4m3_magnitude(packed, 2 * group);
    const floats high = e4m3_magnitude(packed, 2 * group + 1);
    const words power = (words)larger(larger(low, high), splat(0x1p-9F)) & 0xffU << 23;
    const floats factor = (floats)(((2 * 127U + 13) << 23) - power);
    const ints sub_scales = __builtin_convertvector(low * factor, ints) |
                            __builtin_convertvector(high * factor, ints) << 16;
    return (block_scales){(floats)(power - (14U << 23)), (floats)sub_scales};
}

INLINE sixteen codes_q2_0(blocks from, int group, int half) {
    const words packed = read_at(from, AT(q2_0, bit_pairs)).quads[2 * group + half];
    sixteen codes;
    UNROLLED for (int i = 0; i < 4; i++) {
        codes.quads[i] = spread_pairs(packed, i);
    }
    return codes;
}

INLINE block_scales centred_on_1(blocks from) {
    return centred(widen_f16(first_word(from), 0), 1);
}

INLINE block_scales centred_on_8(blocks from) {
    return centred(widen_f16(first_word(from), 0), 8);
}

INLINE block_scales centred_on_16(blocks from) {
    return centred(widen_f16(first_word(from), 0), 16);
}

INLINE block_scales scale_alone(blocks from) {
    return (block_scales){.scale = widen_f16(first_word(from), 0)};
}

INLINE block_scales scale_and_offset(blocks from) {
    return scale_and_min(first_word(from), 1);
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

/* A plane holds `width` bits of each value: runs of 32 bytes, each filled from its lowest bits. */
INLINE sixteen plane(blocks from, int at, int width, int to, int group, int half) {
    const int groups_per_run = 8 / width;
    return field(from, at + group / groups_per_run * 32 + 16 * half, group % groups_per_run * width,
                 width, to);
}

INLINE sixteen codes_q2_k(blocks from, int group, int half) {
    return plane(from, AT(q2_k, bit_pairs), 2, 0, group, half);
}

INLINE block_scales scales_q2_k(blocks from) {
    return scale_and_min(last_word(from, sizeof(hx_block_q2_k)), -1);
}

INLINE sub_blocks subs_q2_k(blocks from) {
    return (sub_blocks){field(from, AT(q2_k, sub_scales), 0, 4, 0),
                        field(from, AT(q2_k, sub_scales), 4, 4, 0)};
}

INLINE sixteen codes_q3_k(blocks from, int group, int half) {
    return joined(plane(from, AT(q3_k, bit_pairs), 2, 0, group, half),
                  plane(from, AT(q3_k, third_bits), 1, 2, group, half));
}

INLINE block_scales scales_q3_k(blocks from) {
    return centred(widen_f16(last_word(from, sizeof(hx_block_q3_k)), 1), 4);
}

INLINE sub_blocks subs_q3_k(blocks from) {
    const sixteen packed = read_at(from, AT(q3_k, sub_scales) - 4); /* to stay inside the block */
    sixteen scales;
    UNROLLED for (int i = 0; i < 4; i++) {
        const words low = bits_of(packed.quads[1 + i % 2], i / 2 * 4, 4, 0);
        scales.quads[i] = (words)((chars)(low | bits_of(packed.quads[3], 2 * i, 2, 4)) - 32);
    }
    return (sub_blocks){scales, scales};
}

INLINE sixteen codes_q4_k(blocks from, int group, int half) {
    return plane(from, AT(q4_k, nibbles), 4, 0, group, half);
}

INLINE sixteen codes_q5_k(blocks from, int group, int half) {
    return joined(plane(from, AT(q5_k, nibbles), 4, 0, group, half),
                  plane(from, AT(q5_k, fifth_bits), 1, 4, group, half));
}

INLINE block_scales scale_less_min(blocks from) {
    return scale_and_min(first_word(from), -1);
}

/* In the order that six_bit_scale in format/decode.c spells out. */
INLINE sixteen six_bit_scales(blocks from, int which) {
    const sixteen head = read_at(from, 0);
    const words own = head.quads[1 + which];
    return (sixteen){
        {bits_of(own, 0, 6, 0), bits_of(head.quads[3], 4 * which, 4, 0) | bits_of(own, 6, 2, 4)}};
}

INLINE sub_blocks six_bit_subs(blocks from) {
    return (sub_blocks){six_bit_scales(from, 0), six_bit_scales(from, 1)};
}

/* Its nibbles come in runs of 64 bytes. */
INLINE sixteen codes_q6_k(blocks from, int group, int half) {
    const int at = AT(q6_k, nibbles) + group / 4 * 64 + group % 2 * 32 + 16 * half;
    return joined(field(from, at, group / 2 % 2 * 4, 4, 0),
                  plane(from, AT(q6_k, high_pairs), 2, 4, group, half));
}

INLINE block_scales scales_q6_k(blocks from) {
    return (block_scales){.scale = widen_f16(last_word(from, sizeof(hx_block_q6_k)), 1)};
}

INLINE sub_blocks subs_q6_k(blocks from) {
    const sixteen scales = read_at(from, AT(q6_k, sub_scales));
    return (sub_blocks){scales, scales};
}

INLINE sixteen codes_iq4_xs(blocks from, int group, int half) {
    return looked_up(IQ4_LEVELS, field(from, AT(iq4_xs, nibbles) + 16 * group, 4 * half, 4, 0));
}

INLINE sub_blocks subs_iq4_xs(blocks from) {
    const sixteen head = read_at(from, 0);
    sixteen scales = {0};
    UNROLLED for (int i = 0; i < 2; i++) {
        const words tops = spread_pairs(head.quads[0], 2 + i) << 4;
        scales.quads[i] = (words)((chars)(spread_nibbles(head.quads[1], i) | tops) - 32);
    }
    return (sub_blocks){scales, scales};
}

/* ---- Codebooks, after expand.c -------------------------------------------------------------- */

#define DECLARE_EXPAND(NAME, name, values)                                                         \
    void TIER(expand_##name)(const char *const *rows, int64_t offset, expansion *restrict out);
HX_CODEBOOK_FORMATS(DECLARE_EXPAND)

/* Kernels call this on each block of 256 before they unpack it. */
INLINE blocks prepared(const unpacker *format, blocks from, expansion *room) {
    if (format->expand) {
        format->expand(from.rows, from.offset, room);
    }
    return (blocks){from.rows, from.offset, false, room};
}

/* The codes of each sign and digit. A code is the level, halved where the levels allow, plus a
 * centre. IQ1's count quarters from -9/8. */
enum { IQ2_CENTRE = 43, IQ3_XXS_CENTRE = 31 };
#define IQ2_ABOVE(level) IQ2_CENTRE + (level),
#define IQ2_BELOW(level) IQ2_CENTRE - (level),
#define IQ3_ABOVE(level) IQ3_XXS_CENTRE + (level) / 2,
#define IQ3_BELOW(level) IQ3_XXS_CENTRE - (level) / 2,
static const int8_t IQ1_CODES[16] = {1, 5, 9, [8] = 0, 4, 8};
static const int8_t IQ2_CODES[16] = {HX_IQ2_LEVELS(IQ2_ABOVE)[8] = HX_IQ2_LEVELS(IQ2_BELOW)};
static const int8_t IQ3_XXS_CODES[16] = {HX_IQ3_XXS_LEVELS(IQ3_ABOVE) HX_IQ3_XXS_LEVELS(IQ3_BELOW)};
static const int8_t IQ3_S_CODES[16] = {8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0};

INLINE sixteen expanded_codes(const int8_t codes[16], blocks from, int group, int half) {
    sixteen nibbles;
    UNROLLED for (int i = 0; i < 4; i++) {
        nibbles.quads[i] =
            bits_of(from.expanded->nibbles[group][2 * half + i / 2], i % 2 * 4, 4, 0);
    }
    return looked_up(codes, nibbles);
}

INLINE block_scales expanded_scales(blocks from) {
    return from.expanded->scales;
}

INLINE sub_blocks expanded_subs(blocks from) {
    return (sub_blocks){from.expanded->sub_scales, from.expanded->sub_scales};
}

/* ---- The formats ---------------------------------------------------------------------------- */

#define UNPACKER(name, scales, subs, ...)                                                          \
    static const unpacker UNPACK_##name = {codes_##name, scales, subs, sizeof(hx_block_##name),    \
                                           __VA_ARGS__}

UNPACKER(q4_0, centred_on_8, NULL, .code_bits = 4, .sub_values = 32);
UNPACKER(q4_1, scale_and_offset, NULL, .code_bits = 4, .sub_values = 32);
UNPACKER(q5_0, centred_on_16, NULL, .code_bits = 5, .sub_values = 32);
UNPACKER(q5_1, scale_and_offset, NULL, .code_bits = 5, .sub_values = 32);
UNPACKER(q8_0, scale_alone, NULL, .code_bits = 8, .sub_values = 32);
UNPACKER(q2_k, scales_q2_k, subs_q2_k, .code_bits = 2, .sub_values = 16);
UNPACKER(q3_k, scales_q3_k, subs_q3_k, .code_bits = 3, .sub_values = 16, .signed_subs = true);
UNPACKER(q4_k, scale_less_min, six_bit_subs, .code_bits = 4, .sub_values = 32);
UNPACKER(q5_k, scale_less_min, six_bit_subs, .code_bits = 5, .sub_values = 32);
UNPACKER(q6_k, scales_q6_k, subs_q6_k, .code_bits = 6, .sub_values = 16, .signed_subs = true,
         .folds = true);
UNPACKER(q2_0, centred_on_1, NULL, .code_bits = 2, .sub_values = 32, .two_groups = true);
UNPACKER(mxfp4, scales_mxfp4, NULL, .code_bits = 5, .sub_values = 32);
UNPACKER(nvfp4, NULL, NULL, .code_bits = 5, .sub_values = 16, .two_groups = true,
         .group_scales = scales_nvfp4);
UNPACKER(iq4_nl, scale_alone, NULL, .code_bits = 8, .sub_values = 32);
UNPACKER(iq4_xs, scale_alone, subs_iq4_xs, .code_bits = 8, .sub_values = 32, .signed_subs = true);

#define CODEBOOK_UNPACKER(name, table, ...)                                                        \
    INLINE sixteen codes_##name(blocks from, int group, int half) {                                \
        return expanded_codes(table, from, group, half);                                           \
    }                                                                                              \
    UNPACKER(name, expanded_scales, expanded_subs, .expand = TIER(expand_##name), __VA_ARGS__)

CODEBOOK_UNPACKER(iq3_s, IQ3_S_CODES, .code_bits = 4, .sub_values = 32);
CODEBOOK_UNPACKER(iq3_xxs, IQ3_XXS_CODES, .code_bits = 6, .sub_values = 32);
CODEBOOK_UNPACKER(iq2_s, IQ2_CODES, .code_bits = 7, .sub_values = 16);
CODEBOOK_UNPACKER(iq2_xs, IQ2_CODES, .code_bits = 7, .sub_values = 16);
CODEBOOK_UNPACKER(iq2_xxs, IQ2_CODES, .code_bits = 7, .sub_values = 32);
CODEBOOK_UNPACKER(iq1_m, IQ1_CODES, .code_bits = 4, .sub_values = 16);
CODEBOOK_UNPACKER(iq1_s, IQ1_CODES, .code_bits = 4, .sub_values = 32);

#endif
