/* The scalar decoders: the definition of each format, which every fast unpacker is held to. */
#include "format/float16.h"
#include "format/format.h"

static int bits(uint8_t byte, int first, int count) {
    return (byte >> first) & ((1 << count) - 1);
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

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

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

#define DECODE_CASE(NAME, name, block_values)                                                      \
    case HX_##NAME:                                                                                \
        for (int64_t i = 0; i < count / (block_values); i++) {                                     \
            decode_##name((const hx_block_##name *)blocks + i, values + i * (block_values));       \
        }                                                                                          \
        break;

void hx_decode(hx_type type, const void *blocks, float *values, int64_t count) {
    switch (type) { HX_FORMATS(DECODE_CASE) }
}
