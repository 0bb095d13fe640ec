/* The scalar decoders: the definition of each format, which every fast unpacker is held to. */
#include <math.h>

#include "format/codebooks.h"
#include "format/float8.h"
#include "format/format.h"

static const int8_t IQ2_LEVELS[] = {HX_IQ2_LEVELS(HX_LEVEL)};
static const int8_t IQ3_XXS_LEVELS[] = {HX_IQ3_XXS_LEVELS(HX_LEVEL)};
static const int8_t IQ3_S_LEVELS[] = {1, 3, 5, 7, 9, 11, 13, 15};
static const int8_t IQ4_LEVELS[] = {HX_IQ4_LEVELS(HX_LEVEL)};
static const int8_t MXFP4_LEVELS[] = {HX_MXFP4_LEVELS(HX_LEVEL)};

static int bits(uint32_t word, int first, int count) {
    return (int)(word >> first & ((1U << count) - 1));
}

/* Field `index` of those that fill some bytes in order. */
static int field(const uint8_t *bytes, int width, int index) {
    return bits(bytes[index * width / 8], index * width % 8, width);
}

static void decode_f32(const hx_block_f32 *block, float *values) {
    *values = *block;
}

static void decode_f16(const hx_block_f16 *block, float *values) {
    *values = hx_f16_to_float(*block);
}

static void decode_bf16(const hx_block_bf16 *block, float *values) {
    *values = hx_bf16_to_float(*block);
}

/* ---- Small blocks --------------------------------------------------------------------------- */

static int four_bit_code(const uint8_t *nibbles, int i) {
    return bits(nibbles[i % 16], 4 * (i / 16), 4);
}

static int five_bit_code(const uint8_t *nibbles, const uint8_t *fifth_bits, int i) {
    return four_bit_code(nibbles, i) | bits(fifth_bits[i / 8], i % 8, 1) << 4;
}

static void decode_q4_0(const hx_block_q4_0 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)(four_bit_code(block->nibbles, i) - 8);
    }
}

static void decode_q4_1(const hx_block_q4_1 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    const float offset = hx_f16_to_float(block->offset);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)four_bit_code(block->nibbles, i) + offset;
    }
}

static void decode_q5_0(const hx_block_q5_0 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)(five_bit_code(block->nibbles, block->fifth_bits, i) - 16);
    }
}

static void decode_q5_1(const hx_block_q5_1 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    const float offset = hx_f16_to_float(block->offset);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)five_bit_code(block->nibbles, block->fifth_bits, i) + offset;
    }
}

static void decode_q8_0(const hx_block_q8_0 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)block->codes[i];
    }
}

static void decode_iq4_nl(const hx_block_iq4_nl *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)IQ4_LEVELS[four_bit_code(block->nibbles, i)];
    }
}

static void decode_mxfp4(const hx_block_mxfp4 *block, float *values) {
    const float scale = ldexpf(1, block->scale - 128);
    for (int i = 0; i < 32; i++) {
        values[i] = scale * (float)MXFP4_LEVELS[four_bit_code(block->nibbles, i)];
    }
}

/* A scale of NaN gives zeros. */
static void decode_nvfp4(const hx_block_nvfp4 *block, float *values) {
    for (int run = 0; run < 4; run++, values += 16) {
        const uint8_t packed = block->scale[run];
        const float scale = packed == HX_E4M3_NAN ? 0 : hx_e4m3_magnitude(packed) / 2;
        for (int i = 0; i < 16; i++) {
            values[i] = scale * (float)MXFP4_LEVELS[bits(block->nibbles[run][i % 8], i / 8 * 4, 4)];
        }
    }
}

static void decode_f8_e4m3(const hx_block_f8_e4m3 *block, float *values) {
    for (int i = 0; i < 32; i++) {
        values[i] = hx_e4m3_to_float(block->codes[i]);
    }
}

static void decode_q2_0(const hx_block_q2_0 *block, float *values) {
    const float scale = hx_f16_to_float(block->scale);
    for (int i = 0; i < 64; i++) {
        values[i] = scale * (float)(field(block->bit_pairs, 2, i) - 1);
    }
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

/* Value i's field in a plane where each run of `run` bytes holds `width`-bit fields: first the
 * lowest field of every byte in the run, then the next. */
static int plane_field(const uint8_t *plane, int width, int run, int i) {
    const int values_per_run = run * 8 / width;
    const int place = i % values_per_run;
    return bits(plane[i / values_per_run * run + place % run], place / run * width, width);
}

static void decode_q2_k(const hx_block_q2_k *block, float *values) {
    for (int part = 0; part < 16; part++) {
        const uint8_t packed = block->sub_scales[part];
        const float scale = hx_f16_to_float(block->scale) * (float)bits(packed, 0, 4);
        const float min = hx_f16_to_float(block->min_scale) * (float)bits(packed, 4, 4);
        for (int i = 16 * part; i < 16 * part + 16; i++) {
            values[i] = scale * (float)plane_field(block->bit_pairs, 2, 32, i) - min;
        }
    }
}

static void decode_q3_k(const hx_block_q3_k *block, float *values) {
    for (int part = 0; part < 16; part++) {
        const int sub_scale = plane_field(block->sub_scales, 4, 8, part) |
                              plane_field(block->sub_scales + 8, 2, 4, part) << 4;
        const float scale = hx_f16_to_float(block->scale) * (float)(sub_scale - 32);
        for (int i = 16 * part; i < 16 * part + 16; i++) {
            const int code = plane_field(block->bit_pairs, 2, 32, i) |
                             plane_field(block->third_bits, 1, 32, i) << 2;
            values[i] = scale * (float)(code - 4);
        }
    }
}

/* Q4_K's and Q5_K's scale (which = 0) or minimum (1) of a group. The first four of each have a
 * byte to themselves, whose two spare bits top up the nibbles of the last four. */
static float six_bit_scale(const uint8_t *packed, int which, int group) {
    const uint8_t own = packed[4 * which + group % 4];
    const int value =
        group < 4 ? bits(own, 0, 6) : bits(packed[4 + group], 4 * which, 4) | bits(own, 6, 2) << 4;
    return (float)value;
}

static void decode_q4_k(const hx_block_q4_k *block, float *values) {
    for (int group = 0; group < 8; group++) {
        const uint8_t *packed = block->sub_scales;
        const float scale = hx_f16_to_float(block->scale) * six_bit_scale(packed, 0, group);
        const float min = hx_f16_to_float(block->min_scale) * six_bit_scale(packed, 1, group);
        for (int i = 32 * group; i < 32 * group + 32; i++) {
            values[i] = scale * (float)plane_field(block->nibbles, 4, 32, i) - min;
        }
    }
}

static void decode_q5_k(const hx_block_q5_k *block, float *values) {
    for (int group = 0; group < 8; group++) {
        const uint8_t *packed = block->sub_scales;
        const float scale = hx_f16_to_float(block->scale) * six_bit_scale(packed, 0, group);
        const float min = hx_f16_to_float(block->min_scale) * six_bit_scale(packed, 1, group);
        for (int i = 32 * group; i < 32 * group + 32; i++) {
            const int code = plane_field(block->nibbles, 4, 32, i) |
                             plane_field(block->fifth_bits, 1, 32, i) << 4;
            values[i] = scale * (float)code - min;
        }
    }
}

static void decode_q6_k(const hx_block_q6_k *block, float *values) {
    for (int part = 0; part < 16; part++) {
        const float scale = hx_f16_to_float(block->scale) * (float)block->sub_scales[part];
        for (int i = 16 * part; i < 16 * part + 16; i++) {
            const int code = plane_field(block->nibbles, 4, 64, i) |
                             plane_field(block->high_pairs, 2, 32, i) << 4;
            values[i] = scale * (float)(code - 32);
        }
    }
}

static void decode_iq4_xs(const hx_block_iq4_xs *block, float *values) {
    for (int group = 0; group < 8; group++) {
        const int sub_scale =
            field(block->sub_scales, 4, group) | bits(block->sub_scale_tops, 2 * group, 2) << 4;
        const float scale = hx_f16_to_float(block->scale) * (float)(sub_scale - 32);
        for (int i = 32 * group; i < 32 * group + 32; i++) {
            values[i] = scale * (float)IQ4_LEVELS[plane_field(block->nibbles, 4, 16, i)];
        }
    }
}

/* ---- Codebooks: each `run` is eight values -------------------------------------------------- */

static int digit_of(uint32_t entry, int i) {
    return bits(entry, i % 4 * 8 + i / 4 * 4, 4);
}

static float odd_multiple(hx_half scale, int sub_scale) {
    return hx_f16_to_float(scale) * (float)(2 * sub_scale + 1);
}

static int with_eighth_sign(int seven) {
    return seven | __builtin_parity((unsigned)seven) << 7;
}

static uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static void signed_run(float scale, const int8_t *levels, uint32_t entry, int signs,
                       float *values) {
    for (int i = 0; i < 8; i++) {
        const float magnitude = scale * (float)levels[digit_of(entry, i)];
        values[i] = signs >> i & 1 ? -magnitude : magnitude;
    }
}

static void shifted_run(float scale, uint32_t entry, int sign, float *values) {
    for (int i = 0; i < 8; i++) {
        values[i] = scale * ((float)(digit_of(entry, i) - 1) + (sign ? -0.125F : 0.125F));
    }
}

static void decode_iq2_xxs(const hx_block_iq2_xxs *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_XXS;
    for (int run = 0; run < 32; run++, values += 8) {
        const uint32_t signs = word_at(block->groups[run / 4].signs);
        signed_run(odd_multiple(block->scale, bits(signs, 28, 4)) / 8, IQ2_LEVELS,
                   book[block->groups[run / 4].indices[run % 4]],
                   with_eighth_sign(bits(signs, run % 4 * 7, 7)), values);
    }
}

static void decode_iq2_xs(const hx_block_iq2_xs *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_XS;
    for (int run = 0; run < 32; run++, values += 8) {
        signed_run(odd_multiple(block->scale, field(block->sub_scales, 4, run / 2)) / 8, IQ2_LEVELS,
                   book[bits(block->picks[run], 0, 9)],
                   with_eighth_sign(bits(block->picks[run], 9, 7)), values);
    }
}

static void decode_iq2_s(const hx_block_iq2_s *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_S;
    for (int run = 0; run < 32; run++, values += 8) {
        signed_run(odd_multiple(block->scale, field(block->sub_scales, 4, run / 2)) / 8, IQ2_LEVELS,
                   book[block->indices[run] | field(block->index_tops, 2, run) << 8],
                   block->signs[run], values);
    }
}

static void decode_iq3_xxs(const hx_block_iq3_xxs *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ3_XXS;
    const uint8_t *indices = block->indices;
    for (int run = 0; run < 32; run++, indices += 2, values += 8) {
        const uint32_t signs = word_at(block->signs[run / 4]);
        signed_run(odd_multiple(block->scale, bits(signs, 28, 4)) / 4, IQ3_XXS_LEVELS,
                   book[indices[0]] | book[indices[1]] << 4,
                   with_eighth_sign(bits(signs, run % 4 * 7, 7)), values);
    }
}

static void decode_iq3_s(const hx_block_iq3_s *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ3_S;
    for (int run = 0; run < 32; run++, values += 8) {
        uint32_t entry = 0;
        for (int i = 2 * run; i < 2 * run + 2; i++) {
            entry |= book[block->indices[i] | field(block->index_tops, 1, i) << 8] << i % 2 * 4;
        }
        signed_run(odd_multiple(block->scale, field(block->sub_scales, 4, run / 4)), IQ3_S_LEVELS,
                   entry, block->signs[run], values);
    }
}

static void decode_iq1_s(const hx_block_iq1_s *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ1;
    for (int run = 0; run < 32; run++, values += 8) {
        const uint16_t group = block->groups[run / 4];
        shifted_run(odd_multiple(block->scale, bits(group, 12, 3)),
                    book[block->indices[run] | bits(group, run % 4 * 3, 3) << 8],
                    bits(group, 15, 1), values);
    }
}

static void decode_iq1_m(const hx_block_iq1_m *block, float *values) {
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ1;
    hx_half scale = 0;
    for (int i = 0; i < 4; i++) {
        scale |= (hx_half)(bits(block->scale[i], 12, 4) << 4 * i);
    }
    for (int run = 0; run < 32; run++, values += 8) {
        const int top = field(block->index_tops, 4, run);
        shifted_run(odd_multiple(scale, bits(block->scale[run / 8], run / 2 % 4 * 3, 3)),
                    book[block->indices[run] | (top & 7) << 8], top >> 3, values);
    }
}

#define DECODE_CASE(NAME, name, block_values)                                                      \
    case HX_##NAME:                                                                                \
        for (int64_t i = 0; i < count / (block_values); i++) {                                     \
            decode_##name((const hx_block_##name *)blocks + i, values + i * (block_values));       \
        }                                                                                          \
        break;

void hx_decode(hx_type type, const void *blocks, float *values, int64_t count) {
    switch (type) { HX_FORMATS(DECODE_CASE) }
}
